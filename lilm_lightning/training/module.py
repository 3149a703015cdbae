"""The LightningModule."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lilm_lightning.checkpoints import lineage, optimizer_state, weights
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.weights import Weights
from lilm_lightning.data import IGNORE_INDEX, Batch, LilmDataModule
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.errors import Diverged, UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.optim import AdamW, Cosine, ParameterGroups, Schedule, parameter_groups
from lilm_lightning.optim.shards import shard_like
from lilm_lightning.training import hardware, lightning_private, step_counting
from lilm_lightning.training.loss import summed_loss, token_losses
from lilm_lightning.training.metrics import Scores
from lilm_lightning.training.step_guard import StepGuard
from lilm_lightning.training.step_metrics import StepMetrics, publish
from lilm_lightning.training.strategies import FSDP2Strategy, average_in_rank_order


class LilmModule(LightningModule):
    """Trains a lilm model on next-token prediction.

    Args:
        config: The shape of the model.
        optimizer: AdamW, Muon, or the class path of any torch optimizer.
        schedule: Cosine (the default), WarmupStableDecay, or the class path of a Schedule.
        init_from: Weights to start from: a checkpoint, a run folder, an export or a state_dict.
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
        super().__init__()
        # load_from_checkpoint hands the config over as a dict.
        self.config = LilmConfig(**config) if isinstance(config, Mapping) else config
        self.make_optimizer = optimizer
        self.schedule = schedule or Cosine()
        self.init_from = init_from
        self.compiles = compile
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.tokens_seen = self.flops_seen = 0
        self.step_loss = torch.zeros((), device="cpu")
        self.guard = StepGuard(torch.device("cpu"))
        self.scores: dict[str, float] = {}
        self._saved_optimizer: dict[str, Any] | None = None
        self._is_configured = False
        with torch.device("meta"):
            self.model = LilmModel(self.config)
        # Built on the meta device, the weights wait for configure_model, after any sharding.
        if torch.get_default_device().type != "meta":
            self._materialise(torch.get_default_device())

    def forward(self, input_ids: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids)
        return logits

    @property
    def data(self) -> LilmDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, LilmDataModule):
            raise UserError("LilmModule takes its batches from a LilmDataModule. Pass one.")
        return data

    def check_fits(self, data: LilmDataModule) -> None:
        if (needed := data.tokenizer.vocab_size) > self.config.vocab_size:
            raise UserError(
                f"model.config.vocab_size is {self.config.vocab_size}, but the tokenizer has "
                f"{needed} entries.\nSet vocab_size to {needed}, or leave it out of the YAML."
            )
        for stage in data.timeline.stages:
            # Validation keeps to the first stage's length.
            length = max(stage.seq_len, data.seq_len)
            if length > (limit := replace(self.config, **stage.model).max_seq_len):
                raise UserError(
                    f"{stage.key('data.seq_len')} is {length}, but model.config.max_seq_len is "
                    f"{limit}.\nLower the first or raise the second."
                )
        if self.init_from:
            start = Weights.find(self.init_from)
            start.for_model(self.model)
            start.require_same_tokenizer(data.tokenizer.fingerprint)

    def setup(self, stage: str) -> None:
        self.check_fits(self.data)
        if stage != TrainerFn.FITTING:
            return
        trainer = self.trainer
        if self.init_from and self.data.inherited is None:
            lineage.start_from(self.data, Weights.find(self.init_from))
            self.data.prepare("fit")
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
            self.config = replace(self.config, **self.stage.model)
            self.model.reconfigure(self.config)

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

    def configure_model(self) -> None:
        if self._is_configured:
            return
        self._is_configured = True
        if self.compiles:
            for layer in self.model.layers:
                # In place, so that the keys of the state_dict stay as they are.
                layer.compile(dynamic=False)
        strategy = self._trainer.strategy if self._trainer else None
        if isinstance(strategy, FSDP2Strategy):
            strategy.shard(self.model)
        if self.model.head.weight.is_meta:
            self._materialise(strategy.root_device if strategy else torch.device("cpu"))

    @torch.no_grad()
    def _materialise(self, device: torch.device) -> None:
        self.model.to_empty(device=device)
        initial = (
            Weights.find(self.init_from).for_model(self.model).items()
            if self.init_from
            else self.model.initial_weights(torch.Generator().manual_seed(self._seed_for("init")))
        )
        for name, weight in initial:
            parameter = self.model.get_parameter(name)
            parameter.copy_(shard_like(weight.to(parameter.dtype), parameter))

    def _flops_per_token(self, seq_len: int) -> int:
        return hardware.flops_per_token(self.model, seq_len)

    def _seed_for(self, *purpose: object) -> int:
        digest = hashlib.blake2b(repr((self.seed, *purpose)).encode(), digest_size=8).digest()
        return int.from_bytes(digest)

    def configure_optimizers(self) -> Optimizer:
        optimizer = self.make_optimizer(parameter_groups(self.model, self.model.head))
        lightning_private.unscale_before_clipping(optimizer)
        self._built_groups = [dict(group) for group in optimizer.param_groups]
        saved, self._saved_optimizer = self._saved_optimizer, None
        if saved and saved["class"] == optimizer_state.class_name(optimizer):
            optimizer_state.restore(saved, optimizer, self.model)
        elif saved:
            rank_zero_warn(f"The checkpoint's optimizer is {saved['class']}; this one starts anew.")
        return optimizer

    def on_fit_start(self) -> None:
        self.guard = StepGuard(self.device, int(self.guard.skipped))
        wrapper = self.trainer.strategy.model
        on_cpu = self.device.type == "cpu"
        if isinstance(wrapper, DistributedDataParallel) and on_cpu and self.trainer.world_size > 2:
            wrapper.register_comm_hook(None, average_in_rank_order)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        trainer = self.trainer
        accumulation = trainer.accumulate_grad_batches
        micro_step = batch_idx % accumulation
        if isinstance(trainer.strategy, FSDP2Strategy):
            self.model.set_requires_gradient_sync(micro_step == accumulation - 1)  # type: ignore[operator]
        # Dropout follows from the position in the run, so there is no random state to save.
        seed = self._seed_for("dropout", self.global_step, self.global_rank, micro_step)
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.get_device_module(self.device).manual_seed(seed)

        loss_of = partial(summed_loss, targets=batch["targets"], compiled=self.compiles)
        share: Tensor = self.model(batch["inputs"], loss_of) / max(batch["step_targets"], 1)
        self.step_loss = share.detach() + (self.step_loss if micro_step else 0)
        # Lightning divides by the accumulation, and the gradients are averaged over the ranks.
        return share * (accumulation * trainer.world_size)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.step_loss = self.trainer.strategy.reduce(self.step_loss, reduce_op="sum")
        stage = self.stage
        self.tokens_seen += stage.tokens_per_step
        self.flops_seen += stage.tokens_per_step * self._flops_per_token(stage.seq_len)
        timeline = self.data.timeline
        factor = timeline.rate(self.global_step + 1, self.schedule, self.trainer.max_steps)
        for group, built in zip(optimizer.param_groups, self._built_groups, strict=True):
            group["lr"] = built["lr"] * factor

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
        self, epoch: int, batch_idx: int, optimizer: Any, *args: Any, **kw: Any
    ) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, *args, **kw)
        # Lightning would keep the gradients through the next forward pass, at the peak of memory.
        optimizer.zero_grad()

    def _start_scoring(self, split: str) -> None:
        self._total = Scores(self.device)
        self._by_source = {name: Scores(self.device) for name in self.data.source_names(split)}

    def _score(self, batch: Batch) -> None:
        targets = batch["targets"]
        losses = self.model(batch["inputs"], partial(token_losses, targets=targets))
        tokens = (targets != IGNORE_INDEX).sum()
        for scores in (self._total, list(self._by_source.values())[batch["source"]]):
            scores.update(losses, tokens, batch["text_bytes"])

    def _finish_scoring(self, split: str) -> None:
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            self.model.reshard()  # type: ignore[operator]
        self.scores = {f"{split}/{key}": value for key, value in self._total.compute().items()}
        if len(self._by_source) > 1:
            for name, scores in self._by_source.items():
                self.scores |= {f"{split}/{name}/{k}": v for k, v in scores.compute().items()}
        if self.trainer.sanity_checking:
            return
        if self.trainer.state.fn != TrainerFn.FITTING:
            # Trainer.validate and Trainer.test return only what goes through `log`.
            self.log_dict({key: float(value) for key, value in self.scores.items()}, sync_dist=True)
            return
        publish(self, self.scores)
        if not math.isfinite(self.scores["val/loss"]):
            raise Diverged(f"the validation loss is non-finite at step {self.global_step}")

    def on_validation_epoch_start(self) -> None:
        self._start_scoring("val")

    def validation_step(self, batch: Batch) -> None:
        self._score(batch)

    def on_validation_epoch_end(self) -> None:
        self._finish_scoring("val")

    def on_test_epoch_start(self) -> None:
        self._start_scoring("test")

    def test_step(self, batch: Batch) -> None:
        self._score(batch)

    def on_test_epoch_end(self) -> None:
        self._finish_scoring("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        optimizers = self.trainer.optimizers
        Checkpoint.complete(
            checkpoint,
            asdict(self.config),
            self.data,
            tokens_seen=self.tokens_seen,
            flops_seen=self.flops_seen,
            skipped_steps=int(self.guard.skipped),
            lr=optimizers[0].param_groups[0]["lr"] if optimizers else None,
        )
        if states := checkpoint.get("optimizer_states"):
            optimizer = self.trainer.optimizers[0]
            states[0] = optimizer_state.by_name(
                states[0], optimizer, self.model, self._built_groups
            )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint.of(checkpoint)
        weights.require_same_architecture(saved.config, self.config, str(saved.path))
        self.tokens_seen = saved.tokens_seen
        self.flops_seen = saved.flops_seen or saved.tokens_seen * self._flops_per_token(
            saved.seq_len
        )
        self.guard = StepGuard(torch.device("cpu"), saved.skipped_steps)
        if self._trainer is None:
            return
        data = self.data
        fingerprints = saved.tokenizer.fingerprint, data.tokenizer.fingerprint
        weights.require_same_tokenizer(*fingerprints, str(saved.path))
        lightning_private.set_step(self.trainer, saved.step)
        if data.timeline.ends:
            # A validation that the run still owes belongs to the checkpoint's stage.
            self.config = replace(self.config, **data.timeline.after(saved.step - 1).model)
            self.model.reconfigure(self.config)
        # The command line has told the data already, but a plain Trainer has not.
        if not data.inherited or data.inherited.step != saved.step:
            lineage.go_on_from(data, saved)
            data.prepare(self.trainer.state.fn)
            if self.trainer.state.fn == TrainerFn.FITTING:
                self._plan_steps()
        if self.trainer.state.fn == TrainerFn.FITTING and checkpoint.get("optimizer_states"):
            # Taken out, since Lightning would put the saved rate in place of the configured one.
            self._saved_optimizer = checkpoint["optimizer_states"].pop()
