import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import Command, lightning, wait_until
from tests.records import assert_identical, curve, info, mlflow_runs, saved_steps
from tests.studies.sweeps import LR, SWEEP, probe, trained, write


def test_a_study_is_one_mlflow_parent_with_its_report(store, results):
    write([1], {"trainer.logger": None}, variants={"fast": {}, "slow": {LR: 1e-5}})
    printed = lightning(*SWEEP).stdout
    assert "  worse\n" in printed and "leaves out the seeds" in printed
    client, (parent, *children) = mlflow_runs()
    assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id] * 2
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    assert "report.html" in [file.path for file in client.list_artifacts(parent.info.run_id)]
    means = [row["mean"] for row in results().values()]
    assert means == [run.data.metrics["val/loss"] for run in children]


def test_running_again_does_only_what_is_new(sweep, results):
    write(variants={"a": {}, "b": {LR: 1e-5}})
    sweep("--jobs=2")
    before, old = trained(), results()
    assert len(before) == 4

    write([1, 2, 3], variants={"renamed": {}, "b": {LR: 2e-5}})
    sweep()
    after, new = trained(), results()
    assert before.items() <= after.items()
    assert len(after) == 4 + 1 + 3
    assert old["a"]["runs"].items() < new["renamed"]["runs"].items()
    assert not set(old["b"]["runs"].values()) & set(new["b"]["runs"].values())
    assert new["b"]["verdict"] == "worse"


def test_a_faulty_variant_stops_the_study_before_it_starts(command):
    write(variants={"a": {}, "b": {"model.config.n_embed": 64}})
    assert "variant b: There is no setting" in command(*SWEEP, code=1).err
    write(variants={"a": {}, "b": {"data.train": "missing.txt"}})
    assert "missing.txt" in command(*SWEEP, code=1).err
    Path("b.txt").write_text("other words " * 999)
    write(variants={"a": {}, "b": {"data.train": "b.txt"}})
    assert "other text than a" in command(*SWEEP, code=1).err
    assert not Path("runs").exists()


def test_a_crash_and_a_divergence_stop_nothing_and_are_reported(sweep, results):
    variants = {"a": {}, "crash": probe("Crash", step=2), "nan": probe("Poison", steps=[*range(9)])}
    write([1], variants=variants | {"z": {LR: 0.02}})
    assert "a planned crash" in sweep(code=1).out
    states = {name: [run["state"] for run in row["missing"]] for name, row in results().items()}
    assert states == {"a": [], "crash": ["crashed"], "nan": ["diverged"], "z": []}
    (report,) = Path("runs/studies/s").glob("*/artifacts/report.html")
    assert "seed 1 diverged" in report.read_text()


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_its_run_exactly(sweep, results):
    write([1], variants={"whole": {}, "stopped": probe("Pause", step=3)})
    stopped = Command(*SWEEP)
    wait_until(Path("paused").exists)
    os.kill(stopped.pid, signal.SIGINT)
    wait_until(lambda: "Waiting for the runs" in stopped.stderr)
    Path("paused").unlink()
    assert "Go on with: lightning sweep" in stopped.wait(130).stderr
    assert results()["stopped"]["missing"][0]["state"] == "interrupted"
    assert "resuming" in sweep().err
    assert len(trained()) == 2
    assert_identical(*trained())


def test_each_variant_is_tuned_on_a_seed_of_its_own(sweep, results):
    write([1], tune={LR: [1e-5, 0.01]}, variants={"tuned": {}, "fixed": {LR: 1e-4}})
    sweep()
    tuned, fixed = results().values()
    assert [trial["is_chosen"] for trial in tuned["trials"]] == [False, True]
    assert (tuned["settings"], fixed["trials"]) == ({LR: 0.01}, [])
    assert tuned["trials"][1]["score"] != tuned["mean"]
    assert "edge of the values" in tuned["notes"][0]


@pytest.mark.slow
def test_a_search_prunes_and_goes_on_from_its_trials(sweep, results):
    def search(trials):
        space = {LR: {"low": 1e-6, "high": 0.03, "log": True}}
        settings = {"trainer.max_steps": 120, "validate_every": 30}
        write([1], settings, search={"trials": trials, "space": space})
        sweep()
        return results()["tuned"]["trials"]

    first = search(8)
    assert {trial["state"] for trial in first} == {"finished", "pruned"}
    finished = [trial for trial in first if trial["score"]]
    assert min(finished, key=lambda trial: trial["score"])["is_chosen"]
    assert any(max(curve(run)) < 120 for run in trained())
    *recalled, _ = search(9)
    assert [trial["choice"] for trial in recalled] == [trial["choice"] for trial in first]


@pytest.mark.slow
def test_a_run_on_several_devices(sweep):
    write([1], variants={"a": {}})
    sweep("--trainer.strategy=ddp", "--trainer.devices=2")
    (run,) = trained()
    assert (info(run)["status"], info(run)["tags"]["hardware.devices"]) == ("FINISHED", "2")


@pytest.mark.slow
def test_a_sweep_outlives_its_reader_and_its_run_saves_when_the_terminal_closes():
    write([1], probe("Puppet"), variants={"a": {}})
    (order := Path("a-seed-1.3")).write_text("pause")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "lilm_lightning", *SWEEP]
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
    with subprocess.Popen(command, stdout=writer, stderr=writer, start_new_session=True) as sweep:
        signal.signal(signal.SIGHUP, inherited)
        try:
            wait_until(lambda: Path("paused").exists() or sweep.poll() is not None)
            for _ in range(2):  # One from the shell, and one from the system.
                os.killpg(sweep.pid, signal.SIGHUP)
            wait_until(Path("signalled").exists)
        finally:
            order.unlink()
            os.close(writer)
    assert sweep.returncode == 128 + signal.SIGHUP
    (run,) = trained()
    assert (info(run)["status"], saved_steps(run)) == ("KILLED", [3])
