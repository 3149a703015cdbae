"""The train/ and perf/ metrics. The device is read only at steps that log or save."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lilm_lightning import hardware
from lilm_lightning.callbacks.diagnostics import Diagnostics
from lilm_lightning.callbacks.objectives import Objectives
from lilm_lightning.callbacks.spikes import LossHistory, StepLosses
from lilm_lightning.model.network import RECONFIGURABLE

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule


@dataclass
class Progress:
    """What the steps so far add up to, as a checkpoint keeps it."""

    tokens_seen: int = 0
    flops_seen: int = 0
    #: Of the last step. None if the optimizer sets its own.
    lr: float | None = None


def as_tensors(metrics: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
    return {
        key: value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        for key, value in metrics.items()
    }


def log_exactly(trainer: Trainer, step: int, metrics: Mapping[str, float]) -> None:
    """Give metrics to the loggers. `self.log` would round to float32, which cannot count tokens."""
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=step)


class StepMetrics(Callback):
    """Puts each step's metrics in `trainer.callback_metrics`, and logs those that are due."""

    def __init__(self, diagnostics: Diagnostics, objectives: Objectives) -> None:
        self._diagnostics, self._objectives = diagnostics, objectives
        self._module: LilmModule | None = None
        #: Of the last step. A tensor may be on the device, and reading it then waits for that.
        self._metrics: dict[str, Tensor | float] = {}
        self._history = LossHistory()
        self._logged_step = 0
        #: When the clock started, and the tokens seen by then.
        self._clock: tuple[float, int] | None = None
        self._scored_tokens = 0
        self._peak_flops: float | None = None
        #: By length and head rows. Counting a user's layer means running it.
        self._flops: dict[tuple[int, int | None], int] = {}

    def state_dict(self) -> dict[str, Any]:
        # A resume forgets the steps after its checkpoint, so those up to it must be on record.
        if self._module:
            for step, metrics in self._history.read().items():
                log_exactly(self._module.trainer, step, metrics)
        return self._history.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = LossHistory(**state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._module, self._clock, self._flops = cast("LilmModule", pl_module), None, {}
        self._logged_step = trainer.global_step
        name = hardware.device_name(pl_module.device)
        self._peak_flops = hardware.peak_flops(name, str(trainer.precision))

    # Speed is that of training alone, so the clock starts afresh after these two.
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, _: Any) -> None:
        self._clock = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._clock is None:
            self._start_clock(cast("LilmModule", pl_module))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        module = cast("LilmModule", pl_module)
        self._scored_tokens += batch.get("step_targets", self._objectives.tokens)
        self._count_step(module)
        shared = trainer.callback_metrics
        for key in self._metrics:
            shared.pop(key, None)
        self._metrics = self._step_metrics(module)
        shared.update(as_tensors(self._metrics))
        if "train/perplexity" in self._metrics:
            self._note_losses(module)
        if module.totals.logs:
            self._log_step(module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A callback or max_time can end the run at a step that does not log.
        if self._module and trainer.global_step > self._logged_step:
            self._log_step(self._module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_start(trainer, pl_module)
        self._module = None

    def _flops_per_token(self, module: "LilmModule") -> int:
        """Return the FLOPs of a token in the step that has just been taken."""
        seq_len = module.data.timeline.after(module.global_step - 1).seq_len
        if (key := (seq_len, module.model.head_rows)) not in self._flops:
            self._flops[key] = module.model.flops_per_token(seq_len)
        return self._flops[key]

    def _count_step(self, module: "LilmModule") -> None:
        tokens = self._objectives.tokens
        lr = module.trainer.optimizers[0].param_groups[0].get("lr")
        module.progress.tokens_seen += tokens
        module.progress.flops_seen += tokens * self._flops_per_token(module)
        module.progress.lr = None if lr is None else float(lr)

    def _step_metrics(self, module: "LilmModule") -> dict[str, Tensor | float]:
        progress, timeline = module.progress, module.data.timeline
        metrics: dict[str, Tensor | float] = {}
        stage = timeline.after(module.global_step - 1)
        if module.totals.has_loss:
            metrics |= {f"train/{name}": term for name, term in module.totals.terms.items()}
            if module.objective_of(stage).is_cross_entropy:
                metrics["train/perplexity"] = module.totals.terms["loss"].exp()
        if progress.lr is not None:
            metrics["train/lr"] = progress.lr
        metrics["train/grad_norm"] = module.guard.grad_norm
        metrics["train/tokens"] = progress.tokens_seen
        metrics["train/flops"] = float(progress.flops_seen)
        if stage.name:
            metrics["train/stage"] = float(timeline.stages.index(stage))
        metrics["train/skipped_steps"] = module.guard.skipped
        return self._objectives.metrics | metrics | self._diagnostics.metrics

    def _note_losses(self, module: "LilmModule") -> None:
        """Keep the step's losses on the device, for the next step that logs to look through."""
        step, data, totals = module.global_step, module.data, module.totals
        segment, stage = data.plan.segment(step - 1), data.timeline.after(step - 1)
        settings = [getattr(module.config, key) for key in RECONFIGURABLE]
        shape = stage.start, stage.batch_size, stage.seq_len, settings
        conditions = repr((segment.contents, segment.weights, shape))
        losses, sources = totals.terms["loss"][None], []
        if totals.by_source is not None:
            sources = data.source_names("train")
            losses = torch.cat((losses, totals.by_source.flatten()))
            names = [f"train/{name}/loss" for name in sources]
            means = torch.div(*totals.by_source).unbind()
            module.trainer.callback_metrics.update(zip(names, means, strict=True))
        self._history.unread.append(StepLosses(step, totals.logs, conditions, sources, losses))

    def _log_step(self, module: "LilmModule") -> None:
        trainer = module.trainer
        self._logged_step = step = trainer.global_step
        on_device = {k: v for k, v in self._metrics.items() if isinstance(v, Tensor)}
        values = torch.stack(list(on_device.values())).tolist()
        metrics = cast(dict[str, float], self._metrics | dict(zip(on_device, values, strict=True)))
        if "train/perplexity" in metrics:  # In float32 it would overflow early.
            loss = metrics["train/loss"]
            metrics["train/perplexity"] = math.inf if loss > 700 else math.exp(loss)
        metrics["train/skipped_steps"] = int(metrics["train/skipped_steps"])
        speed = self._speed(module)
        trainer.callback_metrics.update(as_tensors(metrics | speed))
        by_step = self._history.read()
        by_step[step] = metrics | speed | by_step.get(step, {})
        for logged, found in by_step.items():
            log_exactly(trainer, logged, found)
        module.guard.check(step, trainer.max_steps)

    def _start_clock(self, module: "LilmModule") -> None:
        self._clock, self._scored_tokens = (time.perf_counter(), module.progress.tokens_seen), 0

    def _speed(self, module: "LilmModule") -> dict[str, float]:
        metrics = {}
        if self._clock:
            started, tokens_then = self._clock
            tokens = module.progress.tokens_seen - tokens_then
            seconds = time.perf_counter() - started
            speed = metrics["perf/tokens_per_second"] = tokens / seconds
            if self._scored_tokens < tokens:
                metrics["perf/scored_tokens_per_second"] = self._scored_tokens / seconds
            if self._peak_flops:
                peak = self._peak_flops * module.trainer.world_size
                metrics["perf/mfu"] = speed * self._flops_per_token(module) / peak
        self._start_clock(module)
        if memory := hardware.peak_memory_gb(module.device):
            metrics["perf/peak_memory_gb"] = memory
        return metrics
