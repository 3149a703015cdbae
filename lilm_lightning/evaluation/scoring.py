"""One pass over the validation or the test text."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch

from lilm_lightning.data import IGNORE_INDEX, Batch, LilmDataModule
from lilm_lightning.data.batches.loaders import EvalLoader, block_starts
from lilm_lightning.data.batches.prompt_rows import has_no_answers
from lilm_lightning.data.batches.selection import EvalText
from lilm_lightning.evaluation.metrics import BlockSums, Scores, with_float64
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives.objective import evaluation_losses
from lilm_lightning.runs.scores import Examples


class Scoring:
    """Adds up the plain cross-entropy of a split, and of each of its sources."""

    def __init__(
        self, model: LilmModel, data: LilmDataModule, split: str, device: torch.device
    ) -> None:
        self._model, self._data, self._split = model, data, split
        self._names = data.source_names(split)
        #: By the prefix of their keys, the sums and the sources that went into them.
        self._scores = defaultdict[str, Scores](partial(Scores, device))
        self._sources = defaultdict[str, set[str]](set)
        self._device, self._blocks = device, dict[str, BlockSums]()
        self._has_answers: dict[str, bool] = {}
        self._token_bytes = torch.tensor(data.tokenizer.token_bytes, device=device)
        #: The losses by block, once they are computed.
        self.examples: dict[str, Examples] = {}

    def add(self, batch: Batch) -> None:
        self._score(batch, self._names[batch["source"]], "")

    def add_later(
        self, loaders: Mapping[str, EvalLoader], to_device: Callable[[Batch], Batch]
    ) -> None:
        """Score what later stages hold out. It stays out of the total, which all stages share."""
        for name, loader in loaders.items():
            for batch in loader:
                self._score(to_device(batch), name)

    def _score(self, batch: Batch, name: str, *totals: str) -> None:
        losses = evaluation_losses(self._model, batch)
        if name not in self._has_answers:
            self._has_answers[name] = "scored" in batch and not has_no_answers(self._text(name))
        tokens = (batch["targets"] != IGNORE_INDEX).sum()
        for prefix in (*totals, *["answer_"] * self._has_answers[name], f"{name}/"):
            self._scores[prefix].update(losses, tokens, batch["text_bytes"])
            self._sources[prefix].add(name)
        self._add_to_blocks(batch, losses.flatten(), name)

    def _add_to_blocks(self, batch: Batch, losses: torch.Tensor, name: str) -> None:
        if name not in self._blocks:
            blocks = len(block_starts(self._text(name)))
            self._blocks[name] = BlockSums(blocks).to(with_float64(self._device))
        places, targets = batch["blocks"].flatten(), batch["targets"].flatten()
        if "scored" in batch:  # Only those have a loss, and padding follows them.
            places, targets = places[batch["scored"]], targets[batch["scored"]]
        sizes = self._token_bytes[targets.clamp(0, len(self._token_bytes) - 1)]
        self._blocks[name].update(places, losses[: len(places)], targets != IGNORE_INDEX, sizes)

    def _text(self, name: str) -> EvalText:
        splits = self._data.prepared.splits
        return (splits.get("answers", {}) | splits[self._split])[name]

    def compute(self) -> dict[str, float]:
        """Return the scores over all ranks, each of which must call this."""
        has_one_source = len(set(self._names).union(*self._sources.values())) == 1
        results: dict[str, float] = {}
        # In an order that neither their names nor their places in the settings change.
        names = sorted(self._blocks, key=lambda name: self._text(name).text_fingerprint)
        blocks = {name: self._blocks[name].compute().cpu() for name in names}
        for prefix, scores in self._scores.items():
            if prefix.endswith("/") and has_one_source:
                continue
            values = scores.compute()
            if prefix == "answer_":
                values = {key: values[key] for key in ("loss", "tokens")}
            if (overlap := self._data.overlap(self._split, self._sources[prefix])) is not None:
                values["overlap"] = overlap
            results |= {f"{self._split}/{prefix}{key}": value for key, value in values.items()}
            own = torch.cat([blocks[name] for name in names if name in self._sources[prefix]])
            self._keep_examples(f"{self._split}/{prefix}", own, values)
        return results

    def _keep_examples(self, prefix: str, blocks: torch.Tensor, values: dict[str, float]) -> None:
        nats, tokens, sizes = blocks.T
        self.examples[f"{prefix}loss"] = Examples(nats.tolist(), tokens.tolist())
        if values.get("bits_per_byte"):
            bits = nats / math.log(2)
            # The tokens' own lengths are only nearly those of their text.
            sizes = sizes * bits.sum() / values["bits_per_byte"] / sizes.sum()
            self.examples[f"{prefix}bits_per_byte"] = Examples(bits.tolist(), sizes.tolist())
