"""What a token's embedding can be given for no FLOPs: its bigram, and what followed it before."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache, in_order
from .config import LilmConfig

# Checkpoints depend on the hash: two primes, neither of which follows from the vocabulary's size.
_MULTIPLIER, _MODULUS = 1_000_000_007, 2**31 - 1
_ABOVE_ANY_ID = 2**32


def bigram_rows(ids: Tensor, is_first: Tensor, rows: int) -> Tensor:
    """A row of the table for each token together with the one before it, if there is one."""
    before = (ids.roll(1, dims=1) + 1).masked_fill(is_first, 0)
    return (before * _MULTIPLIER + ids) % _MODULUS * _MULTIPLIER % _MODULUS % rows


def longest_matches(ids: Tensor, is_first: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """For each token, the longest n-gram that ends there and also earlier in its document.

    Gives its length, up to `longest`, and the token after its latest earlier occurrence. Both
    are 0 for a token that is new. It sorts once for each length, so it needs no (T, T) table.
    """
    columns = torch.arange(ids.size(1), device=ids.device)
    lengths, following = torch.zeros_like(ids), torch.zeros_like(ids)
    prefixes = is_first.cumsum(1)
    for length in range(1, longest + 1):
        ngrams, order = (prefixes * _ABOVE_ANY_ID + ids).sort(dim=1, stable=True)
        repeats = F.pad(ngrams[:, 1:] == ngrams[:, :-1], (1, 0), value=False)
        # A stable sort puts each occurrence right after the one before it.
        after_earlier = ids.gather(1, (order.roll(1, dims=1) + 1) * repeats)
        back = torch.empty_like(order).scatter_(1, order, columns.expand_as(order))
        is_match = repeats.gather(1, back)
        lengths = lengths.masked_fill(is_match, length)
        following = after_earlier.gather(1, back).where(is_match, following)
        numbers = (~repeats).cumsum(1).gather(1, back)
        # An n-gram that would reach into another document gets a number of its own.
        prefixes = numbers.roll(1, dims=1).where(~is_first, -1 - columns)
    return lengths, following


class Lookups(nn.Module):
    """Embeds tokens, and adds what `bigram_rows` and `match_length` ask for."""

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.match_length = config.match_length
        self.bigrams = _table(config.bigram_rows, config.n_embd)
        #: How much of each channel of the matched token to add, for each length of match.
        self.match_gains = _table(config.match_length, config.n_embd)

    def forward(
        self, ids: Tensor, embed: nn.Module, is_first: Tensor | None, cache: LayerCache | None
    ) -> Tensor:
        """`is_first` marks where documents begin, in rows that pack several."""
        found = self._find(ids[..., None], is_first) if cache is None else self._after(ids, cache)
        rows, lengths, following = found.unbind(-1)
        x: Tensor
        if self.match_gains is None:
            x = embed(ids)
        else:
            # In one call, since FSDP expects a unit to run once.
            x, matched = embed(torch.stack((ids, following))).unbind()
            gains = F.pad(self.match_gains.weight, (0, 0, 1, 0))
            x = x + F.embedding(lengths, gains) * matched
        return x if self.bigrams is None else x + self.bigrams(rows)

    def _after(self, ids: Tensor, cache: LayerCache) -> Tensor:
        known = cache.extend("ids", ids[..., None], dim=1)
        found = (
            self._find(known) if cache.real is None else in_order(self._find, known, ~cache.real)
        )
        return found[:, -ids.size(1) :]

    def _find(self, tokens: Tensor, is_first: Tensor | None = None) -> Tensor:
        """From (B, T, 1) ids to (B, T, 3): the bigram's row, the match's length and its token."""
        ids = tokens[..., 0].long()
        if is_first is None:
            is_first = (torch.arange(ids.size(1), device=ids.device) == 0).expand_as(ids)
        rows = bigram_rows(ids, is_first, self.bigrams.num_embeddings if self.bigrams else 1)
        return torch.stack((rows, *longest_matches(ids, is_first, self.match_length)), dim=-1)


def _table(rows: int, width: int) -> nn.Embedding | None:
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False) if rows else None
