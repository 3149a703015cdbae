"""Keeping the losses of a validation or a test by block, for the paired test of two runs."""

from typing import TYPE_CHECKING, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lilm_lightning.callbacks.recorder import Recorder
from lilm_lightning.runs.scores import write_examples

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule


class ExampleLosses(Callback):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._recorder.run
        if run and trainer.is_global_zero and not trainer.sanity_checking:
            write_examples(run, trainer.global_step, cast("LilmModule", pl_module).scoring.examples)

    on_test_epoch_end = on_validation_epoch_end
