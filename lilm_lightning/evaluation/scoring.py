"""One pass over the validation or the test text."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch

from lilm_lightning.data import IGNORE_INDEX, Batch
from lilm_lightning.data.batches.loaders import EvalLoader
from lilm_lightning.evaluation.metrics import Scores
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives.objective import evaluation_losses


class Scoring:
    """Adds up the plain cross-entropy of a split, and of each of its sources, given by `names`."""

    def __init__(
        self, model: LilmModel, split: str, names: list[str], device: torch.device
    ) -> None:
        self._model, self._split, self._names = model, split, names
        self._total, self._answers = Scores(device), Scores(device)
        self._by_source = defaultdict[str, Scores](partial(Scores, device))

    def add(self, batch: Batch) -> None:
        self._score(batch, self._total, self._by_source[self._names[batch["source"]]])

    def add_later(
        self, loaders: Mapping[str, EvalLoader], to_device: Callable[[Batch], Batch]
    ) -> None:
        """Score what later stages hold out. It stays out of the total, which all stages share."""
        for name, loader in loaders.items():
            for batch in loader:
                self._score(to_device(batch), self._by_source[name])

    def _score(self, batch: Batch, *sums: Scores) -> None:
        losses = evaluation_losses(self._model, batch)
        tokens = (batch["targets"] != IGNORE_INDEX).sum()
        for scores in (*sums, self._answers) if "scored" in batch else sums:
            scores.update(losses, tokens, batch["text_bytes"])

    def compute(self) -> dict[str, float]:
        """Return the scores over all ranks, each of which must call this."""
        parts = {"": self._total, "answer_": self._answers}
        if len(self._names) > 1 or len(self._by_source) > 1:
            parts |= {f"{name}/": scores for name, scores in self._by_source.items()}
        return {
            f"{self._split}/{prefix}{key}": value
            for prefix, scores in parts.items()
            for key, value in scores.compute().items()
            if prefix != "answer_" or key in ("loss", "tokens")
        }
