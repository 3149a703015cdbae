"""The LightningModule. One Lightning batch is one optimizer step, under manual optimization."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from lilm_lightning import hardware, lightning_private, threads
from lilm_lightning.callbacks.diagnostics import Diagnostics
from lilm_lightning.callbacks.objectives import Objectives
from lilm_lightning.callbacks.stages import Stages
from lilm_lightning.callbacks.step_counting import (
    RunLength,
    ValidateEvery,
    callbacks_of,
    data_of,
    logs_step,
)
from lilm_lightning.callbacks.step_metrics import Progress, StepMetrics, as_tensors, log_exactly
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config.settings import Lora, checked_tuning
from lilm_lightning.data import Batch, LilmDataModule
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.errors import Diverged, UserError
from lilm_lightning.evaluation.layer_check import check_layers
from lilm_lightning.evaluation.scoring import Scoring
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.objectives import NextToken, Objective
from lilm_lightning.optim import AdamW, Cosine, ParameterGroups, Schedule
from lilm_lightning.optim.shards import local_grad_norms
from lilm_lightning.runs.trust import require_trusted
from lilm_lightning.training import step, strategies
from lilm_lightning.training.optimizer import RunOptimizer, StepGuard
from lilm_lightning.training.starting_point import StartingPoint, merge_adapters, restore_adapters


class LilmModule(LightningModule):
    """Trains and scores a lilm model.

    Args:
        config: The shape of the model.
        optimizer: AdamW, Muon, ScaledMuon, or the class path of any torch optimizer.
        schedule: Cosine, WarmupStableDecay, or the class path of a Schedule.
        init_from: Weights to start from: a checkpoint, a run folder, an export, a state_dict, or
            a Hugging Face model's name or folder.
        compile: Compile each layer and the loss with torch.compile.
        objective: What a step minimises: NextToken, Distill, DPO, GRPO or an Objective of your own.
        train_only: Patterns of the parameters to train. The others are frozen.
        lora: Train low-rank adapters, as in {"rank": 16}. It may also have `alpha` and `targets`.
    """

    def __init__(
        self,
        config: LilmConfig,
        optimizer: Callable[[ParameterGroups], Optimizer] = AdamW,
        schedule: Schedule | None = None,
        init_from: str | None = None,
        compile: bool = False,
        objective: Objective | None = None,
        train_only: str | list[str] | None = None,
        lora: Lora | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        if isinstance(config, Mapping):  # As load_from_checkpoint hands it over, from any file.
            require_trusted(config, (), "import its module first.")
            config = LilmConfig(**config)
        self.make_optimizer = optimizer
        self.schedule = schedule or Cosine()
        self.compiles = compile
        self.objective = objective or NextToken()
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.start = StartingPoint(Checkpoint.find(init_from, for_init=True) if init_from else None)
        self.progress = Progress()
        self.guard = StepGuard(torch.device("cpu"))
        #: Of the step under way, or else of the last one.
        self.totals = step.StepTotals()
        #: Of the last validation or test.
        self.scores: dict[str, float] = {}
        self._optimizer = RunOptimizer()
        self._is_configured = self._has_checked_layers = False
        with torch.device("meta"):
            self.model = LilmModel(config)
        self.model.tune(*checked_tuning(train_only, lora))
        self.start.set_up_without_data(self.model)
        # Built on the meta device, the weights wait for configure_model, after any sharding.
        if (device := torch.get_default_device()).type != "meta":
            self.start.initialise(self.model, device, self._seed_for("init"))

    @property
    def config(self) -> LilmConfig:
        return self.model.config

    @property
    def data(self) -> LilmDataModule:
        return data_of(self.trainer)

    @property
    def stage(self) -> Stage:
        """The stage of the step under way, or between steps, of the next."""
        return self.data.timeline.after(self.global_step)

    def objective_of(self, stage: Stage) -> Objective:
        objective: Objective = stage.objective or self.objective
        return objective

    def forward(self, input_ids: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids)
        return logits

    # The step.

    def training_step(self, batch: Batch) -> Tensor:
        """Take one optimizer step on this rank's share of its batch, and return the step's loss."""
        objective, model = self.objective_of(self.stage), self.model
        self._seed_device("prepare")
        batch = step.prepare(objective, model, batch)
        self.totals = step.StepTotals(
            count=step.count_over_ranks(objective, batch),
            rows=len(batch["inputs"]) * self.trainer.world_size,
            sources=len(self.data.source_names("train")),
            logs=logs_step(self.trainer, self.global_step + 1),
        )
        sizes = self.stage.split_rows(len(batch["inputs"]))
        for index, (micro_batch, is_last) in enumerate(step.split(batch, sizes)):
            self._seed_device("dropout", index)
            with strategies.sync_gradients(self.trainer.strategy, model, is_last, len(sizes)):
                terms = self.totals.loss_terms(objective, model, micro_batch)
                with self._without_autocast():
                    # The ranks' gradients are averaged, and each rank has a share of the mean.
                    loss = torch.stack(list(terms.values())).sum() * self.trainer.world_size
                    self.manual_backward(loss)
        step.require_no_trained_weights(objective)
        self._clip_and_step()
        return self.totals.terms["loss"]

    def _clip_and_step(self) -> None:
        optimizer: Any = self.optimizers()
        with self._without_autocast():
            optimizer.step()  # It unscales float16 gradients, and calls the hook below.
        optimizer.zero_grad()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        trainer = self.trainer
        shards = getattr(trainer.strategy, "shards", 1)
        self.guard.grad_norm = self.totals.reduce(local_grad_norms(optimizer).values(), shards)
        loss = torch.stack(list(self.totals.terms.values())).sum()
        by_value = trainer.gradient_clip_algorithm == "value"
        self.guard.clip_or_skip(
            optimizer, self.global_step, loss, trainer.gradient_clip_val, by_value
        )

    def on_train_batch_end(self, *_: Any) -> None:
        strategies.sync_buffers_next(self.trainer.strategy)
        self._set_lr()

    def _set_lr(self) -> None:
        """Give the optimizer the learning rate of the next step."""
        total = self.trainer.max_steps
        factor = self.data.timeline.lr_factor(
            min(self.global_step + 1, total), self.schedule, total
        )
        self._optimizer.scale_lr(self.trainer.optimizers[0], factor)

    def _without_autocast(self) -> AbstractContextManager[Any]:
        """Leave the autocast that Lightning puts around the whole of `training_step`."""
        device_type = "cpu" if self.device.type == "meta" else self.device.type
        return torch.autocast(device_type, enabled=False)

    def _seed_device(self, purpose: str, *place: int) -> None:
        """Make random draws follow from the place in the run, so that no state need be saved."""
        seed = self._seed_for(purpose, self.global_step, self.global_rank, *place)
        hardware.seed_device(self.device, seed)

    def _seed_for(self, *purpose: object) -> int:
        digest = hashlib.blake2b(repr((self.seed, *purpose)).encode(), digest_size=8).digest()
        return int.from_bytes(digest)

    # Setting up.

    def start_from(
        self, start: StartingPoint, data: LilmDataModule, *, reads_weights: bool = True
    ) -> None:
        """Set up the data and the model for these weights. `setup` does it for a plain Trainer."""
        self.start = start
        start.set_up_data(data, scores_only=not data.has_split("train"))
        start.set_up_model(self.model, data, reads_weights=reads_weights)

    def check_objectives(self, data: LilmDataModule) -> None:
        for stage in data.timeline.stages:
            self.objective_of(stage).check(data.tokenizers.at(stage.start + 1), stage.seq_len)

    def check_layers(self, data: LilmDataModule, device: torch.device) -> None:
        """Try a user's layers at each length that they will train on, once the data is prepared."""
        if self.config.has_user_layers and not self._has_checked_layers:
            check_layers(self.config, data, device)
            self._has_checked_layers = True

    def configure_callbacks(self) -> list[Callback]:
        # Lightning is about to refuse gradient_clip_val for a module that steps by itself. Ours
        # obeys that setting, so it owns up only in `setup`, after the check.
        self.automatic_optimization = True
        callbacks = callbacks_of(self.trainer)
        present = {type(callback) for callback in callbacks}
        # In front, so that other callbacks find the step's metrics. Those returned would go last.
        callbacks[:0] = [each for each in step_callbacks() if type(each) not in present]
        return []

    def setup(self, stage: str) -> None:
        self.automatic_optimization = False
        trainer, data = self.trainer, self.data
        threads.share_cores()
        if not trainer.global_step:  # Or this Trainer goes on with its own run.
            self.start_from(self.start, data)
            data.prepare(stage)
        if stage != TrainerFn.FITTING:
            return
        if trainer.accumulate_grad_batches != 1:
            raise UserError(
                "accumulate_grad_batches follows from the data module's batch_size and "
                "micro_batch_size. Set those instead."
            )
        data.require_divisible_batches(trainer.world_size)
        self.check_objectives(data)
        self.check_layers(data, trainer.strategy.root_device)
        if not data.has_split("val"):
            trainer.limit_val_batches = 0

    def configure_model(self) -> None:
        if self._is_configured:
            return
        self._is_configured = True
        strategy = self.trainer.strategy if self._has_trainer() else None
        if self.compiles:
            strategies.compile_blocks(self.model, len(self.data.timeline.stages) if strategy else 1)
        if isinstance(strategy, strategies.FSDP2Strategy):
            strategy.shard(self.model)
        if self.model.head.weight.is_meta:
            device = strategy.root_device if strategy else torch.device("cpu")
            self.start.initialise(self.model, device, self._seed_for("init"))

    def configure_optimizers(self) -> Optimizer:
        optimizer = self._optimizer.build(self.make_optimizer, self.model, self.trainer.strategy)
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
        for stage in self.data.timeline.stages:
            step.move_to_device(self.objective_of(stage), self.device)
        strategies.make_ddp_repeatable(self.trainer.strategy)
        self._set_lr()

    def on_train_end(self) -> None:
        self._optimizer.averaged.enter()
        self.start = self.start.after_training(self.data.history_at(self.global_step))

    def _has_trainer(self) -> bool:
        try:
            return self.trainer is not None
        except RuntimeError:
            return False

    # Checkpoints.

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **settings: Any) -> Self:
        """Load as Lightning does, but import and open nothing that the file names."""
        safe = {"_instantiator": None, "init_from": None, "weights_only": True}
        return super().load_from_checkpoint(*args, **safe | settings)  # type: ignore[arg-type]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._optimizer.save(checkpoint, self.model, self.trainer.strategy)
        counts = asdict(self.progress) | {"skipped_steps": int(self.guard.skipped)}
        self.start.save(checkpoint, self.config, self.data, counts)
        merge_adapters(checkpoint, self.model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint.of(checkpoint)
        trains_the_same = restore_adapters(checkpoint, self.model, self._seed_for("adapters"))
        if self._has_trainer():
            if not self.start.is_checkpoint(saved):
                self.start_from(StartingPoint(saved, resumes=True), self.data)
                self.data.prepare(self.trainer.state.fn)
            self.start.load(checkpoint, self.model, self.data)
            lightning_private.set_step(self.trainer, saved.step)
            if self.trainer.state.fn == TrainerFn.FITTING:
                self._optimizer.load(checkpoint, trains_the_same=trains_the_same)
        else:
            saved.require_same_architecture(self.config)
            self.start = self.start.after_training(saved.history)
        flops = saved.flops_seen or saved.tokens_seen * self.model.flops_per_token(saved.seq_len)
        self.progress = Progress(saved.tokens_seen, flops, saved.lr)
        self.guard = StepGuard(torch.device("cpu"), saved.skipped_steps)

    # Validation and test.

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._optimizer.averaged.enter()

    def on_validation_epoch_start(self) -> None:
        self.scoring = Scoring(self.model, self.data, "val", self.device)

    def on_test_epoch_start(self) -> None:
        self.scoring = Scoring(self.model, self.data, "test", self.device)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        self.scoring.add(batch)
        # Not at the epoch's end, where callbacks come first and would read the last one's scores.
        is_trial = trainer.sanity_checking
        batches = trainer.num_sanity_val_batches if is_trial else trainer.num_val_batches
        if batch_idx + 1 < sum(batches):
            return
        if not is_trial:
            is_fitting = trainer.state.fn == TrainerFn.FITTING
            later = self.data.later_loaders(self.global_step, is_fitting=is_fitting)
            self.scoring.add_later(later, trainer.strategy.batch_to_device)
        self._compute_scores()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.scoring.add(batch)
        if batch_idx + 1 == sum(self.trainer.num_test_batches):
            self._compute_scores()

    def _compute_scores(self) -> None:
        strategies.release_weights(self.model)
        self.scores = self.scoring.compute()
        if not self.trainer.sanity_checking:
            self.trainer.callback_metrics.update(as_tensors(self.scores))

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            return self.on_test_epoch_end()
        self._optimizer.averaged.leave()
        if self.trainer.sanity_checking:
            return
        log_exactly(self.trainer, self.global_step, self.scores)
        if not math.isfinite(self.scores["val/loss"]):
            raise Diverged(f"the validation loss is non-finite at step {self.global_step}")

    def on_test_epoch_end(self) -> None:
        # Trainer.validate and Trainer.test return only what goes through `log`.
        self.log_dict({key: float(value) for key, value in self.scores.items()}, sync_dist=True)


def step_callbacks(*validate_every: int | None) -> list[Callback]:
    """Return the callbacks that every LilmModule trains with, in their order."""
    diagnostics, objectives = Diagnostics(), Objectives()
    return [
        RunLength(),
        ValidateEvery(*validate_every),
        Stages(),
        objectives,
        diagnostics,
        StepMetrics(diagnostics, objectives),
    ]
