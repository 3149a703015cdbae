"""The train/ and perf/ metrics."""

import math
import time
from collections.abc import Mapping
from typing import Any, Protocol, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lilm_lightning.data import LilmDataModule
from lilm_lightning.model import LilmModel
from lilm_lightning.training import hardware
from lilm_lightning.training.step_counting import ends_step, is_due
from lilm_lightning.training.step_guard import StepGuard


class TrainedModule(Protocol):
    """What is read of LilmModule, which imports this file to add the callback by default."""

    model: LilmModel
    guard: StepGuard
    step_loss: torch.Tensor
    tokens_seen: int
    flops_seen: int
    data: LilmDataModule
    device: torch.device
    trainer: Trainer


def publish(module: LightningModule, metrics: Mapping[str, float]) -> None:
    """Give metrics to callbacks and loggers.

    `self.log` would round to float32, which cannot count tokens, and lag a step behind.
    """
    tensors = {key: torch.tensor(value, dtype=torch.float64) for key, value in metrics.items()}
    module.trainer.callback_metrics.update(tensors)
    if module.trainer.is_global_zero:
        for logger in module.loggers:
            logger.log_metrics(dict(metrics), step=module.global_step)


class StepMetrics(Callback):
    """Reads the device only at steps that log: the first, the last, and every log_every_n_steps."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._clock: tuple[float, int] | None = None
        self._peak_flops: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = None
        name = hardware.device_name(pl_module.device)
        self._peak_flops = hardware.peak_flops(name, str(trainer.precision))

    # Speed is that of training alone, so the clock starts afresh after these.
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, _: Any) -> None:
        self._clock = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._clock is None:
            self._clock = time.perf_counter(), cast(TrainedModule, pl_module).tokens_seen

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        validates = trainer.val_check_batch == 1
        logs = step == 1 or validates or is_due(trainer, every)
        if not (logs and ends_step(trainer, batch_idx)):
            return
        module = cast(TrainedModule, pl_module)
        loss, ends = module.step_loss.item(), module.data.timeline.ends
        self.latest = {
            "train/loss": loss,
            "train/perplexity": math.inf if loss > 700 else math.exp(loss),
            "train/lr": trainer.optimizers[0].param_groups[0]["lr"],
            "train/grad_norm": module.guard.grad_norm.item(),
            "train/tokens": module.tokens_seen,
            "train/flops": float(module.flops_seen),
            **({"train/stage": float(sum(end < step for end in ends))} if ends else {}),
            "train/skipped_steps": int(module.guard.skipped),
            **self._speed(module, batch["inputs"].size(1)),
        }
        publish(pl_module, self.latest)
        module.guard.check(step, trainer.max_steps)

    def _speed(self, module: TrainedModule, seq_len: int) -> dict[str, float]:
        metrics = {}
        if self._clock:
            started, tokens_then = self._clock
            speed = (module.tokens_seen - tokens_then) / (time.perf_counter() - started)
            metrics["perf/tokens_per_second"] = speed
            if self._peak_flops:
                flops = speed * hardware.flops_per_token(module.model, seq_len)
                metrics["perf/mfu"] = flops / (self._peak_flops * module.trainer.world_size)
        self._clock = time.perf_counter(), module.tokens_seen
        if memory := hardware.peak_memory_gb(module.device):
            metrics["perf/peak_memory_gb"] = memory
        return metrics
