"""Making room in a model for the control tokens that a chat template adds to its tokenizer."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.optim.shards import shard_like, whole

#: Of a known row's distance from the mean, what a new row of the head gets.
_HEAD_NOISE = 0.1
#: Before the model's own keys, in a checkpoint's state_dict.
PREFIX = "model."
#: In a saved optimizer that averages: the weights that it trains.
TRAINED_WEIGHTS = "trained_weights"


@dataclass
class VocabularyGrowth:
    """The rows that a model gains for chat tokens, and the step at which it gains them.

    A model cannot be rebuilt in the middle of a distributed run. So with a later chat stage it has
    the new rows from the start, but neither scores nor saves them. Its steps and checkpoints are
    then those of a run without that stage.
    """

    #: The config with the new rows.
    config: LilmConfig
    #: The ids of the added tokens.
    new: range = range(0)
    #: The steps that are taken without them.
    step: int = 0
    #: The size of the vocabulary before, padding included, where that is known.
    base_rows: int = 0

    @classmethod
    def of(cls, config: LilmConfig, data: LilmDataModule, base_rows: int = 0) -> Self:
        new = range(data.tokenizers.first.vocab_size, data.tokenizer.vocab_size)
        return cls(config, new, (data.tokenizers.chat_start or 0) if new else 0, base_rows)

    @property
    def old_rows(self) -> int:
        """The number of embedding rows before the chat tokens were added."""
        size = self.config.vocab_size
        # A vocabulary that was padded far enough keeps its size.
        if self.new and size == self.new.stop:
            return min(max(self.new.start, self.base_rows), size)
        return size

    @property
    def config_before(self) -> LilmConfig:
        return replace(self.config, vocab_size=self.old_rows)

    def is_pending(self, step: int) -> bool:
        """Tell whether a step, counted from 1, goes without the new rows."""
        return self.step > 0 and step <= self.step

    def model_before(self, model: LilmModel) -> LilmModel:
        """Return the model without new rows or adapters, on the meta device unless it is this."""
        is_same = self.old_rows == self.config.vocab_size and not model.tuning
        return model if is_same else self._with_rows(self.old_rows)

    def require_trained(self, model: LilmModel) -> None:
        """Refuse to leave the new rows at their first values, with which no answer would end."""
        frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
        if model.tuning and (tables := [name for name in frozen if name in self._tables]):
            patterns = [*model.tuning["train_only"], *(n.removesuffix(".weight") for n in tables)]
            raise UserError(
                f"The chat template adds {len(self.new)} tokens, which the model cannot learn with "
                f"{' and '.join(tables)} frozen.\nGive --model.train_only '{','.join(patterns)}', "
                "or start from a model that has these tokens."
            )

    def _with_rows(self, rows: int) -> LilmModel:
        with torch.device("meta"):
            return LilmModel(replace(self.config, vocab_size=rows))

    @cached_property
    def _tables(self) -> dict[str, tuple[int, bool]]:
        """For each weight that the vocabulary sizes: its axis, and whether it is the head."""
        if not self.new:
            return {}
        model, larger = (self._with_rows(self.config.vocab_size + more) for more in (0, 1))
        shapes = {name: value.shape for name, value in larger.state_dict().items()}
        return {
            name: (axis, value is model.head.weight)
            for name, value in model.state_dict(keep_vars=True).items()
            for axis, size in enumerate(value.shape)
            if size != shapes[name][axis]
        }

    def grown(
        self, weights: Iterable[tuple[str, Tensor]], step: int = 0, prefix: str = ""
    ) -> Iterator[tuple[str, Tensor]]:
        """Add the new rows to the weights of a model that has taken so many steps."""
        for key, weight in weights:
            if (name := key.removeprefix(prefix)) in self._tables:
                weight = _resized(weight, self._tables[name][0], self.config.vocab_size)
                weight = weight if self.is_pending(step) else self._with_new_rows(name, weight)
            yield key, weight

    def grow_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the new rows to a checkpoint's weights and optimizer state, in place."""
        step = checkpoint["global_step"]
        checkpoint["state_dict"] = dict(self.grown(checkpoint["state_dict"].items(), step, PREFIX))
        for saved in checkpoint.get("optimizer_states", ()):
            self._resize_optimizer(saved["state"], self.old_rows, self.config.vocab_size)
            if trained := saved.get(TRAINED_WEIGHTS):
                saved[TRAINED_WEIGHTS] = dict(self.grown(trained.items(), step, PREFIX))

    def shrink_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the new rows out of a checkpoint's weights and optimizer state, in place."""
        checkpoint["state_dict"] = self._shrunk(checkpoint["state_dict"])
        for saved in checkpoint.get("optimizer_states", ()):
            self._resize_optimizer(saved["state"], self.config.vocab_size, self.old_rows)
            if trained := saved.get(TRAINED_WEIGHTS):
                saved[TRAINED_WEIGHTS] = self._shrunk(trained)

    def _shrunk(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        axes = {PREFIX + name: axis for name, (axis, _) in self._tables.items()}
        # Under FSDP only the first rank has them, and the others have None.
        axes = {key: axis for key, axis in axes.items() if weights[key] is not None}
        return {
            k: _resized(v, axes[k], self.old_rows) if k in axes else v for k, v in weights.items()
        }

    def _resize_optimizer(self, states: dict[str, dict[str, Any]], old: int, new: int) -> None:
        """Resize the state of each parameter, in place. New rows have no moments yet."""
        for name in self._tables.keys() & states.keys():
            axis = self._tables[name][0]
            states[name] = {
                key: _resized(value, axis, new)
                if isinstance(value, Tensor) and value.shape[axis : axis + 1] == (old,)
                else value
                for key, value in states[name].items()
            }

    @torch.no_grad()
    def add_rows(self, model: LilmModel) -> None:
        """Give the new rows their first values, and put them to use. Every rank must call this."""
        model.head_rows = None
        state = model.state_dict()
        for name in self._tables:
            table = self._with_new_rows(name, whole(state[name]).cpu())
            state[name].copy_(shard_like(table, state[name]))

    def _with_new_rows(self, name: str, table: Tensor) -> Tensor:
        """Start new rows near the mean of the others, whose logit takes at most an equal share.

        Noise tells the new tokens apart. As inputs, they get as much as sets known ones apart.
        """
        (axis, is_head), table = self._tables[name], table.clone()
        if table.is_floating_point():
            rows = table.transpose(0, axis)
            spread, mean = torch.std_mean(rows[: self.new.start].float(), dim=0)
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            noise = torch.randn(len(self.new), *mean.shape, generator=generator, device="cpu")
            scale = spread * (_HEAD_NOISE if is_head else 1)
            rows[self.new.start : self.new.stop] = mean + scale * noise.to(table.device)
        return table


def _resized(table: Tensor, axis: int, size: int) -> Tensor:
    """Cut a table to so many rows, or pad it with zeros."""
    result = table.new_zeros((*table.shape[:axis], size, *table.shape[axis + 1 :]))
    kept = min(size, table.size(axis))
    result.narrow(axis, 0, kept).copy_(table.narrow(axis, 0, kept))
    return result
