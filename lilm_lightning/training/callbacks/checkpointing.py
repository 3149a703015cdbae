"""When a run saves, and when it stops."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lilm_lightning.checkpoints.background_writer import BackgroundWriter, HostCopy
from lilm_lightning.checkpoints.checkpoint_file import owes_validation
from lilm_lightning.errors import Diverged
from lilm_lightning.training import lightning_private
from lilm_lightning.training.callbacks.recorder import Recorder
from lilm_lightning.training.interruption import Stopped, StopSignals
from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.spikes import pin_checkpoints_before_spikes
from lilm_lightning.training.step_counting import is_due
from lilm_lightning.training.stop_vote import all_ranks_come_to
from lilm_lightning.training.strategies import FSDP2Strategy

# On the CPU a write takes its time from the training's cores, so only a slow disk is worth hiding.
_SECONDS_TO_WAIT_ON_CPU = 0.5


class Checkpointing(Callback):
    """Saves and stops between steps only. A step that validates is saved first."""

    def __init__(
        self, recorder: Recorder, signals: StopSignals, *, every: int, enabled: bool
    ) -> None:
        self._recorder, self._signals = recorder, signals
        self._every, self._enabled = every, enabled
        self.writer, self._host_copy = BackgroundWriter(), HostCopy()
        #: The `lilm` entry of the checkpoint that the run goes on from.
        self._resumed: dict[str, Any] = {}
        self._finished_step = self._saved_step = self._validated_step = 0
        self._unwritten: Callable[[], None] | None = None
        self._awaits_score = False
        self._callback_asked = self._is_asking_anew = False
        # What all ranks have agreed on: a signal that stops the run, or a callback that ends it.
        self._stop_signal, self._is_ending = 0, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._module = trainer, cast(LilmModule, pl_module)
        self._module.stop_vote.wants_to_stop = self._wants_to_stop
        # Such as EarlyStopping's patience, which a validation changes.
        self._callbacks_keep_state = any(map(_keeps_state, _callbacks(trainer)))
        for timer in _timers(trainer):
            lightning_private.check_time_alone(timer)
        lightning_private.act_between_batches(trainer, self._after_batch)
        lightning_private.act_before_first_batch(trainer, self._take_up)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumed = checkpoint["lilm"]

    def _take_up(self, validate: Callable[[], None]) -> None:
        """Finishes the step that the checkpoint was saved at."""
        trainer, plan = self._trainer, self._recorder.plan
        step = self._finished_step = self._saved_step = trainer.global_step
        run = plan.continues if plan else None
        if run and self._resumed.get("ending"):
            trainer.should_stop = self._is_ending = True
        if self._recorder.on_rank_zero(lambda: owes_validation(self._resumed, step, run)):
            validate()
            if run:
                self._after_validation()
        self._agree()
        self._stop_if_asked()

    def _after_batch(self, validate_if_due: Callable[[], None]) -> None:
        trainer = self._trainer
        step = trainer.global_step
        ends_step, self._finished_step = step > self._finished_step, step
        if trainer.should_stop and not self._is_ending:
            # Lightning would leave in mid-step, or on this rank alone.
            trainer.should_stop, self._callback_asked = False, True
            self._is_asking_anew = True
        if not ends_step:
            return
        if self._is_stop_voted():
            self._agree()
        # A wish that came after the vote ends the run here if all share it, and else a step later.
        if self._is_asking_anew and not self._is_ending:
            self._is_asking_anew = False
            trainer.should_stop = self._is_ending = all_ranks_come_to(f"stop/{step}")
        validate_if_due()
        if self._validated_step == step:
            self._after_validation()
        elif self._is_save_due():
            self._save()
        self._stop_if_asked()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._validated_step = trainer.global_step
        if self._saved_step == trainer.global_step:
            return
        if self._is_save_due() or self._stop_signal:
            self._save(before_validation=True)
            self._awaits_score = trainer.is_global_zero
            if pl_module.device.type == "cpu" or trainer.global_step == trainer.max_steps:
                # A validation may run out of host memory, and there is no GPU to keep busy.
                self._recorder.on_rank_zero(self.writer.finish)
        elif not self._callbacks_keep_state:
            self._unwritten = self._take_checkpoint(before_validation=True)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        # Schedulers follow their signal with a kill, which a long validation would not outrun.
        if self._unwritten and self._signals.received:
            self.writer.submit(self._unwritten)
            self._unwritten = None

    def _after_validation(self) -> None:
        self._unwritten, self._awaits_score = None, False
        self._agree()
        if self._saved_step != self._trainer.global_step:
            if self._is_save_due():
                self._save()
        elif self._callbacks_keep_state:
            self._save()
        else:
            self._prune()

    def _wants_to_stop(self) -> bool:
        is_new_wish = (self._callback_asked or self._trainer.should_stop) and not self._is_ending
        return bool(self._signals.received or self.writer.failure or is_new_wish)

    def _is_stop_voted(self) -> bool:
        is_alone = self._trainer.world_size == 1
        return self._wants_to_stop() if is_alone else self._module.stop_vote.carried()

    def _agree(self) -> None:
        """Learns every rank's wishes. It makes the host wait, so no ordinary step comes here."""
        self._callback_asked |= self._trainer.should_stop
        own = [self._signals.received, self._callback_asked, self.writer.failure is not None]
        wishes = torch.tensor(own, device=self._module.device)
        if self._trainer.world_size > 1:
            dist.all_reduce(wishes, dist.ReduceOp.MAX)
        self._stop_signal, callback_asked, write_failed = wishes.tolist()
        if write_failed:
            self._recorder.on_rank_zero(self.writer.finish)
        if callback_asked:
            self._trainer.should_stop = self._is_ending = True

    def _stop_if_asked(self) -> None:
        if self._stop_signal and not self._is_last_step():
            self._finish()
            raise Stopped(self._stop_signal)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def _finish(self) -> None:
        if self._saved_step != self._trainer.global_step:
            self._save()
        self._recorder.on_rank_zero(self.writer.finish)

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        # Finite weights can still be too large to give a finite loss.
        if isinstance(error, Diverged) and self._awaits_score and (run := self._recorder.run):
            self.writer.submit(partial(run.discard_checkpoint, trainer.global_step))

    def _is_last_step(self) -> bool:
        trainer = self._trainer
        may_end = self._is_ending and trainer.global_step >= (trainer.min_steps or 0)
        return may_end or trainer.global_step >= trainer.max_steps

    def _is_save_due(self) -> bool:
        plan = self._recorder.plan
        is_kept = plan is not None and plan.retention.keeps_for_good(self._trainer.global_step)
        return is_kept or self._is_last_step() or is_due(self._trainer, self._every)

    def _save(self, *, before_validation: bool = False) -> None:
        write = self._take_checkpoint(before_validation=before_validation)
        self._saved_step = self._trainer.global_step
        if write:
            self.writer.submit(write)
        if not before_validation:  # Which may show that these weights are the best, or useless.
            self._prune()

    def _prune(self) -> None:
        run, plan = self._recorder.run, self._recorder.plan
        if not (self._enabled and run and plan):
            return
        if self._trainer.is_global_zero:
            self.writer.submit(partial(pin_checkpoints_before_spikes, run))
            self.writer.submit(partial(plan.retention.prune, run))
        if self._module.device.type == "cpu":
            self._recorder.on_rank_zero(partial(self.writer.finish, _SECONDS_TO_WAIT_ON_CPU))

    def _take_checkpoint(self, *, before_validation: bool) -> Callable[[], None] | None:
        """Every rank takes part. Rank 0 gets what writes it."""
        trainer, run = self._trainer, self._recorder.run
        if not self._enabled or run is None:
            return None
        step = trainer.global_step
        self._module.guard.check(step, trainer.max_steps)
        self._recorder.on_rank_zero(self.writer.finish)
        self._host_copy.restart()
        if isinstance(trainer.strategy, FSDP2Strategy):
            trainer.strategy.to_host = self._host_copy.of_tensor
        checkpoint = lightning_private.dump_checkpoint(trainer)
        if isinstance(trainer.strategy, FSDP2Strategy):
            trainer.strategy.to_host = torch.Tensor.cpu
        if not trainer.is_global_zero:
            return None
        checkpoint["lilm"] |= {
            "before_validation": before_validation,
            "callbacks_keep_state": self._callbacks_keep_state,
            "ending": self._is_ending and not _is_out_of_time(trainer),
        }
        checkpoint = self._host_copy.of(checkpoint)

        def write() -> None:
            # First, so that a power cut cannot leave a checkpoint ahead of its metrics.
            run.metrics.flush_to_disk()
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, run.checkpoint_path(step))

        return write


def _callbacks(trainer: Trainer) -> list[Callback]:
    return getattr(trainer, "callbacks", [])


def _timers(trainer: Trainer) -> list[Timer]:
    return [callback for callback in _callbacks(trainer) if isinstance(callback, Timer)]


def _keeps_state(callback: Callback) -> bool:
    if isinstance(callback, Timer) or type(callback).__module__.startswith("lilm_lightning."):
        return False
    hooks = ("state_dict", "on_save_checkpoint")
    return any(is_overridden(hook, callback, Callback) for hook in hooks)


def _is_out_of_time(trainer: Trainer) -> bool:
    """A timer's own state says so at a resume."""
    return any((timer.time_remaining() or 1) < 0 for timer in _timers(trainer))
