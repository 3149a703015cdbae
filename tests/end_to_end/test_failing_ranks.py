"""One rank's fault ends them all. No launcher helps here, and rank 0 is as deaf as in NCCL."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.fault_probes import probe
from tests.processes import PATIENCE, QUICK, free_port, start_fit, start_ranks, wait_until
from tests.records import info, only_run, saved_steps

DEAF = probe("DeafAfter", step=3)


def ended(ranks, code=1):
    return [rank.wait(code).stderr for rank in ranks]


@pytest.mark.parametrize(("failing", "deaf"), [(1, 0), (0, 1)])
def test_a_rank_that_raises_shows_its_error_and_ends_the_other_node(failing, deaf):
    faults = [probe("Misbehave", how="raise", step=3, rank=failing)]
    faults += [probe("DeafAfter", step=3, rank=deaf)]
    logs = ended(start_fit("ddp", 2, *faults, "--checkpoint_every=2", nodes=2))
    assert "Traceback" in logs[failing] and "RuntimeError: a planned crash" in logs[failing]
    assert f"Rank {failing} failed with RuntimeError: a planned crash" in logs[deaf]
    assert "Traceback" not in logs[deaf]
    assert info(only_run())["failure"] == {"kind": "RuntimeError", "message": "a planned crash"}
    assert saved_steps(only_run()) == [2]


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("flag", ["--data.train=missing.txt", "--config=missing.yaml"])
def test_a_rank_that_fails_before_the_ranks_connect(flag, failing, monkeypatch):
    from tests import processes

    def one_differs(*arguments, env, real=processes.Command):
        return real(*arguments, *[flag] * (env["RANK"] == str(failing)), env=env)

    monkeypatch.setattr(processes, "Command", one_differs)
    for log in ended(start_ranks("fit", "ddp", 2, *QUICK, nodes=2)):
        assert "missing." in log and "Traceback" not in log


def test_a_rank_that_is_killed_ends_the_others():
    first, killed, third = start_fit("ddp", 3, probe("Misbehave", how="SIGKILL", step=3), DEAF)
    killed.wait(-9)
    assert "Rank 1 has died" in ended([first, third])[0]
    assert info(only_run())["status"] == "KILLED"


def test_a_death_is_named_although_a_collective_noticed_it_first():
    first, killed = start_fit("ddp", 2, probe("DieSlowly"))
    killed.wait(-9)
    assert "Rank 1 has died" in first.wait(1).stderr
    assert info(only_run())["status"] == "KILLED"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleep", "hold_lock"])
def test_a_hang_ends_with_every_ranks_stack(how):
    first, second = start_fit("fsdp", 2, probe("Misbehave", how=how, step=3), "--hang_timeout=3")
    log = first.wait(1).stderr
    assert "No rank has made progress for 3 seconds" in log and "in training_step" in log
    wait_until(lambda: "in act" in second.stderr)
    assert info(only_run())["failure"]["kind"] == "Hung"
    if how == "sleep":
        second.wait(1)


@pytest.mark.slow
def test_a_slow_save_is_no_hang():
    slow = [probe("SlowDisk", "plugins", step=2), "--checkpoint_every=2", "--trainer.max_steps=4"]
    ranks = start_fit("ddp", 2, *slow, "--hang_timeout=2")
    wait_until(Path("disk-busy").exists)
    time.sleep(12)
    Path("disk-ready").touch()
    ended(ranks, code=0)


@pytest.mark.slow
def test_a_long_compilation_on_another_rank_is_no_hang():
    slow = [probe("Misbehave", how="compile", step=2), "--trainer.max_steps=3"]
    ended(start_fit("ddp", 2, *slow, "--hang_timeout=2"), code=0)


def test_a_second_ctrl_c_ends_a_run_with_a_frozen_rank():
    first, _ = start_fit("ddp", 2, probe("Misbehave", how="SIGSTOP", step=3), DEAF)
    wait_until(Path("deaf").exists)
    os.kill(first.pid, signal.SIGINT)
    time.sleep(5)
    assert first.code is None
    os.kill(first.pid, signal.SIGINT)
    first.wait(130)
    assert info(only_run())["status"] == "KILLED"


@pytest.mark.slow
def test_a_failing_rank_that_lightning_started():
    layout = ["--trainer.strategy=ddp", "--trainer.devices=2", DEAF]
    command = [sys.executable, "-m", "lilm_lightning", "fit", *map(str, QUICK), *layout]
    command.append(probe("Misbehave", how="raise", step=3))
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and result.stderr.count("Traceback") == 1, result.stderr
    assert info(only_run())["failure"]["message"] == "a planned crash"


@pytest.mark.slow
def test_a_rank_that_holds_the_lock_right_after_its_first_batch_shows_its_stack():
    program = f"""
import ctypes, os, time
from lightning.fabric.plugins.environments import LightningEnvironment
from lilm_lightning.training.watchdog import Watchdog

def stuck():
    ctypes.PyDLL(None).sleep(6)
    os._exit(0)

os.environ["MASTER_PORT"] = "{free_port()}"
watchdog = Watchdog(LightningEnvironment(), 1, print, exit)
time.sleep(1.5)  # It has set the long limit for a run's start.
watchdog.on_train_batch_end()
stuck()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "in stuck" in done.stderr
