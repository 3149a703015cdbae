"""Ending a job whose ranks wait for one that hangs, by the timeouts of the process groups."""

import faulthandler
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from lilm_lightning.callbacks.step_counting import data_of

#: The least limit for starting up, compiling, validating and saving.
SECONDS_FOR_SLOW_WORK = 3600
# Every rank prints its stack so long before the first collective gives up.
_SECONDS_TO_PRINT_STACKS = 2


class HangTimeout(Callback):
    """Limits the wait for other ranks: to `seconds` in an ordinary step, and else to an hour."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._first_step = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        self.allow_slow_work(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # A GPU may queue the second step while another rank still compiles the first.
        starts = (self._first_step, *data_of(trainer).timeline.ends)
        if any(trainer.global_step - start in (0, 1) for start in starts):
            self.allow_slow_work(trainer)
        else:
            self._set(trainer, self._seconds)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.allow_slow_work(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, _: Any) -> None:
        self.allow_slow_work(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        faulthandler.cancel_dump_traceback_later()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        faulthandler.cancel_dump_traceback_later()

    def allow_slow_work(self, trainer: Trainer) -> None:
        self._set(trainer, max(self._seconds, SECONDS_FOR_SLOW_WORK))

    def _set(self, trainer: Trainer, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, file=2)
        groups: list[Any] = [dist.group.WORLD, *getattr(trainer.strategy, "process_groups", ())]
        for group in groups:
            group.set_timeout(timedelta(seconds=seconds + _SECONDS_TO_PRINT_STACKS))
