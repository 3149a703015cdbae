"""Callbacks that watch a step on a GPU."""

import json
from pathlib import Path

import torch
from lightning.pytorch import Callback


class ForbidWaiting(Callback):
    """Makes any operation raise that has the host wait for the GPU during these steps."""

    def __init__(self, steps: list[int]):
        self.steps = steps

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step + 1 in self.steps else 0)


class TimeSteps(Callback):
    """Writes step-seconds.json, by the GPU's own clock, so that timing makes no step wait."""

    def __init__(self):
        self.starts = {}

    def on_train_batch_start(self, trainer, *_):
        if (step := trainer.global_step + 1) not in self.starts:
            self.starts[step] = torch.cuda.Event(enable_timing=True)
            self.starts[step].record()

    def on_train_end(self, trainer, _):
        torch.cuda.synchronize()
        seconds = {
            step: start.elapsed_time(self.starts[step + 1]) / 1000
            for step, start in self.starts.items()
            if step + 1 in self.starts
        }
        if trainer.is_global_zero:
            Path("step-seconds.json").write_text(json.dumps(seconds))
