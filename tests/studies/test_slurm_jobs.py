"""What a sweep submits, seen by scripts that stand in for SLURM's commands."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from lilm_lightning.errors import UserError
from lilm_lightning.studies.sweep.gpu_request import GpuRequest
from tests.processes import EXPERIMENTS, lightning
from tests.studies.sweeps import SWEEP, write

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
    return SimpleNamespace(**defaults | given)


@pytest.mark.parametrize(
    ("settings", "options", "devices", "gpus"),
    [
        ({}, {}, 1, 1),
        ({"strategy": "ddp"}, {}, 4, 4),
        ({"strategy": "fsdp", "devices": 2}, {}, 2, 2),
        ({"strategy": "ddp"}, {"slurm_gres": "gpu:h100:2"}, 2, None),
        ({"strategy": "ddp"}, {"slurm_gres": "tmp:1G"}, 4, 4),
        ({"strategy": "ddp"}, {"gpus_per_node": 3}, 3, None),
        ({"num_nodes": 2}, {"slurm_additional_parameters": {"gpus": "a100:4"}}, 2, None),
        ({"accelerator": "cpu", "devices": 2}, {}, 2, None),
        ({"strategy": "ddp"}, {"slurm_partition": "cpu"}, 1, None),
        ({"accelerator": "cuda"}, {"slurm_partition": "cpu"}, 1, 1),
        ({"devices": 2}, {"slurm_partition": "unlisted"}, 2, 2),
    ],
)
def test_the_gpus_that_a_job_asks_for(settings, options, devices, gpus):
    request, given = GpuRequest({"slurm_partition": "gpu"} | options), trainer(**settings)
    assert request.devices(given) == devices
    assert request.options(given.accelerator, devices).get("gpus_per_node") == gpus


def test_more_devices_than_gpus_are_refused():
    with pytest.raises(UserError, match="Make them agree"):
        GpuRequest({"gpus_per_node": 2}).devices(trainer(devices=4))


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
