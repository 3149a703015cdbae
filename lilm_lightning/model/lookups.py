"""What a model gets for no FLOPs: a vector for each bigram, and guesses from its own context."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache, in_order
from .config import LilmConfig
from .ngrams import GUESSES, bigram_rows, guesses

_FIRST_GAINS = (0.3, 0.15)
# These two size the boost so that its weights learn at the rate of a norm's gains.
_BOOST_SCALE, _GATE_SCALE = 0.25, 8.0
# A row of the head counts in full once its entries are well above this over the width.
_SMALL_ROW = 4.0


class Found(NamedTuple):
    rows: Tensor  # (B, T, 1), of the bigram table
    tokens: Tensor  # (B, T, GUESSES)
    lengths: Tensor  # (B, T, GUESSES), 0 where there is no guess


class Lookups(nn.Module):
    """What `bigram_rows` and `match_length` add before the first layer and after the last."""

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        width, self.match_length = config.n_embd, config.match_length
        self.bigrams: nn.Embedding | None = None
        if config.bigram_rows:
            table = torch.empty(config.bigram_rows, width)
            self.bigrams = nn.Embedding.from_pretrained(table, freeze=False)
        if self.match_length:
            # For each guess and length of match: its share of the input, and its boost.
            self.gains = nn.Parameter(torch.empty(GUESSES * self.match_length, width))
            self.boosts = nn.Parameter(torch.empty(GUESSES * self.match_length, 1))
            #: How the final hidden state raises or lowers each guess's boost.
            self.gates = nn.Parameter(torch.empty(GUESSES, width))

    def first_gains(self) -> Tensor:
        """The first values of `gains`, which are the only weights here that do not start at 0."""
        by_guess = torch.tensor(_FIRST_GAINS, device="cpu")
        return by_guess.repeat_interleave(self.match_length)[:, None]

    def find(self, ids: Tensor, is_first: Tensor | None, cache: LayerCache | None) -> Found:
        """Find each token's bigram and guesses. `is_first` marks where packed documents begin."""
        if cache is None:
            found = self._search(ids[..., None], is_first)
        else:
            known, real = cache.extend("ids", ids[..., None], dim=1), cache.real
            if real is None:
                found = self._search(known)
            else:
                found = in_order(self._search, known, later=~real)
        return Found(*found[:, -ids.size(1) :].split((1, GUESSES, GUESSES), dim=-1))

    def _search(self, tokens: Tensor, is_first: Tensor | None = None) -> Tensor:
        ids = tokens[..., 0].long()
        if is_first is None:
            is_first = (torch.arange(ids.size(1), device=ids.device) == 0).expand_as(ids)
        rows = bigram_rows(ids, is_first, self.bigrams.num_embeddings if self.bigrams else 1)
        return torch.cat((rows[..., None], *guesses(ids, is_first, self.match_length)), dim=-1)

    def embed(self, ids: Tensor, found: Found, embedding: nn.Module) -> Tensor:
        x: Tensor
        if self.match_length:
            # In one call, since FSDP expects a unit to run once.
            embedded: Tensor = embedding(torch.stack((ids, *found.tokens.unbind(-1))))
            x, *guessed = embedded.unbind()
            for guess, vectors in enumerate(guessed):
                x = x.addcmul(self._by_length(self.gains, found, guess), vectors)
        else:
            x = embedding(ids)
        if self.bigrams is not None:
            x = x + self.bigrams(found.rows[..., 0])
        return x

    def boost(self, hidden: Tensor, found: Found, head: Tensor) -> Tensor:
        """Move the final hidden states toward the head's rows of the guesses.

        That raises their logits, so even a rare token can be copied before its embedding is learnt.
        """
        if not self.match_length:
            return hidden
        width, boosted = hidden.size(-1), hidden
        for guess, gate in enumerate(self.gates.unbind()):
            rows = F.embedding(found.tokens[..., guess], head.detach()).to(hidden.dtype)
            rows = F.rms_norm(rows.to(gate.dtype), (width,), eps=(_SMALL_ROW / width) ** 2)
            size = _GATE_SCALE * (hidden * gate).mean(-1, keepdim=True)
            size = size + self._by_length(self.boosts, found, guess)
            has_guess = found.lengths[..., guess, None] > 0
            boosted = boosted + (_BOOST_SCALE * size * has_guess) * rows
        return boosted.to(hidden.dtype)

    def _by_length(self, table: Tensor, found: Found, guess: int) -> Tensor:
        with_none = F.pad(table.chunk(GUESSES)[guess], (0, 0, 1, 0))
        return F.embedding(found.lengths[..., guess], with_none)
