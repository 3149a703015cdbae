"""A model under a Trainer: where its weights come from, and how it is scored."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lilm_lightning.checkpoints import lineage, weights
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.saved_mixers import require_named
from lilm_lightning.checkpoints.vocabulary import Growth, match_tokenizer
from lilm_lightning.checkpoints.weights import Weights
from lilm_lightning.data import Batch, History, LilmDataModule
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.optim.shards import shard_like
from lilm_lightning.training import lightning_private
from lilm_lightning.training.compiling import compile_blocks
from lilm_lightning.training.fit_checks import require_fit
from lilm_lightning.training.saved_optimizer import PREFIX
from lilm_lightning.training.scoring import Scoring
from lilm_lightning.training.step_metrics import as_tensors
from lilm_lightning.training.strategies import FSDP2Strategy


class ScoredModule(LightningModule):
    """All that `validate` and `test` need. LilmModule adds training."""

    def __init__(self, config: LilmConfig, init_from: str | None, compile: bool) -> None:
        super().__init__()
        if isinstance(config, Mapping):  # As load_from_checkpoint hands it over, from any file.
            require_named(config.get("layer_types"), (), "import its module first.")
        self.config = LilmConfig(**config) if isinstance(config, Mapping) else config
        self.init_from = init_from
        self.compiles = compile
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.scores: dict[str, float] = {}
        #: Of the vocabulary before it gains control tokens. Saved weights overrule it.
        self.base_rows = 0
        self._growth = Growth(self.config)
        self._is_configured = False
        self._history: History | None = None
        with torch.device("meta"):
            self.model = LilmModel(self.config)
        # Built on the meta device, the weights wait for configure_model, after any sharding.
        if torch.get_default_device().type != "meta":
            # Only the data can tell if the further rows are for control tokens. Setup checks that.
            if init_from and 0 < (rows := self.first_weights.rows()) < self.config.vocab_size:
                self._growth = Growth(self.config, range(rows, self.config.vocab_size))
            self._materialise(torch.get_default_device())

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **settings: Any) -> Self:
        """As Lightning's, but nothing that the file names is imported or opened."""
        safe = {"_instantiator": None, "init_from": None, "weights_only": True}
        return super().load_from_checkpoint(*args, **safe | settings)  # type: ignore[arg-type]

    def forward(self, input_ids: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids)
        return logits

    @property
    def data(self) -> LilmDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, LilmDataModule):
            raise UserError("LilmModule takes its batches from a LilmDataModule. Pass one.")
        return data

    @cached_property
    def first_weights(self) -> Weights:
        """What `init_from` names. The command line has looked it up already, and sets this."""
        return Weights.find(str(self.init_from))

    def check_fits(self, data: LilmDataModule) -> None:
        require_fit(self.config, data)
        if self.init_from:
            match_tokenizer(data, self.first_weights)
            self.base_rows = self.first_weights.rows()
        self._growth = Growth.of(self.config, data, self.base_rows)
        if self.init_from:
            self.first_weights.for_model(self._growth.before(self.model))

    def setup(self, stage: str) -> None:
        self.check_fits(self.data)
        trainer, data = self.trainer, self.data
        # The command line has told the data what the weights have read. A plain Trainer has not.
        if not (data.has_fixed_start or trainer.global_step) and (self._history or self.init_from):
            if self._history:
                data.go_on_from(self._history.for_new_run())
            elif self.init_from:
                is_apart = not data.has_split("train")
                lineage.start_from(data, self.first_weights, scores_only=is_apart)
            data.prepare(stage)

    def configure_model(self) -> None:
        if self._is_configured:
            return
        self._is_configured = True
        trainer = lightning_private.trainer_of(self)
        if self.compiles:
            compile_blocks(self.model, len(self.data.timeline.stages) if trainer else 1)
        strategy = trainer.strategy if trainer else None
        if isinstance(strategy, FSDP2Strategy):
            strategy.shard(self.model)
        if self.model.head.weight.is_meta:
            self._materialise(strategy.root_device if strategy else torch.device("cpu"))

    @torch.no_grad()
    def _materialise(self, device: torch.device) -> None:
        self.model.to_empty(device=device)
        before = self._growth.before(self.model)
        initial = (
            self.first_weights.for_model(before).items()
            if self.init_from
            else before.initial_weights(torch.Generator().manual_seed(self._seed_for("init")))
        )
        state = self.model.state_dict()
        for name, weight in self._growth.grown(initial):
            state[name].copy_(shard_like(weight.to(state[name].dtype), state[name]))

    def _seed_for(self, *purpose: object) -> int:
        digest = hashlib.blake2b(repr((self.seed, *purpose)).encode(), digest_size=8).digest()
        return int.from_bytes(digest)

    def _reconfigure_for(self, stage: Stage) -> None:
        self.config = replace(self.config, **stage.model)
        self.model.reconfigure(self.config)

    @property
    def _fsdp(self) -> FSDP2Strategy | None:
        strategy = self.trainer.strategy
        return strategy if isinstance(strategy, FSDP2Strategy) else None

    def _go_on_from(self, saved: Checkpoint, checkpoint: dict[str, Any]) -> None:
        """Take on its tokenizer, step and history, and fit its weights to this model."""
        if has_trainer := lightning_private.trainer_of(self) is not None:
            is_settled = self.data.has_fixed_start or saved.tokenizer.chat is None
            if not is_settled and saved.tokenizer.extends(self.data.tokenizers.first):
                self.data.use_tokenizer(saved.tokenizer)
            self.base_rows = saved.config["vocab_size"]
            self._growth = Growth.of(self.config, self.data, self.base_rows)
        weights.require_same_architecture(saved.config, self._growth.config_before, str(saved.path))
        self._history = saved.history
        if not has_trainer:
            return
        data = self.data
        fingerprints = saved.tokenizer.fingerprint, data.tokenizers.first.fingerprint
        weights.require_same_tokenizer(*fingerprints, str(saved.path))
        lightning_private.set_step(self.trainer, saved.step)
        if data.timeline.ends:
            # A validation that the run still owes belongs to the checkpoint's stage.
            self._reconfigure_for(data.timeline.after(saved.step - 1))
        # The command line has told the data already, but a plain Trainer has not.
        if not data.inherited or data.inherited.step != saved.step:
            lineage.go_on_from(data, saved)
            data.prepare(self.trainer.state.fn)
        grown = self._growth.grown(saved.weights.items(), saved.step, PREFIX)
        checkpoint["state_dict"] = dict(grown) if self._growth.new else saved.weights

    def on_validation_epoch_start(self) -> None:
        self._start_scoring("val")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._scoring.add(batch)
        # Not at the epoch's end, where callbacks come first and would read the last one's.
        trainer = self.trainer
        batches = (
            trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )
        if batch_idx + 1 == sum(batches):
            if not trainer.sanity_checking:
                is_fitting = trainer.state.fn == TrainerFn.FITTING
                later = self.data.later_loaders(self.global_step, is_fitting=is_fitting)
                self._scoring.add_later(later, trainer)
            self._compute_scores()

    def on_validation_epoch_end(self) -> None:
        self._return_scores()

    def on_test_epoch_start(self) -> None:
        self._start_scoring("test")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._scoring.add(batch)
        if batch_idx + 1 == sum(self.trainer.num_test_batches):
            self._compute_scores()

    def on_test_epoch_end(self) -> None:
        self._return_scores()

    def _start_scoring(self, split: str) -> None:
        names, rows = self.data.source_names(split), self._growth.head_rows(self.global_step)
        self._scoring = Scoring(self.model, split, names, rows, self.device)

    def _compute_scores(self) -> None:
        if self._fsdp:
            self._fsdp.release_weights(self.model)
        self.scores = self._scoring.compute()
        if not self.trainer.sanity_checking:
            self.trainer.callback_metrics.update(as_tensors(self.scores))

    def _return_scores(self) -> None:
        """Trainer.validate and Trainer.test return only what goes through `log`."""
        self.log_dict({key: float(value) for key, value in self.scores.items()}, sync_dist=True)
