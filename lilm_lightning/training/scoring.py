"""One pass over the validation or the test text."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX, Batch
from lilm_lightning.data.batches.loaders import EvalLoader
from lilm_lightning.model import LilmModel
from lilm_lightning.training.loss import token_losses
from lilm_lightning.training.metrics import Scores
from lilm_lightning.training.scored_tokens import ScoredTokens
from lilm_lightning.training.watchdog import Watchdog


class Scoring:
    """`names` are the sources of the split, and `head_rows` the part of the vocabulary in use."""

    def __init__(
        self, model: LilmModel, split: str, names: list[str], head_rows: int, device: torch.device
    ) -> None:
        self._model, self._split, self._names = model, split, names
        self._head_rows, self._device = head_rows, device
        self._total, self._answers = Scores(device), Scores(device)
        self._by_source = defaultdict[str, Scores](partial(Scores, device))

    def add(self, batch: Batch) -> None:
        self._score(batch, self._total, self._by_source[self._names[batch["source"]]])

    def add_later(self, loaders: Mapping[str, EvalLoader], trainer: Trainer) -> None:
        """What later stages hold out. It stays out of the total, which every stage shares."""
        watchdogs = [c for c in getattr(trainer, "callbacks", []) if isinstance(c, Watchdog)]
        for name, loader in loaders.items():
            for batch in loader:
                self._score(trainer.strategy.batch_to_device(batch), self._by_source[name])
                for watchdog in watchdogs:
                    watchdog.on_validation_batch_end()

    def _score(self, batch: Batch, *sums: Scores) -> None:
        scored = ScoredTokens(batch)

        def losses_of(hidden: Tensor, head: Tensor) -> Tensor:
            return token_losses(scored.of(hidden), head[: self._head_rows], scored.targets)

        losses = self._model(batch["inputs"], losses_of, documents=batch.get("documents"))
        tokens = (batch["targets"] != IGNORE_INDEX).sum()
        for scores in (*sums, self._answers) if "scored" in batch else sums:
            scores.update(losses, tokens, batch["text_bytes"])

    def compute(self) -> dict[str, float]:
        """Over all ranks, each of which must call this."""
        parts = {"": self._total, "answer_": self._answers}
        if len(self._names) > 1 or len(self._by_source) > 1:
            parts |= {f"{name}/": scores for name, scores in self._by_source.items()}
        return {
            f"{self._split}/{prefix}{key}": value
            for prefix, scores in parts.items()
            for key, value in scores.compute().items()
            if prefix != "answer_" or key in ("loss", "tokens")
        }
