"""When a run saves, and when it stops."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lilm_lightning.errors import UserError
from lilm_lightning.training.callbacks.recorder import Recorder
from lilm_lightning.training.interruption import Stopped, StopSignals
from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.step_counting import is_due


class Checkpointing(Callback):
    """Acts between steps: after a step's validation, and before the next one's first gradient."""

    def __init__(
        self,
        recorder: Recorder,
        signals: StopSignals,
        *,
        every: int,
        enabled: bool,
    ) -> None:
        self._recorder = recorder
        self._signals = signals
        self._every = every
        self._enabled = enabled
        self._saved_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._signals.connect()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        stop, plan = self._signals.agreed(), self._recorder.plan
        if (
            stop
            or is_due(trainer, self._every)
            or (plan and plan.retention.keeps_for_good(trainer.global_step))
        ):
            self._save(trainer, cast(LilmModule, pl_module))
        if stop:
            raise Stopped(stop)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, cast(LilmModule, pl_module))

    def _save(self, trainer: Trainer, module: LilmModule) -> None:
        step, run, plan = trainer.global_step, self._recorder.run, self._recorder.plan
        if not self._enabled or run is None or plan is None or step == self._saved_step:
            return
        module.guard.check(step, trainer.max_steps)
        self._saved_step = step
        # First, so that a power cut cannot leave a checkpoint ahead of its metrics.
        self._recorder.on_rank_zero(run.metrics.flush_to_disk)
        failure = None
        try:
            trainer.save_checkpoint(run.checkpoint_path(step), weights_only=False)
        except UserError as error:
            failure = error
            trainer.strategy.barrier()  # The one that ends save_checkpoint on the other ranks.

        def prune() -> None:
            if failure:
                raise failure
            plan.retention.prune(run)

        self._recorder.on_rank_zero(prune)
