"""The train/ and perf/ metrics."""

import math
import time
from collections.abc import Mapping
from typing import Any, Protocol, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lilm_lightning.data import LilmDataModule
from lilm_lightning.model import LilmModel
from lilm_lightning.model.network import RECONFIGURABLE
from lilm_lightning.training import hardware
from lilm_lightning.training.loss_history import LossHistory, StepLosses
from lilm_lightning.training.step_counting import ValidateEvery, ends_step
from lilm_lightning.training.step_guard import StepGuard
from lilm_lightning.training.step_totals import StepTotals


class TrainedModule(Protocol):
    """What is read of LilmModule, which imports this file to add the callback by default."""

    model: LilmModel
    guard: StepGuard
    totals: StepTotals
    step_loss: torch.Tensor
    step_metrics: dict[str, torch.Tensor | float]
    tokens_seen: int
    data: LilmDataModule
    device: torch.device
    trainer: Trainer

    def flops_per_token(self, seq_len: int, step: int) -> int: ...


def as_tensors(metrics: Mapping[str, float]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in metrics.items()}


def publish(module: LightningModule, metrics: Mapping[str, float]) -> None:
    """Give metrics to callbacks and loggers.

    `self.log` would round to float32, which cannot count tokens, and lag a step behind.
    """
    module.trainer.callback_metrics.update(as_tensors(metrics))
    _log(module.trainer, module.global_step, metrics)


def _log(trainer: Trainer, step: int, metrics: Mapping[str, float]) -> None:
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=step)


def logs_next_step(trainer: Any) -> bool:
    """The first step logs, every log_every_n_steps, and each that validates."""
    step = trainer.global_step + 1
    validations = (each.steps for each in trainer.callbacks if isinstance(each, ValidateEvery))
    return step in (1, trainer.max_steps, *trainer.datamodule.timeline.ends) or any(
        every and step % every == 0 for every in (trainer.log_every_n_steps, *validations)
    )


class StepMetrics(Callback):
    """Reads the device only at steps that log or save."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._clock: tuple[float, int] | None = None
        #: Since the clock started.
        self._scored_tokens = 0
        self._peak_flops: float | None = None
        self._history = LossHistory()
        self._module: TrainedModule | None = None
        self._noted_step = self._logged_step = 0

    def state_dict(self) -> dict[str, Any]:
        # A resume forgets the steps after its checkpoint, so those up to it must be on record.
        if self._module:
            self._log_history(self._module)
        return self._history.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = LossHistory(**state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock, self._module = None, cast(TrainedModule, pl_module)
        self._noted_step = self._logged_step = trainer.global_step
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
            self._scored_tokens = 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not ends_step(trainer, batch_idx):
            return
        module = cast(TrainedModule, pl_module)
        self._scored_tokens += module.totals.targets
        self._note(module)
        if module.totals.diagnostics:
            self._log_step(module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A callback or max_time can end the run at a step that does not log.
        if self._module and trainer.global_step > self._logged_step:
            self._log_step(self._module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_start(trainer, pl_module)
        self._module = None

    def _note(self, module: TrainedModule) -> None:
        step, data = module.trainer.global_step, module.data
        if step == self._noted_step or not module.totals.has_targets:
            return
        self._noted_step, segment = step, data.plan.segment(step - 1)
        stage, names = data.timeline.after(step - 1), data.source_names("train")
        settings = [getattr(module.model.config, key) for key in RECONFIGURABLE]
        shape = stage.start, stage.batch_size, stage.seq_len, settings
        conditions = repr((segment.contents, segment.weights, shape))
        totals = torch.cat((module.step_loss[None], module.totals.by_source.flatten()))
        logs, sources = module.totals.diagnostics is not None, names if len(names) > 1 else []
        self._history.unread.append(StepLosses(step, logs, conditions, sources, totals))

    def _log_history(self, module: TrainedModule, but: int | None = None) -> dict[str, float]:
        """Gives the metrics of the step `but`, instead of logging them."""
        self._note(module)
        by_step = self._history.read()
        kept = by_step.pop(but, {}) if but else {}
        for step, metrics in by_step.items():
            _log(module.trainer, step, metrics)
        return kept

    def _log_step(self, module: TrainedModule) -> None:
        trainer = module.trainer
        self._logged_step = step = trainer.global_step
        on_device = {k: v for k, v in module.step_metrics.items() if isinstance(v, torch.Tensor)}
        read = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))
        if (loss := read.get("train/loss")) is not None:
            # In float32 it would overflow early.
            read["train/perplexity"] = math.inf if loss > 700 else math.exp(loss)
        self.latest = {
            **cast(dict[str, float], module.step_metrics | read),
            "train/skipped_steps": int(read["train/skipped_steps"]),
            **self._speed(module, step),
        }
        trainer.callback_metrics.update(as_tensors(self.latest))
        _log(trainer, step, self.latest | self._log_history(module, but=step))
        module.guard.check(step, trainer.max_steps)

    def _speed(self, module: TrainedModule, step: int) -> dict[str, float]:
        metrics = {}
        if self._clock:
            started, tokens_then = self._clock
            tokens, seconds = module.tokens_seen - tokens_then, time.perf_counter() - started
            speed = metrics["perf/tokens_per_second"] = tokens / seconds
            if self._scored_tokens < tokens:
                metrics["perf/scored_tokens_per_second"] = self._scored_tokens / seconds
            if self._peak_flops:
                seq_len = module.data.timeline.after(step - 1).seq_len
                flops = speed * module.flops_per_token(seq_len, step)
                metrics["perf/mfu"] = flops / (self._peak_flops * module.trainer.world_size)
        self._clock, self._scored_tokens = (time.perf_counter(), module.tokens_seen), 0
        if memory := hardware.peak_memory_gb(module.device):
            metrics["perf/peak_memory_gb"] = memory
        return metrics
