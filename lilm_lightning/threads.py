"""Lets OpenMP's threads spin while they have the cores to themselves, and sleep while they do not.

A small model's step has thousands of short operations, and waking a thread for each is slow. But
beside another process, a thread that spins starves the one that it waits for. libgomp has no call
that changes how threads wait, but its manual says that they spin only 100 times while there are
more of them than CPUs. So a spare team, which does nothing, is kept while the cores are shared.
No result changes, since the same threads do the same work.
"""

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

_NAME = "lilm-core-watcher"
_WATCH_SECONDS = 1.0
_HOLD_SECONDS = 3.0
# After a hold the other work is probably still there, so spinning is tried only briefly.
_TRIAL_SECONDS = 0.1
# One busy process too many makes our threads queue for half of the time or more.
_MOST_QUEUED_SHARE = 0.3


def share_cores() -> None:
    """Start watching for other work, once in a process, unless the environment says how to wait."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    is_watching = any(thread.name == _NAME for thread in threading.enumerate())
    if sys.platform != "linux" or is_chosen or is_watching or torch.get_num_threads() == 1:
        return
    libraries = ctypes.CDLL(torch._C.__file__)  # With those that it links, so torch's own OpenMP.
    if hasattr(libraries, "GOMP_parallel"):
        spare = max(len(os.sched_getaffinity(0)) - torch.get_num_threads(), 0) + 1
        threading.Thread(target=_watch, args=(libraries, spare), name=_NAME, daemon=True).start()


def _watch(libraries: ctypes.CDLL, spare: int) -> None:
    while True:
        seconds = _WATCH_SECONDS
        while _queued_share(seconds) > _MOST_QUEUED_SHARE:
            leader = threading.Thread(target=_hold_team, args=(libraries, spare), daemon=True)
            with suppress(RuntimeError):  # No thread can start while Python exits.
                leader.start()
                leader.join()
            seconds = _TRIAL_SECONDS


def _hold_team(libraries: ctypes.CDLL, spare: int) -> None:
    """Add `spare` idle threads to OpenMP's for a while. They end when the calling thread does."""
    libraries.GOMP_parallel(libraries.getpid, None, 1 + spare, 0)  # Any harmless function.
    time.sleep(_HOLD_SECONDS)


def _queued_share(seconds: float) -> float:
    """Wait, and return how long the other threads queued for a core, as a share of the wait."""
    before = _queued_seconds()
    time.sleep(seconds)
    after = _queued_seconds()
    return sum(after[task] - before[task] for task in before.keys() & after.keys()) / seconds


def _queued_seconds() -> dict[int, float]:
    queued = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread has ended.
            queued[int(task.name)] = int((task / "schedstat").read_text().split()[1]) / 1e9
    queued.pop(threading.get_native_id(), None)
    return queued
