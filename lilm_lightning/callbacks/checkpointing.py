"""When a run saves, and its stop on a signal.

A step is saved before its validation, so that a kill in there loses no training. All else waits
for the start of the next step or the end of the run, when every callback is done with the step.
Rank 0 writes in a thread, from a copy in host memory.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lilm_lightning import lightning_private
from lilm_lightning.callbacks.hang_timeout import HangTimeout
from lilm_lightning.callbacks.recorder import Recorder
from lilm_lightning.callbacks.spikes import pin_checkpoints_before_spikes
from lilm_lightning.callbacks.step_counting import callbacks_of, is_due
from lilm_lightning.callbacks.stop_vote import StopVote
from lilm_lightning.checkpoints.background_writer import BackgroundWriter, HostCopy
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.checkpoint_io import AtomicCheckpointIO
from lilm_lightning.errors import Diverged, Stopped
from lilm_lightning.optim.shards import whole
from lilm_lightning.runs.run_folder import RunFolder

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule

# On the CPU a write takes its time from the training's cores, so only a slow disk is worth hiding.
_SECONDS_TO_WAIT_ON_CPU = 0.5


class Checkpointing(Callback):
    """Saves every so many steps, at the end and on a signal. It must be the first to act."""

    def __init__(
        self,
        recorder: Recorder,
        vote: StopVote,
        hang_timeout: HangTimeout | None,
        *,
        every: int,
        enabled: bool,
    ) -> None:
        self._recorder, self._vote, self._hang_timeout = recorder, vote, hang_timeout
        self._every, self._enabled = every, enabled
        self.writer, self._host_copy = BackgroundWriter(), HostCopy()
        self._resumed: Checkpoint | None = None
        self._saved_step = 0
        #: Whether the step was saved before a validation, whose outcome is yet to be acted on.
        self._awaits_score = False
        #: Whether the step is the best yet by `keep_best`, and so is saved whatever the interval.
        self._is_best = False
        self._reader: RunFolder | None = None
        #: Writes the step under validation, should a signal come.
        self._write_on_signal: Callable[[], None] | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumed, plan = Checkpoint.of(checkpoint), self._recorder.plan
        # Lightning is about to restore each EarlyStopping, with the patience that it had then.
        states = checkpoint["callbacks"]
        for stopper in trainer.early_stopping_callbacks:
            if plan and not plan.checkpoint_facts.validates_like(self._resumed.facts):
                states.pop(stopper.state_key, None)  # A best score on other text says nothing.
            elif stopper.state_key in states:
                states[stopper.state_key]["patience"] = stopper.patience

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, self._module = trainer, cast("LilmModule", pl_module)
        # Such as EarlyStopping's patience, which a validation changes.
        self._callbacks_keep_state = any(map(_keeps_state, callbacks_of(trainer)))
        self._saved_step = trainer.global_step
        if isinstance(io := trainer.strategy.checkpoint_io, AtomicCheckpointIO):
            io.never_finite = _non_finite_keys(pl_module)
        run = self._recorder.plan.continues if self._recorder.plan else None
        resumed, self._resumed = self._resumed, None  # Or its file would stay mapped.
        if run and resumed and resumed.timing["ending"]:
            trainer.should_stop = True
        if resumed and trainer.strategy.broadcast(resumed.owes_validation(run)):
            lightning_private.validate_first(trainer)
            self._awaits_score = run is not None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._vote.signal:
            self._finish()
            raise Stopped(self._vote.signal)
        self._close_step(saves=self._is_save_due() or self._is_best)
        self._is_best = False
        self.writer.raise_failure()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or self._saved_step == trainer.global_step:
            return
        if self._is_save_due() or self._vote.signal:
            self._save(before_validation=True)
            self._awaits_score = True
            if pl_module.device.type == "cpu" or trainer.global_step == trainer.max_steps:
                # A validation may run out of host memory, and there is no GPU to keep busy.
                self.writer.finish()
        elif not self._callbacks_keep_state:
            self._write_on_signal = self._take_checkpoint(before_validation=True)

    def write_if_signalled(self, *_: Any, **__: Any) -> None:
        # Schedulers follow their signal with a kill, which a long validation would not outrun.
        if self._write_on_signal and self._vote.received_signal():
            self.writer.submit(self._write_on_signal)
            self._write_on_signal = None

    on_validation_batch_start = write_if_signalled

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, plan = self._recorder.run, self._recorder.plan
        if run and plan and plan.retention.metric and not trainer.sanity_checking:
            # A folder of its own, since the writer's thread reads the other's curves.
            self._reader = self._reader or RunFolder(run.path)
            step = trainer.global_step
            is_best = trainer.is_global_zero and plan.retention.is_best(self._reader, step)
            self._is_best = trainer.strategy.broadcast(is_best)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        # Finite weights can still be too large to give a finite loss.
        run = self._recorder.run
        if isinstance(error, Diverged) and self._awaits_score and run and trainer.is_global_zero:
            self.writer.submit(partial(run.discard_checkpoint, trainer.global_step))

    def _is_save_due(self) -> bool:
        trainer, plan = self._trainer, self._recorder.plan
        step = trainer.global_step
        is_kept = plan is not None and plan.retention.keeps_for_good(step)
        ends_early = trainer.should_stop and step >= (trainer.min_steps or 0)
        return is_kept or ends_early or is_due(trainer, step, self._every)

    def _finish(self) -> None:
        self._close_step(saves=True)
        self._wait_for_writer()  # A launcher may kill rank 0 once another rank has exited.

    def _wait_for_writer(self) -> None:
        """Have every rank wait for the last write here, where a slow disk is not a hang."""
        if self._hang_timeout:
            self._hang_timeout.allow_slow_work(self._trainer)
        self.writer.finish()
        self._trainer.strategy.barrier()

    def _close_step(self, *, saves: bool) -> None:
        """Save the last step if that is wanted and not yet done, and then prune."""
        was_validated, self._awaits_score, self._write_on_signal = self._awaits_score, False, None
        is_unsaved = saves and self._saved_step != self._trainer.global_step
        if is_unsaved or (was_validated and self._callbacks_keep_state):
            self._save(before_validation=False)
        # Only after a validation, which may show that these weights are the best, or useless.
        if is_unsaved or was_validated:
            self._prune()

    def _save(self, *, before_validation: bool) -> None:
        if write := self._take_checkpoint(before_validation=before_validation):
            self.writer.submit(write)
        self._saved_step = self._trainer.global_step

    def _prune(self) -> None:
        run, plan = self._recorder.run, self._recorder.plan
        if self._enabled and run and plan and self._trainer.is_global_zero:
            self.writer.submit(partial(pin_checkpoints_before_spikes, run))
            self.writer.submit(partial(plan.retention.prune, run))
            if self._module.device.type == "cpu":
                self.writer.finish(_SECONDS_TO_WAIT_ON_CPU)

    def _take_checkpoint(self, *, before_validation: bool) -> Callable[[], None] | None:
        """Copy the state to host memory, and return what writes it. Every rank must call this."""
        trainer, run = self._trainer, self._recorder.run
        if not self._enabled or run is None:
            return None
        step = trainer.global_step
        self._module.guard.check(step, trainer.max_steps)
        self._wait_for_writer()
        self._host_copy.restart()
        # FSDP then gathers each tensor straight into the copy.
        strategy: Any = trainer.strategy
        strategy.to_host = self._host_copy.of_tensor
        checkpoint = lightning_private.dump_checkpoint(trainer)
        strategy.to_host = torch.Tensor.cpu
        if not trainer.is_global_zero:
            return None
        checkpoint["lilm"] |= {
            "before_validation": before_validation,
            "callbacks_keep_state": self._callbacks_keep_state,
            "ending": trainer.should_stop and not _is_out_of_time(trainer),
        }
        checkpoint = self._host_copy.of(checkpoint)

        def write() -> None:
            # First, so that a power cut cannot leave a checkpoint ahead of its metrics.
            run.metrics.flush_to_disk()
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, run.checkpoint_path(step))

        return write


def _non_finite_keys(module: LightningModule) -> set[str]:
    tensors = {key: w for key, w in module.state_dict().items() if isinstance(w, torch.Tensor)}
    return {key for key, tensor in tensors.items() if not whole(tensor).isfinite().all()}


def _keeps_state(callback: Callback) -> bool:
    if isinstance(callback, Timer) or type(callback).__module__.startswith("lilm_lightning."):
        return False
    hooks = ("state_dict", "on_save_checkpoint")
    return any(is_overridden(hook, callback, Callback) for hook in hooks)


def _is_out_of_time(trainer: Trainer) -> bool:
    """Tell whether a Timer ends the run. Its own state says so again at a resume."""
    timers = (callback for callback in callbacks_of(trainer) if isinstance(callback, Timer))
    return any((timer.time_remaining() or 1) < 0 for timer in timers)
