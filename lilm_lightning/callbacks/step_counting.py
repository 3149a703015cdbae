"""A run's length and the steps that validate, both counted in optimizer steps."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lilm_lightning import lightning_private
from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import UserError


def data_of(trainer: Trainer) -> LilmDataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, LilmDataModule):
        raise UserError("LilmModule takes its batches from a LilmDataModule. Pass one.")
    return data


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the trainer's own list, which Lightning leaves without a type."""
    return getattr(trainer, "callbacks", [])


def is_due(trainer: Trainer, step: int, every: int | None) -> bool:
    """Tell whether a step is a multiple of `every`, or ends a stage or the run."""
    is_an_end = step == trainer.max_steps or step in data_of(trainer).timeline.ends
    return is_an_end or bool(every and step % every == 0)


def logs_step(trainer: Trainer, step: int) -> bool:
    """Tell whether a step logs: the first, every `log_every_n_steps`, and each that validates."""
    intervals = [trainer.log_every_n_steps]  # type: ignore[attr-defined]
    for callback in callbacks_of(trainer):
        intervals += callback.intervals if isinstance(callback, ValidateEvery) else ()
    return step == 1 or any(is_due(trainer, step, every) for every in intervals)


def planned_steps(max_steps: int, max_epochs: int | None, data: LilmDataModule) -> int:
    """Return the length of a run. The loader has no end, so epochs are turned into steps."""
    limits = [max_steps] if max_steps > 0 else []
    if max_epochs is not None and max_epochs > 0:
        limits.append(data.steps_for_epochs(max_epochs))
    if not limits:
        raise UserError(
            "The run has no length, which the learning-rate schedule needs.\n"
            "Set trainer.max_steps or trainer.max_epochs to at least 1."
        )
    return min(limits)


class RunLength(Callback):
    """Tells Lightning how many steps the run has, and how many of them are done."""

    def __init__(self) -> None:
        #: The Trainer's max_steps and max_epochs as they were given, for a second `fit`.
        self._limits: tuple[int, int | None] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # EarlyStopping and ModelCheckpoint then act after validations, and not after epochs.
        trainer.check_val_every_n_epoch = None
        for saver in callbacks_of(trainer):
            if isinstance(saver, ModelCheckpoint):
                saver.on_train_batch_end = partial(_save_if_due, saver)  # type: ignore[method-assign]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `setup`: the steps of an epoch depend on the checkpoint, which is loaded after it.
        self._limits = self._limits or (trainer.max_steps, trainer.max_epochs)
        lightning_private.run_as_one_epoch(trainer, planned_steps(*self._limits, data_of(trainer)))


def _save_if_due(saver: ModelCheckpoint, trainer: Trainer, module: Any, *batch: Any) -> None:
    # Shown a module that steps by itself, ModelCheckpoint would ignore its train_time_interval.
    if type(saver).on_train_batch_end is ModelCheckpoint.on_train_batch_end:
        module = SimpleNamespace(automatic_optimization=True)
    type(saver).on_train_batch_end(saver, trainer, module, *batch)


class ValidateEvery(Callback):
    """Validates at the multiples of any interval, and at the end of each stage and of the run."""

    def __init__(self, *intervals: int | None) -> None:
        self.intervals = intervals or (None,)
        self._trainers_interval: int | float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainers_interval = trainer.val_check_batch

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Lightning reads this right after the hook, and validates if it divides the step.
        validates = any(is_due(trainer, trainer.global_step, every) for every in self.intervals)
        trainer.val_check_batch = 1 if validates else self._trainers_interval
