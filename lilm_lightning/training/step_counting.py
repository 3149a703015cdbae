"""Counting in optimizer steps, where Lightning counts in micro-batches and epochs."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import UserError


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether the optimizer steps after this micro-batch."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


def is_due(trainer: Trainer, every: int | None) -> bool:
    """At multiples of `every`, and at the end of each stage and of the run."""
    step = trainer.global_step
    data = getattr(trainer, "datamodule", None)
    ends = data.timeline.ends if isinstance(data, LilmDataModule) else ()
    return step == trainer.max_steps or step in ends or bool(every and step % every == 0)


def planned_steps(max_steps: int, max_epochs: int | None, data: LilmDataModule) -> int:
    """The length of a run. The loader has no end, so epochs are turned into steps."""
    limits = [max_steps] if max_steps > 0 else []
    if max_epochs is not None and max_epochs > 0:
        limits.append(data.steps_for_epochs(max_epochs))
    if not limits:
        raise UserError(
            "The run has no length, which the learning-rate schedule needs.\n"
            "Set trainer.max_steps or trainer.max_epochs to at least 1."
        )
    return min(limits)


class ValidateEvery(Callback):
    """Validates every so many optimizer steps, and after the last."""

    def __init__(self, steps: int | None = None) -> None:
        self.steps = steps
        self._trainers_own: int | float | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Tells EarlyStopping and ModelCheckpoint to act after validations, not after epochs.
        trainer.check_val_every_n_epoch = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainers_own = trainer.val_check_batch

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning reads this right after the hook, and validates if it divides the batch count.
        due = ends_step(trainer, batch_idx) and is_due(trainer, self.steps)
        trainer.val_check_batch = 1 if due else self._trainers_own
