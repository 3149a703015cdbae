"""How OpenMP's threads wait. Each case needs a process of its own, with two threads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists() or len(os.sched_getaffinity(0)) < 2,
    reason="needs Linux's scheduler counts and two cores",
)

START = """
import os, resource, subprocess, sys, threading, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
from lilm_lightning import threads
import torch
torch.set_num_threads(2)
"""


def output_of(script, **given):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    command = [sys.executable, "-c", START + script]
    done = subprocess.run(command, env=kept | given, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("given", "watchers"),
    [({}, "1"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0"), ({"GOMP_SPINCOUNT": "7"}, "0")],
)
def test_one_watcher_starts_unless_the_user_chose_how_to_wait(given, watchers):
    script = "threads.share_cores(); threads.share_cores(); print(threading.active_count() - 1)"
    assert output_of(script, **given) == watchers


def test_threads_sleep_beside_busy_processes_and_give_the_same_bits():
    script = """
x = torch.randn(1 << 18)
expected = x.exp().sum()

def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(50):
        assert x.exp().sum() == expected
        sum(range(5000))  # Longer than a brief spin, and far shorter than a long one.
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

threads.share_cores()
busy = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
neighbours = [subprocess.Popen([sys.executable, "-c", busy]) for _ in range(2)]
try:
    while threading.active_count() < 3:
        sleeps()
    print(max(sleeps() for _ in range(5)))
finally:
    for neighbour in neighbours:
        neighbour.kill()
"""
    assert int(output_of(script)) >= 50


def test_a_checkpoint_leaves_no_team_of_threads_behind():
    script = """
from lilm_lightning.checkpoints.background_writer import BackgroundWriter
x = torch.randn(1 << 18).exp()
before, writer = set(os.listdir("/proc/self/task")), BackgroundWriter()
writer.submit(x.exp)
writer.finish()
deadline = time.monotonic() + 20
while set(os.listdir("/proc/self/task")) - before and time.monotonic() < deadline:
    time.sleep(0.01)
print(len(set(os.listdir("/proc/self/task")) - before))
"""
    assert output_of(script) == "0"
