"""Making room in a model for the control tokens that a chat template adds to its tokenizer."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from lilm_lightning.checkpoints.weights import Weights
from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.optim.shards import shard_like, whole

#: Of a known row's distance from the mean, what a new row of the head gets.
_HEAD_NOISE = 0.1


def match_tokenizer(data: LilmDataModule, weights: Weights) -> None:
    """Make `data.tokenizers.first` that of the weights, with or without the control tokens."""
    given = data.tokenizers.first
    if own := weights.tokenizer_for(given):
        is_ahead = given.chat and given.fingerprint == own.fingerprint
        if not is_ahead and own.state() != given.state():
            data.use_tokenizer(own)
        return
    # Weights without a tokenizer show their control tokens only by their rows.
    if weights.rows() > given.vocab_size:
        data.tokenizers.ask_servers()
        if weights.rows() >= data.tokenizer.vocab_size > given.vocab_size:
            with suppress(UserError):
                weights.require_same_tokenizer(data.tokenizer.fingerprint)
                data.use_tokenizer(data.tokenizer)
    weights.require_same_tokenizer(data.tokenizers.first.fingerprint)


@dataclass
class Growth:
    """How a model differs from what it was, or is, before it meets a conversation.

    A model cannot be rebuilt in the middle of a distributed run. So with a later chat stage it has
    the new rows from the start, but neither scores nor saves them. Its steps and checkpoints are
    then those of a run without that stage.
    """

    #: With the new rows.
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
    def rows(self) -> int:
        """Before. A vocabulary that was padded far enough keeps its size."""
        size = self.config.vocab_size
        if self.new and size == self.new.stop:
            return min(max(self.new.start, self.base_rows), size)
        return size

    @property
    def config_before(self) -> LilmConfig:
        return replace(self.config, vocab_size=self.rows)

    def is_pending(self, step: int) -> bool:
        """Whether a step, counted from 1, goes without the new rows."""
        return 0 < self.step >= step

    def head_rows(self, step: int) -> int:
        return self.rows if self.is_pending(step) else self.config.vocab_size

    def before(self, model: LilmModel) -> LilmModel:
        """The model without the new rows, on the meta device unless it is this one."""
        return model if self.rows == self.config.vocab_size else self._with_rows(self.rows)

    def _with_rows(self, rows: int) -> LilmModel:
        with torch.device("meta"):
            return LilmModel(replace(self.config, vocab_size=rows))

    @cached_property
    def _tables(self) -> dict[str, tuple[int, bool]]:
        """Whatever the model sizes by its vocabulary: along which axis, and if it is the head."""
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
        """The weights of a model that has taken so many steps, with the new rows."""
        for key, weight in weights:
            if (name := key.removeprefix(prefix)) in self._tables:
                weight = _resized(weight, self._tables[name][0], self.config.vocab_size)
                weight = weight if self.is_pending(step) else self._with_new_rows(name, weight)
            yield key, weight

    def shrunk(self, weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Under FSDP only the first rank has them, and the others have None."""
        axes = {prefix + name: axis for name, (axis, _) in self._tables.items()}
        axes = {key: axis for key, axis in axes.items() if weights[key] is not None}
        return {k: _resized(v, axes[k], self.rows) if k in axes else v for k, v in weights.items()}

    def resize_optimizer(self, states: dict[str, dict[str, Any]], *, grows: bool) -> None:
        """State by parameter name, in place. New rows have no moments yet."""
        old, new = (self.rows, self.config.vocab_size)[:: 1 if grows else -1]
        for name in self._tables.keys() & states.keys():
            axis = self._tables[name][0]
            states[name] = {
                key: _resized(value, axis, new)
                if isinstance(value, Tensor) and value.shape[axis : axis + 1] == (old,)
                else value
                for key, value in states[name].items()
            }

    @torch.no_grad()
    def begin(self, model: LilmModel) -> None:
        """Give the new rows their first values, in place. Every rank must call this."""
        state = model.state_dict()
        for name in self._tables:
            table = self._with_new_rows(name, whole(state[name]).cpu())
            state[name].copy_(shard_like(table, state[name]))

    def _with_new_rows(self, name: str, table: Tensor) -> Tensor:
        """Near the mean of the known rows, whose logit gives a token at most an equal share.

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
    """Cut, or padded with zeros."""
    result = table.new_zeros((*table.shape[:axis], size, *table.shape[axis + 1 :]))
    kept = min(size, table.size(axis))
    result.narrow(axis, 0, kept).copy_(table.narrow(axis, 0, kept))
    return result
