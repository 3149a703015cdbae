"""Callbacks and plug-ins that stop, break or hang one rank of a real run."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from lilm_lightning.checkpoints.checkpoint_io import AtomicCheckpointIO


class Misbehave(Callback):
    """`how` is raise, sleep, compile, hold_lock or a signal's name."""

    def __init__(self, how: str, step: int, rank: int = 1):
        self.how, self.step, self.rank = how, step, rank

    def on_train_batch_end(self, trainer, *_, **__):
        if trainer.global_step == self.step:
            self.act(trainer)

    def act(self, trainer):
        if trainer.global_rank != self.rank:
            return
        if self.how == "raise":
            raise RuntimeError("a planned crash")
        if self.how == "sleep":
            time.sleep(1000)
        elif self.how == "compile":
            torch.compile(torch.sin, backend=lambda graph, _: time.sleep(12) or graph)(
                torch.ones(1)
            )
        elif self.how == "hold_lock":
            ctypes.PyDLL(None).sleep(1000)
        else:
            os.kill(os.getpid(), getattr(signal, self.how))


class DeafAfter(Callback):
    """Waits where no signal handler runs and no peer's death is noticed, as in NCCL."""

    def __init__(self, step: int, rank: int = 0):
        self.step, self.rank = step, rank

    def on_train_batch_end(self, trainer, *_):
        while trainer.global_step == self.step and trainer.global_rank == self.rank:
            Path("deaf").touch()
            ctypes.CDLL(None).sleep(1000)


class AskToStop(Callback):
    """In the middle of a step, or after it. On one rank or on all."""

    def __init__(self, step: int, rank: int | None = None, late: bool = False):
        self.step, self.rank, self.late = step, rank, late

    def on_after_backward(self, trainer, module):
        if not self.late:
            self.ask(trainer, trainer.global_step + 1)

    def on_train_batch_end(self, trainer, *_):
        if self.late:
            self.ask(trainer, trainer.global_step)

    def ask(self, trainer, step):
        if step == self.step and self.rank in (None, trainer.global_rank):
            trainer.should_stop = True


class KillAfterSignal(Callback):
    """A scheduler's SIGTERM in a validation, and its SIGKILL once a checkpoint has had time."""

    def __init__(self, step: int):
        self.step = step

    def on_validation_start(self, trainer, module):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_validation_batch_end(self, trainer, *_, **__):
        if trainer.global_step == self.step:
            _wait_for(lambda: any(Path("runs/smoke").rglob("step-*.ckpt")))
            os.kill(os.getpid(), signal.SIGKILL)


class LogStep(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("own/train", float(trainer.global_step))

    def on_validation_epoch_end(self, trainer, module):
        module.log("own/val", float(trainer.global_step))


class SlowDisk(AtomicCheckpointIO):
    """Writes the checkpoint of a step only once the file `disk-ready` exists."""

    def __init__(self, step: int):
        self.step = step

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint["global_step"] == self.step:
            Path("disk-busy").touch()
            _wait_for(Path("disk-ready").exists)
        super().save_checkpoint(checkpoint, path, storage_options)


def _wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def probe(kind, key="callbacks", **arguments):
    """The flag that adds one of this file's classes."""
    spec = {"class_path": f"tests.fault_probes.{kind}", "init_args": arguments}
    return f"--trainer.{key}+={json.dumps(spec)}"
