"""Everything that touches a private name of Lightning, which offers no public way to do these."""

from lightning.pytorch import Trainer
from torch.optim import Optimizer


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


def unscale_before_clipping(optimizer: Optimizer) -> None:
    """Lightning would leave float16 gradients scaled for a fused kernel, and refuse to clip."""
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
