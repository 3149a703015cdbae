"""How the ranks agree to stop: one small all-reduce after each step and each validation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from lilm_lightning import lightning_private
from lilm_lightning.callbacks.step_counting import callbacks_of


class StopVote(Callback):
    """Makes one rank's signal, or one rank's `trainer.should_stop`, that of all.

    It must come after every callback that sets `should_stop`. On CUDA a step reads the vote of
    the step before, so that the host never waits for the device.

    Args:
        received_signal: Gives the number of a stop signal that this process has had, or 0.
    """

    def __init__(self, received_signal: Callable[[], int]) -> None:
        self.received_signal = received_signal
        #: The signal that all ranks have agreed to stop for, or 0.
        self.signal = 0
        self._asked_to_end = self._agreed_to_end = False
        self._in_flight: tuple[Tensor, torch.Event] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for callback in callbacks_of(trainer):
            if isinstance(callback, Timer):
                lightning_private.check_time_alone(callback)
        self._vote(trainer, waits=True)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._vote(trainer, waits=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._vote(trainer, waits=True)

    def _vote(self, trainer: Trainer, *, waits: bool) -> None:
        self._asked_to_end |= trainer.should_stop
        wishes = [self.received_signal(), int(self._asked_to_end)]
        if trainer.world_size > 1:
            wishes = self._maximum_over_ranks(wishes, trainer.strategy.root_device, waits)
        self.signal = self.signal or wishes[0]
        self._agreed_to_end |= bool(wishes[1])
        trainer.should_stop = self._agreed_to_end

    def _maximum_over_ranks(self, own: list[int], device: torch.device, waits: bool) -> list[int]:
        # Filled on the device, since a copy from the host would wait for it.
        wishes = torch.stack([torch.full((), wish, device=device) for wish in own])
        dist.all_reduce(wishes, dist.ReduceOp.MAX)
        earlier, self._in_flight = self._in_flight, None
        if waits or device.type != "cuda":
            return wishes.tolist()
        on_host, copied = wishes.to("cpu", non_blocking=True), torch.Event(device)
        copied.record()
        self._in_flight = on_host, copied
        if earlier is None:
            return [0, 0]
        earlier[1].synchronize()
        return earlier[0].tolist()
