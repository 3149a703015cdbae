import json
import os
import signal
from pathlib import Path

import pytest
import yaml

from tests.processes import EXPERIMENTS, Command, lightning, wait_until
from tests.records import assert_identical, curve, info, mlflow_runs

SETTINGS = {
    "trainer.max_steps": 8,
    "validate_every": 4,
    "trainer.accelerator": "cpu",
    "trainer.logger": False,
}
SWEEP = ["sweep", "--config=s.yaml"]
LR = "model.optimizer.lr"


def write(seeds=(1, 2), settings=None, **study):
    shared = {"base": str(EXPERIMENTS / "smoke.yaml"), "settings": SETTINGS | (settings or {})}
    Path("s.yaml").write_text(
        yaml.safe_dump(shared | {"seeds": list(seeds)} | study, sort_keys=False)
    )


def probe(kind, **arguments):
    return {"trainer.callbacks": [{"class_path": f"tests.probes.{kind}", "init_args": arguments}]}


def trained():
    """When each run last wrote a metric."""
    logs = Path("runs/studies/s").glob("*/*/*/metrics.jsonl")
    return {log.parent: log.stat().st_mtime_ns for log in logs}


@pytest.fixture
def results(command):
    def by_variant():
        rows = json.loads(command("compare", "s", "--format=json").out)
        return {row["variant"]: row for row in rows}

    return by_variant


def test_a_study_is_one_mlflow_parent_with_its_report(store, results):
    write([1], {"trainer.logger": None}, variants={"fast": {}, "slow": {LR: 1e-5}})
    assert "unclear" in lightning(*SWEEP).stdout
    client, (parent, *children) = mlflow_runs()
    assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id] * 2
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    assert "report.html" in [file.path for file in client.list_artifacts(parent.info.run_id)]
    means = [row["mean"] for row in results().values()]
    assert means == [run.data.metrics["val/loss"] for run in children]


def test_running_again_does_only_what_is_new(results):
    write(variants={"a": {}, "b": {LR: 1e-5}})
    lightning(*SWEEP, "--jobs=2")
    before, old = trained(), results()
    assert len(before) == 4

    write([1, 2, 3], variants={"renamed": {}, "b": {LR: 2e-5}})
    lightning(*SWEEP)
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


def test_a_crash_and_a_divergence_stop_nothing_and_are_reported(results):
    variants = {"a": {}, "crash": probe("Crash", step=2), "nan": probe("Poison", steps=[*range(9)])}
    write([1], variants=variants | {"z": {LR: 0.02}})
    assert "a planned crash" in lightning(*SWEEP, code=1).stdout
    states = {name: [run["state"] for run in row["missing"]] for name, row in results().items()}
    assert states == {"a": [], "crash": ["crashed"], "nan": ["diverged"], "z": []}
    (report,) = Path("runs/studies/s").glob("*/artifacts/report.html")
    assert "seed 1 diverged" in report.read_text()


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_its_run_exactly(results):
    write([1], variants={"whole": {}, "stopped": probe("Pause", step=3)})
    sweep = Command(*SWEEP)
    wait_until(Path("paused").exists)
    os.kill(sweep.pid, signal.SIGINT)
    wait_until(lambda: "Waiting for the runs" in sweep.stderr)
    Path("paused").unlink()
    assert "Go on with: lightning sweep" in sweep.wait(130).stderr
    assert results()["stopped"]["missing"][0]["state"] == "interrupted"
    assert "resuming" in lightning(*SWEEP).stderr
    assert len(trained()) == 2
    assert_identical(*trained())


def test_each_variant_is_tuned_on_a_seed_of_its_own(results):
    write([1], tune={LR: [1e-5, 0.01]}, variants={"tuned": {}, "fixed": {LR: 1e-4}})
    lightning(*SWEEP)
    tuned, fixed = results().values()
    assert [trial["is_chosen"] for trial in tuned["trials"]] == [False, True]
    assert (tuned["settings"], fixed["trials"]) == ({LR: 0.01}, [])
    assert tuned["trials"][1]["score"] != tuned["mean"]
    assert "edge of the values" in tuned["notes"][0]


@pytest.mark.slow
def test_a_search_prunes_and_goes_on_from_its_trials(results):
    def search(trials):
        space = {LR: {"low": 1e-6, "high": 0.03, "log": True}}
        settings = {"trainer.max_steps": 120, "validate_every": 30}
        write([1], settings, search={"trials": trials, "space": space})
        lightning(*SWEEP)
        return results()["tuned"]["trials"]

    first = search(8)
    assert {trial["state"] for trial in first} == {"finished", "pruned"}
    finished = [trial for trial in first if trial["score"]]
    assert min(finished, key=lambda trial: trial["score"])["is_chosen"]
    assert any(max(curve(run)) < 120 for run in trained())
    *recalled, _ = search(9)
    assert [trial["choice"] for trial in recalled] == [trial["choice"] for trial in first]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["--slurm", "cluster=local"], ["--trainer.strategy=ddp", "--trainer.devices=2"]]
)
def test_runs_through_submitit_and_on_several_devices(flags):
    write([1], variants={"a": {}})
    lightning(*SWEEP, *flags)
    (run,) = trained()
    assert info(run)["status"] == "FINISHED"
    assert info(run)["tags"]["hardware.devices"] == ("1" if "--slurm" in flags else "2")
