"""The environments that SLURM gives a command, with scripts in place of its programs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import EXPERIMENTS, PATIENCE, QUICK, Command, callback, fit, free_port
from tests.records import info, only_run, saved_steps

TWO = ["--trainer.strategy=ddp", "--trainer.devices=2", "--trainer.max_steps=4"]


def job(tasks, nodes=1, rank=0, srun=True):
    values = {"JOB_ID": 7, "JOB_NAME": "lilm", "NTASKS": tasks, "NNODES": nodes, "PROCID": rank}
    values |= {"LOCALID": rank % (tasks // nodes), "NODEID": rank // (tasks // nodes)}
    values |= {"NODELIST": "127.0.0.1"} | ({"STEP_ID": 0} if srun else {})
    return {f"SLURM_{key}": str(value) for key, value in values.items()}


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Gives the calls so far."""
    Path("bin").mkdir()
    answers = {"scontrol": "echo JobState=RUNNING", "sbatch": "[ -t 0 ] || cat >>calls; echo 41"}
    for name, answer in (answers | {"srun": ""}).items():
        Path("bin", name).write_text(f'#!/bin/sh\necho {name} "$@" >>calls\n{answer}\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    return lambda: Path("calls").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("environment", [job(2, srun=False), job(1)])
def test_a_lone_task_starts_a_rank_for_each_device(environment):
    command = [sys.executable, "-m", "lilm_lightning", "fit", *map(str, QUICK), *TWO]
    subprocess.run(command, env=os.environ | environment, timeout=PATIENCE, check=True)
    assert info(only_run())["tags"]["hardware.devices"] == "2"


@pytest.mark.parametrize(
    ("environment", "flags"),
    [(job(2, nodes=2, srun=False), ["--trainer.num_nodes=2"]), (job(3), TWO), (job(2), [])],
)
def test_tasks_that_do_not_match_the_devices_are_refused(environment, flags):
    refused = fit(*flags, env=environment, code=1).stderr
    assert "srun --nodes" in refused and "Traceback" not in refused
    assert not Path("runs").exists()


@pytest.mark.parametrize("nodes", [1, 2])
def test_at_the_time_limit_no_task_fails_before_rank_0_has_requeued(nodes, programs):
    flags = [*QUICK, *TWO, f"--trainer.num_nodes={nodes}", f"--trainer.devices={2 // nodes}"]
    flags.append(callback("Signal", step=2, rank=1, name="SIGUSR1"))
    array = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    first, second = (Command("fit", *flags, env=job(2, nodes, rank) | array) for rank in range(2))
    first.wait(138), second.wait(0)
    assert saved_steps(only_run()) == [2]
    assert programs().splitlines() == ["scontrol show job 7_3", "scontrol requeue 7_3"]


def run_script(*arguments, prepare="true", **environment):
    Path("bin/lightning").write_text(f"#!/bin/sh\n{prepare}\n")
    Path("bin/lightning").chmod(0o755)
    command = ["bash", EXPERIMENTS / "hardware/slurm.sh", *arguments]
    env = os.environ | environment
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL).returncode


def test_the_script_prepares_in_a_cpu_job_first(programs):
    assert run_script("--nodes=4", "--", "--config", "my run.yaml") == 0
    cpu_job, gpu_job = programs().split("sbatch ")[1:]
    assert r"lightning prepare --config my\ run.yaml" in cpu_job and "gpu" not in cpu_job
    assert "--dependency=afterok:41" in gpu_job and "--nodes=4" in gpu_job


@pytest.mark.parametrize(
    ("prepare", "last_call"),
    [("true", "srun --kill-on-bad-exit=1"), ("exec sleep 100", "scontrol requeuehold 7")],
)
def test_under_sbatch_the_script_gives_its_gpus_back_if_the_cache_is_cold(
    prepare, last_call, programs
):
    layout = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS_PER_NODE": "8"}
    seconds = "100" if prepare == "true" else "0.1"
    assert run_script("--config=x.yaml", prepare=prepare, PREPARE_SECONDS=seconds, **layout) == 0
    assert programs().splitlines()[-1].startswith(last_call)
