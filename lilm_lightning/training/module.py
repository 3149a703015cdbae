"""The LightningModule, which adds training to a model that can be loaded and scored."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.data import Batch, LilmDataModule
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.errors import Diverged, UserError
from lilm_lightning.model import LilmConfig
from lilm_lightning.optim import (
    AdamW,
    Cosine,
    Muon,
    ParameterGroups,
    ScaledMuon,
    Schedule,
    parameter_groups,
)
from lilm_lightning.training import hardware, lightning_private, mixer_check, step_counting
from lilm_lightning.training.rehearsal import rehearse
from lilm_lightning.training.saved_optimizer import SavedOptimizer, leave_out_new_rows
from lilm_lightning.training.scored_module import ScoredModule
from lilm_lightning.training.step_guard import StepGuard, local_grad_norms
from lilm_lightning.training.step_metrics import StepMetrics, logs_next_step, publish
from lilm_lightning.training.step_totals import StepTotals
from lilm_lightning.training.stop_vote import StopVote
from lilm_lightning.training.strategies import average_in_rank_order


class _SetRate(Callback):
    """Comes before all other callbacks, so that they read their own step's rate."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        pl_module.set_rate()


class LilmModule(ScoredModule):
    """Trains a lilm model on next-token prediction.

    Args:
        config: The shape of the model.
        optimizer: AdamW, Muon, ScaledMuon, or the class path of any torch optimizer.
        schedule: Cosine, WarmupStableDecay, or the class path of a Schedule.
        init_from: Weights to start from: a checkpoint, a run folder, an export, a state_dict, or
            a Hugging Face model's name or folder.
        compile: Compile each layer and the loss with torch.compile.
    """

    def __init__(
        self,
        config: LilmConfig,
        optimizer: Callable[[ParameterGroups], Optimizer] = AdamW,
        schedule: Schedule | None = None,
        init_from: str | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(config, init_from, compile)
        self.make_optimizer = optimizer
        self.schedule = schedule or Cosine()
        self.tokens_seen = self.flops_seen = 0
        self.step_loss = torch.zeros((), device="cpu")
        self.guard = StepGuard(torch.device("cpu"))
        self.stop_vote = StopVote()
        self.totals = StepTotals(1, logs=False)
        #: Of the last step. A tensor may be on the device, and reading it then waits for that.
        self.step_metrics: dict[str, Tensor | float] = {}
        self._rate: float | None = None
        self._flops: dict[tuple[int, bool], int] = {}
        self._saved = SavedOptimizer()
        self._has_checked_mixers = False

    def check_mixers(self, data: LilmDataModule, device: torch.device) -> None:
        """Try a user's mixers at each length that they will train on, once the data is prepared."""
        if self._has_checked_mixers or {"conv", "attention"}.issuperset(self.config.layer_kinds):
            return
        packs = data.isolate_documents
        if packs is None:
            packs = any(text.is_packed for text in data.prepared.train.values())
        for length, stage in {stage.seq_len: stage for stage in data.timeline.stages}.items():
            mixer_check.check(replace(self.config, **stage.model), length, device, packs=packs)
        self._has_checked_mixers = True

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != TrainerFn.FITTING:
            return
        trainer = self.trainer
        self.check_mixers(self.data, trainer.strategy.root_device)
        callbacks = getattr(trainer, "callbacks", [])
        if not any(isinstance(callback, _SetRate) for callback in callbacks):
            callbacks.insert(0, _SetRate())
        self._given_steps = trainer.max_steps
        self._plan_steps()
        if not self.data.has_split("val"):
            trainer.limit_val_batches = 0
        accumulation = self.data.accumulation(trainer.world_size)
        if trainer.accumulate_grad_batches not in (1, accumulation):
            raise UserError(
                "accumulate_grad_batches follows from the data module's batch_size and "
                "micro_batch_size. Set those instead."
            )
        trainer.accumulate_grad_batches = accumulation

    def _plan_steps(self) -> None:
        steps = step_counting.planned_steps(self._given_steps, self.trainer.max_epochs, self.data)
        lightning_private.set_length(self.trainer, steps)

    @property
    def stage(self) -> Stage:
        """That of the step under way, or between steps, of the next."""
        return self.data.timeline.after(self.global_step)

    def on_train_start(self) -> None:
        self._accumulate_for_next_step()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Not before now, as a stage's last step is validated and saved with its own config.
        if any(getattr(self.config, key) != value for key, value in self.stage.model.items()):
            self._reconfigure_for(self.stage)
        is_first = not batch_idx % self.trainer.accumulate_grad_batches
        if is_first and 0 < self._growth.step == self.global_step:
            self._growth.begin(self.model)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if step_counting.ends_step(self.trainer, batch_idx):
            self._accumulate_for_next_step()

    def _accumulate_for_next_step(self) -> None:
        count = len(self.stage.micro_batches(self.trainer.world_size))
        lightning_private.set_accumulation(self.trainer, count)

    def configure_callbacks(self) -> list[Callback]:
        present = {type(callback) for callback in getattr(self.trainer, "callbacks", [])}
        return [
            kind() for kind in (step_counting.ValidateEvery, StepMetrics) if kind not in present
        ]

    def flops_per_token(self, seq_len: int, step: int) -> int:
        """Kept, since counting a user's mixer means running it."""
        if (key := (seq_len, self._growth.is_pending(step))) not in self._flops:
            model = self._growth.before(self.model) if key[1] else self.model
            self._flops[key] = model.flops_per_token(seq_len)
        return self._flops[key]

    @property
    def _shards(self) -> int:
        return self._fsdp.shards if self._fsdp else 1

    def configure_optimizers(self) -> Optimizer:
        optimizer = self._build_optimizer()
        lightning_private.unscale_before_clipping(optimizer)
        self._saved.restore(optimizer, self.model, self.trainer.strategy)
        return optimizer

    def _build_optimizer(self) -> Optimizer:
        if getattr(self.make_optimizer, "func", self.make_optimizer) not in (
            AdamW,
            Muon,
            ScaledMuon,
        ):
            device = self.trainer.strategy.root_device
            rehearse(self.make_optimizer, parameter_groups(self.model), device, self._shards)
        optimizer = self.make_optimizer(parameter_groups(self.model))
        is_default = type(self.schedule) is Cosine and vars(self.schedule) == vars(Cosine())
        has_schedule = not is_default or any(s.schedule for s in self.data.timeline.stages[1:])
        if has_schedule and optimizer.param_groups[0].get("lr") is None:
            raise UserError(
                f"{type(optimizer).__name__} sets its own rate, so model.schedule would do nothing."
                "\nRemove the schedule, or give model.optimizer.lr."
            )
        return optimizer

    def on_fit_start(self) -> None:
        scales_loss = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        self.guard = StepGuard(self.device, int(self.guard.skipped), scales_loss=scales_loss)
        self.set_rate()
        wrapper = self.trainer.strategy.model
        is_ring = self.trainer.world_size > 2 and dist.get_backend() == "gloo"
        if isinstance(wrapper, DistributedDataParallel) and is_ring:
            wrapper.register_comm_hook(None, average_in_rank_order)

    def set_rate(self) -> None:
        """Give the optimizer the rate of the step under way."""
        total = self.trainer.max_steps
        factor = self.data.timeline.rate(min(self.global_step + 1, total), self.schedule, total)
        groups = self.trainer.optimizers[0].param_groups
        for group, built in zip(groups, self._saved.built_groups, strict=True):
            if built.get("lr") is not None:
                group["lr"] = built["lr"] * factor

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        trainer = self.trainer
        accumulation = trainer.accumulate_grad_batches
        micro_step = batch_idx % accumulation
        if not micro_step:
            sources = len(self.data.source_names("train"))
            self.totals = StepTotals(sources, logs=logs_next_step(trainer))
        if self._fsdp:
            self._fsdp.before_micro_batch(self.model, micro_step, accumulation)
        # Dropout follows from the position in the run, so there is no random state to save.
        seed = self._seed_for("dropout", self.global_step, self.global_rank, micro_step)
        hardware.seed_device(self.device, seed)

        rows = self._growth.head_rows(self.global_step + 1)
        loss_of = partial(self.totals.score, batch=batch, rows=rows, compiled=self.compiles)
        summed: Tensor = self.model(batch["inputs"], loss_of, documents=batch.get("documents"))
        share = summed / max(batch["step_targets"], 1)
        self.step_loss = share.detach() + (self.step_loss if micro_step else 0)
        # Lightning divides by the accumulation, and the gradients are averaged over the ranks.
        scaled = share * (accumulation * trainer.world_size)
        # That gives the gradient. The value, which callbacks get, is the step's loss so far.
        return scaled - scaled.detach() + self.totals.mean_so_far() * accumulation

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        grad_norms = local_grad_norms(optimizer)
        self.step_loss, self.guard.grad_norm = self.totals.reduce(
            self.step_loss, grad_norms.values(), self._shards, self.stop_vote
        )
        if self.totals.diagnostics:
            self.totals.diagnostics.before_update(optimizer, grad_norms)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        by_value = gradient_clip_algorithm == "value"
        self.guard.before_update(
            optimizer, self.global_step, self.step_loss, gradient_clip_val, by_value
        )

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        outputs = []

        def closure() -> Any:
            outputs.append(optimizer_closure())
            return outputs[-1]

        super().optimizer_step(epoch, batch_idx, optimizer, closure)
        # Lightning would keep the gradients through the next forward pass, at the peak of memory.
        optimizer.zero_grad()
        outputs[-1].copy_(self.step_loss)  # Callbacks get this tensor, now over all ranks.
        self._note_step(optimizer.param_groups[0].get("lr"))

    def _note_step(self, rate: float | None) -> None:
        stage, stages = self.stage, self.data.timeline.stages
        self.tokens_seen += stage.tokens_per_step
        flops = self.flops_per_token(stage.seq_len, self.global_step + 1)
        self.flops_seen += stage.tokens_per_step * flops
        self._rate = None if rate is None else float(rate)
        diagnostics, shared = self.totals.diagnostics, self.trainer.callback_metrics
        for key in self.step_metrics:
            shared.pop(key, None)
        losses = {"train/loss": self.step_loss, "train/perplexity": self.step_loss.exp()}
        self.step_metrics = {
            **(losses if self.totals.has_targets else {}),
            **({} if self._rate is None else {"train/lr": self._rate}),
            "train/grad_norm": self.guard.grad_norm,
            "train/tokens": self.tokens_seen,
            "train/flops": float(self.flops_seen),
            **({"train/stage": float(stages.index(stage))} if stage.name else {}),
            "train/skipped_steps": self.guard.skipped,
            **(diagnostics.metrics(self.model, self._shards) if diagnostics else {}),
        }
        for key, value in self.step_metrics.items():
            is_tensor = isinstance(value, Tensor)
            shared[key] = value if is_tensor else torch.tensor(value, dtype=torch.float64)  # type: ignore[assignment]
        if len(names := self.data.source_names("train")) > 1:
            means = torch.div(*self.totals.by_source).unbind()
            shared.update(zip((f"train/{name}/loss" for name in names), means, strict=True))

    def on_train_end(self) -> None:
        self._history = self.data.history_at(self.global_step)
        self._saved.averaged.enter()

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._saved.averaged.enter()

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            return super().on_validation_epoch_end()
        self._saved.averaged.leave()
        if self.trainer.sanity_checking:
            return
        publish(self, self.scores)
        if not math.isfinite(self.scores["val/loss"]):
            raise Diverged(f"the validation loss is non-finite at step {self.global_step}")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        is_base = self._growth.is_pending(self.global_step)
        Checkpoint.complete(
            checkpoint,
            asdict(replace(self.config, vocab_size=self._growth.head_rows(self.global_step))),
            self.data,
            tokens_seen=self.tokens_seen,
            flops_seen=self.flops_seen,
            skipped_steps=int(self.guard.skipped),
            lr=self._rate,
        )
        self._saved.put(checkpoint, self.model, self.trainer.strategy)
        if is_base:
            leave_out_new_rows(checkpoint, self._growth)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint.of(checkpoint)
        self._go_on_from(saved, checkpoint)
        self.tokens_seen, self._rate = saved.tokens_seen, saved.lr
        self.flops_seen = saved.flops_seen or saved.tokens_seen * self.flops_per_token(
            saved.seq_len, saved.step
        )
        self.guard = StepGuard(torch.device("cpu"), saved.skipped_steps)
        if lightning_private.trainer_of(self) and self.trainer.state.fn == TrainerFn.FITTING:
            self._plan_steps()
            self._saved.take(checkpoint, self._growth, saved.step)
