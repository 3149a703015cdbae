"""Turning a signal to any rank into an orderly stop of all of them."""

import os
import re
import shutil
import signal
import subprocess
import time
from types import FrameType

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lilm_lightning.training import lightning_private

_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
# Launchers pass Ctrl-C on, so one press can arrive twice.
_SECONDS_FOR_ONE_PRESS = 2


class Stopped(BaseException):
    """The run was told to stop. Not an Exception, so that no library swallows it."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class StopSignals:
    """Until `defer` a signal stops at once, as nothing can be lost. From then on it is noted."""

    def __init__(self) -> None:
        self._deferring = False
        self._received = 0
        self._received_at = 0.0
        self._group: dist.ProcessGroup | None = None
        for number in _STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
            if not self._deferring:
                raise Stopped(number)
        elif (
            number == signal.SIGINT
            and time.monotonic() > self._received_at + _SECONDS_FOR_ONE_PRESS
        ):
            raise KeyboardInterrupt

    def defer(self, trainer: Trainer) -> None:
        self._deferring = True
        lightning_private.leave_signals_alone(trainer)

    def connect(self) -> None:
        if dist.is_initialized():
            # On the CPU, so that asking at every step never waits for a GPU.
            self._group = dist.new_group(backend="gloo")

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Every rank must call this."""
        if self._group is None:
            return self._received
        number = torch.tensor(self._received)
        dist.all_reduce(number, dist.ReduceOp.MAX, self._group)
        return int(number)


def requeue_slurm_job() -> str | None:
    """Put the surrounding batch job back in the queue. Gives a line that says what happened."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job or not shutil.which("scontrol"):
        return None

    def scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=60)

    try:
        # scancel and preemption also send SIGTERM. Slurm has then decided the job's fate itself.
        if not re.search(r"\bJobState=RUNNING\b", scontrol("show", "job", job).stdout):
            return f"Slurm is ending job {job} itself, so it is not requeued from here."
        result = scontrol("requeue", job)
    except subprocess.TimeoutExpired:
        return f"Slurm did not answer, so job {job} is not requeued."
    if result.returncode:
        return f"Could not requeue Slurm job {job}: {result.stderr.strip()}"
    return f"Requeued Slurm job {job}."
