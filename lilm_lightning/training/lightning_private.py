"""Everything that touches a private name of Lightning, which offers no public way to do these."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer


def trainer_of(module: LightningModule) -> Trainer | None:
    """`module.trainer` raises if there is none."""
    return module._trainer


def shard_over(strategy: ModelParallelStrategy, ranks: int) -> None:
    """The constructor takes this number, but only the Trainer knows it."""
    strategy._data_parallel_size = ranks


def set_step(trainer: Trainer, step: int) -> None:
    """Lightning's saved loop state counts micro-batches, so it holds for one layout only."""
    loop = trainer.fit_loop.epoch_loop
    progress = loop.automatic_optimization.optim_progress.optimizer.step.total
    progress.ready = progress.completed = loop._batches_that_stepped = step


def set_length(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def set_accumulation(trainer: Trainer, micro_batches: int) -> None:
    """Between steps. Lightning steps whenever its count of batches is a multiple of this."""
    trainer.accumulate_grad_batches = micro_batches
    count = trainer.fit_loop.epoch_loop.batch_progress.current
    count.ready += -count.ready % micro_batches


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning stops in mid-step without saving, and waits for the device at every batch."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def act_between_batches(trainer: Trainer, action: Callable[[Callable[[], None]], None]) -> None:
    """After all hooks of a micro-batch. `action` is given what validates if that is due."""
    loop = trainer.fit_loop.epoch_loop
    validate_if_due = loop.on_advance_end
    loop.on_advance_end = lambda data_fetcher: action(partial(validate_if_due, data_fetcher))  # type: ignore[method-assign]


def act_before_first_batch(trainer: Trainer, action: Callable[[Callable[[], None]], None]) -> None:
    """After all on_train_start hooks, even if no step is left. `action` is given what validates."""
    loop = trainer.fit_loop
    run, start = loop.run, loop.on_run_start

    def validate() -> None:
        if trainer.enable_validation:
            loop.epoch_loop._batches_that_stepped -= 1
            trainer.validating = True
            loop.epoch_loop.val_loop.run()
            trainer.training = True
            loop.epoch_loop._batches_that_stepped += 1

    def start_and_act() -> None:
        _log_at_step_in_progress(trainer)
        start()
        action(validate)

    def run_even_if_done() -> None:
        loop.setup_data()
        if not loop.skip:
            return run()
        loop.reset()
        start_and_act()
        loop.on_run_end()

    loop.run, loop.on_run_start = run_even_if_done, start_and_act  # type: ignore[method-assign]


class _LoggerConnectorOneAhead(_LoggerConnector):
    @property
    def should_update_logs(self) -> bool:
        loop = self.trainer.fit_loop.epoch_loop
        loop._batches_that_stepped -= 1
        due = super().should_update_logs
        loop._batches_that_stepped += 1
        return due


def _log_at_step_in_progress(trainer: Trainer) -> None:
    """Lightning and its callbacks log under the number of the step before."""
    trainer.fit_loop.epoch_loop._batches_that_stepped += 1
    trainer._logger_connector.__class__ = _LoggerConnectorOneAhead


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Trainer.save_checkpoint would also write it, and make every rank wait for that."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def check_time_alone(timer: Timer) -> None:
    """A Timer broadcasts after every micro-batch, which makes the host wait for the device."""

    def check(trainer: Trainer) -> None:
        left = timer.time_remaining()
        trainer.should_stop |= left is not None and left <= 0

    timer._check_time_remaining = check  # type: ignore[method-assign]


def let_collectives_wait(trainer: Trainer, seconds: float) -> None:
    """A timeout that the user gave the strategy stays."""
    if getattr(trainer.strategy, "_timeout", None) == default_pg_timeout:
        trainer.strategy._timeout = timedelta(seconds=seconds)  # type: ignore[attr-defined]


def unscale_before_clipping(optimizer: Optimizer) -> None:
    """Lightning would leave float16 gradients scaled for a fused kernel, and refuse to clip."""
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
