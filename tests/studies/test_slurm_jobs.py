"""What a sweep submits, seen by scripts that stand in for SLURM's commands."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from lilm_lightning.errors import UserError
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep import slurm
from lilm_lightning.studies.sweep.slurm import GpuRequest
from tests.processes import EXPERIMENTS, lightning
from tests.studies.cluster import Cluster
from tests.studies.sweeps import SWEEP, probe, steps_taken, write

COMMANDS = {
    "sbatch": 'echo x >> count; n=$(wc -l < count); cp "$1" job-$n; echo Submitted batch job $n',
    # The first look at the queue stops the sweep.
    "squeue": "[ -e asked ] || { touch asked; kill -TERM $PPID; }; seq $(wc -l < count)",
    "sinfo": "echo 'cpu* (null)'; echo 'gpu gpu:a100:4(S:0,1),tmp:9G'; echo 'gpu gpu:8'",
    "srun": "",
}


@pytest.fixture(autouse=True)
def cluster(isolated, monkeypatch):
    Path("bin").mkdir()
    for name, script in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")


def trainer(**given):
    defaults = {"accelerator": "auto", "strategy": "auto", "devices": "auto", "num_nodes": 1}
    return defaults | given


@pytest.mark.parametrize(
    ("settings", "options", "devices", "gpus"),
    [
        ({}, {}, 1, 1),
        ({"strategy": "ddp"}, {}, 4, 4),
        ({"strategy": "fsdp", "devices": 2}, {}, 2, 2),
        ({"strategy": "ddp"}, {"slurm_gres": "gpu:h100:2"}, 2, None),
        ({"strategy": "ddp"}, {"slurm_gres": "tmp:1G"}, 4, 4),
        ({"strategy": "ddp"}, {"gpus_per_node": 3}, 3, None),
        ({"accelerator": "cpu", "devices": 2}, {}, 2, None),
        ({"strategy": "ddp"}, {"slurm_partition": "cpu"}, 1, None),
        ({"accelerator": "cuda"}, {"slurm_partition": "cpu"}, 1, 1),
        ({"devices": 2}, {"slurm_partition": "unlisted"}, 2, 2),
    ],
)
def test_the_gpus_that_a_job_asks_for(settings, options, devices, gpus):
    request, given = GpuRequest({"slurm_partition": "gpu"} | options), trainer(**settings)
    assert request.devices(given) == devices
    assert request.options(given["accelerator"], devices).get("gpus_per_node") == gpus


def test_more_devices_than_gpus_are_refused():
    with pytest.raises(UserError, match="Make them agree"):
        GpuRequest({"gpus_per_node": 2}).devices(trainer(devices=4))


@pytest.mark.parametrize(
    "word", ["partiton=gpu", "mem_gb=lots", "additional_parameters={gpus: 4}", "exclusive=["]
)
def test_an_option_that_cannot_be_used_is_named(word):
    with pytest.raises(UserError, match=re.escape(f"--slurm cannot use {word}")):
        slurm.SlurmRunner([word], None, is_search=False)


def test_a_stopped_sweep_queues_the_branches_behind_their_trunk_and_finds_them_again():
    stages = {"main": {"steps": 4}, "end": {"steps": 2}}
    settings = {"stages": stages, "trainer.accelerator": "auto"}
    write([1], settings, grid={"stages.end.data.seq_len": [64, 32]})
    flags = ["--config", EXPERIMENTS / "hardware/ddp.yaml", "--slurm", "partition=gpu"]
    for _ in range(2):
        Path("asked").unlink(missing_ok=True)
        lightning(*SWEEP, *flags, "setup=export HF_TOKEN=hunter2", code=128 + signal.SIGTERM)
    leader, branch = (path.read_text() for path in sorted(Path().glob("job-*")))
    for word in ("--gpus-per-node=4", "--ntasks-per-node=4", "--kill-on-bad-exit=1"):
        assert word in leader and word in branch
    assert "--dependency" not in leader and "--dependency=afterany:1" in branch
    assert "hunter2" not in leader


@pytest.mark.slow
def test_a_tuned_ladder_with_trunks_runs_as_jobs_and_goes_on_after_one_dies(
    sweep, command, monkeypatch
):
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_SQUEUES", 0)
    batch = "stages.end.data.batch_size"
    large = {"model.config.n_embd": 48, "trainer.devices": 2, "trainer.strategy": "ddp"}
    write(
        [1],
        probe("Puppet") | {"stages": {"main": {"steps": 4}, "end": {"steps": 2}}},
        ladder={"large": large | {"tune": {batch: [4]}}, "small": {}},
        tune={batch: [2, 12]},
        variants={"a": {batch: 6}, "b": {}},
    )
    Path("b-at-large-seed-1.6").write_text("die")
    with Cluster() as cluster:
        assert "b at large: seed 1 crashed" in sweep("--slurm", "partition=cpu", code=1).out
        Path("b-at-large-seed-1.6").unlink()
        steps, first = steps_taken(), cluster.submitted()
        sweep("--slurm", "partition=cpu")
        assert cluster.submitted() == [*first, ("b-at-large-seed-1", 2)]
    assert len(first) == 7 and all(tasks == 1 + ("large" in name) for name, tasks in first)
    # One of the two trials at the small rung, and each b, take only the last stage's steps.
    assert sorted(steps[name] for name, _ in first[:3]) == [2, 6, 2 * 6]
    assert [steps[f"{name}-at-small-seed-1"] for name in "ab"] == [6, 2]
    assert steps["a-at-large-seed-1"] == 2 * 6 and steps["b-at-large-seed-1"] <= 2 * 2
    rows = json.loads(command("compare", "s", "--format=json").out)
    assert [row["rung"] for row in rows] == ["small", "small", "large", "large"]
    runs = [RunFolder(Path(row["runs"]["1"])) for row in rows]
    assert [run.info().tags["hardware.devices"] for run in runs] == ["1", "1", "2", "2"]
    assert runs[3].settings()["stages"]["end"]["data.batch_size"] == 4


@pytest.mark.slow
def test_a_job_gets_a_secret_that_is_not_stored(sweep, monkeypatch):
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_SQUEUES", 0)
    write([1], probe("Puppet", api_key="hunter2-Xy"), variants={"a": {}})
    with Cluster():
        sweep("--slurm", "partition=cpu")
    assert Path("key").read_text() == "hunter2-Xy"
    files = filter(Path.is_file, Path("runs").rglob("*"))
    assert not [file for file in files if b"hunter2" in file.read_bytes()]
