"""Everything that touches a private name of Lightning, which offers no public way to do these."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector


def shard_over(strategy: ModelParallelStrategy, ranks: int) -> None:
    """Set the number of data-parallel ranks, which is not known when the strategy is made."""
    strategy._data_parallel_size = ranks


def set_step(trainer: Trainer, step: int) -> None:
    """Set `global_step`. Checkpoints hold that number, and none of Lightning's loop state."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    progress.ready = progress.completed = step


def run_as_one_epoch(trainer: Trainer, steps: int) -> None:
    """Make the run one epoch of so many batches, of which `global_step` are done."""
    loop, done = trainer.fit_loop.epoch_loop, trainer.global_step
    loop.max_steps = trainer.limit_train_batches = steps
    trainer.fit_loop.max_epochs = trainer.current_epoch + 1
    counts: list[Any] = [loop.batch_progress.total, loop.batch_progress.current]
    for count in counts:
        count.ready = count.started = count.processed = count.completed = done
    loop.batch_progress.reset_on_run = lambda: None  # type: ignore[method-assign]
    # Lightning logs under the number of the step before, and we under that of the step itself.
    loop._batches_that_stepped = done + 1
    trainer._logger_connector.__class__ = _LoggerConnectorOneAhead


class _LoggerConnectorOneAhead(_LoggerConnector):
    @property
    def should_update_logs(self) -> bool:
        loop = self.trainer.fit_loop.epoch_loop
        loop._batches_that_stepped -= 1
        is_due = super().should_update_logs
        loop._batches_that_stepped += 1
        return is_due


def validate_first(trainer: Trainer) -> None:
    """Make `fit` validate before its first step, even if no step is left."""
    loop = trainer.fit_loop

    def run() -> None:
        loop.setup_data()
        loop.reset()
        loop.on_run_start()
        if trainer.enable_validation:
            loop.epoch_loop._batches_that_stepped -= 1
            trainer.validating = True
            loop.epoch_loop.val_loop.run()
            trainer.training = True
            loop.epoch_loop._batches_that_stepped += 1
        if not loop.done:
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
        loop.on_run_end()

    loop.run = run  # type: ignore[method-assign]


def leave_signals_alone(trainer: Trainer) -> None:
    """Turn off Lightning's SIGTERM handling, which saves nothing and makes the host wait."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def check_time_alone(timer: Timer) -> None:
    """Stop a Timer's broadcast after each step, at which the host waits for the device."""

    def check(trainer: Trainer) -> None:
        left = timer.time_remaining()
        trainer.should_stop |= left is not None and left <= 0

    timer._check_time_remaining = check  # type: ignore[method-assign]


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return what Trainer.save_checkpoint would write, so that a thread can write it."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
