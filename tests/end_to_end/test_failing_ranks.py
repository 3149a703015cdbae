"""One rank's fault ends them all: by a broken collective, by its timeout, or by the launcher."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lilm_lightning.runs.run_folder import RunFolder
from tests.fault_probes import probe
from tests.processes import PATIENCE, QUICK, start_fit, wait_until
from tests.records import info, only_run, saved_steps

DEAF = probe("DeafAfter", step=3)


def ended(ranks, code=1):
    return [rank.wait(code).stderr for rank in ranks]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_raises_shows_its_error_and_ends_the_other_node(failing):
    fault = probe("Misbehave", how="raise", step=3, rank=failing)
    logs = ended(start_fit("ddp", 2, fault, "--checkpoint_every=2", nodes=2))
    assert f"Rank {failing} failed:\nTraceback" in logs[failing]
    assert "RuntimeError: a planned crash" in logs[failing]
    assert "Another rank has failed" in logs[1 - failing] and "Traceback" not in logs[1 - failing]
    message = info(only_run())["failure"]["message"]
    assert message.startswith("Another rank has failed" if failing else "a planned crash")
    assert saved_steps(only_run()) == [2]


def test_a_rank_that_is_killed_ends_the_others():
    first, killed, third = start_fit("ddp", 3, probe("Misbehave", how="SIGKILL", step=3))
    killed.wait(-9)
    assert "Another rank has failed or was killed" in ended([first, third])[0]
    assert info(only_run())["status"] == "FAILED"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "strategy", "nodes"),
    [("sleep", "fsdp", 1), ("hold_lock", "ddp", 1), ("sleep", "fsdp_hybrid", 2)],
)
def test_a_hang_ends_with_every_ranks_stack(how, strategy, nodes):
    hang = [probe("Misbehave", how=how, step=3), "--hang_timeout=5"]
    first, second = start_fit(strategy, 2, *hang, nodes=nodes)
    log = first.wait(1).stderr
    assert "raise hang_timeout" in log and "in on_train_batch_end" in log
    wait_until(lambda: "in act" in second.stderr)
    assert info(only_run())["failure"]["kind"] == "Hung"


@pytest.mark.slow
def test_a_slow_save_is_no_hang():
    slow = [probe("SlowDisk", "plugins", step=2), "--checkpoint_every=2", "--trainer.max_steps=4"]
    ranks = start_fit("ddp", 2, *slow, "--hang_timeout=2")
    wait_until(Path("disk-busy").exists)
    time.sleep(12)
    Path("disk-ready").touch()
    ended(ranks, code=0)


@pytest.mark.slow
def test_a_long_compilation_in_the_first_step_is_no_hang():
    slow = [probe("Misbehave", how="compile", step=1), "--trainer.max_steps=3"]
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
def test_lightning_ends_a_rank_0_that_cannot_notice_a_failure():
    layout = ["--trainer.strategy=ddp", "--trainer.devices=2", DEAF]
    command = [sys.executable, "-m", "lilm_lightning", "fit", *map(str, QUICK), *layout]
    command.append(probe("Misbehave", how="raise", step=3))
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode and result.stderr.count("Traceback") == 1, result.stderr
    assert "Rank 1 failed" in result.stderr and "a planned crash" in result.stderr
    assert RunFolder(only_run()).status() == "KILLED"
