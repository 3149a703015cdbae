"""Facts about each token that follow from the ids alone. All are causal, within a document."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Checkpoints depend on the hash: two primes, neither of which follows from the vocabulary's size.
_MULTIPLIER, _MODULUS = 1_000_000_007, 2**31 - 1
_ABOVE_ANY_ID = 2**32
GUESSES = 2


def bigram_rows(ids: Tensor, is_first: Tensor, rows: int) -> Tensor:
    """A row of the table for each token together with the one before it, if there is one."""
    before = (ids.roll(1, dims=1) + 1).masked_fill(is_first, 0)
    return (before * _MULTIPLIER + ids) % _MODULUS * _MULTIPLIER % _MODULUS % rows


def guesses(ids: Tensor, is_first: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Two different guesses at each next token, from what followed the latest tokens before.

    A longer match, up to `longest`, beats a shorter one, and a later one beats an earlier one.
    Gives the guesses and the lengths of their matches, each (B, T, 2), with 0 for no match.
    It sorts once for each length, and so needs no (T, T) table.
    """
    columns = torch.arange(ids.size(1), device=ids.device).expand_as(ids)
    tokens = ids.new_zeros(*ids.shape, GUESSES)
    lengths = torch.zeros_like(tokens)
    prefixes = is_first.cumsum(1)
    for length in range(1, longest + 1):
        # A stable sort puts the occurrences of an n-gram together, in the order of the text.
        ngrams, order = (prefixes * _ABOVE_ANY_ID + ids).sort(dim=1, stable=True)
        place = torch.empty_like(order).scatter_(1, order, columns)
        followers = ids.roll(-1, dims=1).gather(1, order)
        group = _run_starts(ngrams).gather(1, place)
        latest = place - 1
        latest_other = _run_starts(followers).gather(1, latest.clamp(min=0)) - 1
        # The weaker goes first, as each takes the lead and pushes a different leader down.
        for earlier in (latest_other, latest):
            is_match = earlier >= group
            token = followers.gather(1, earlier.clamp(min=0))
            moves_down = is_match & (token != tokens[..., 0])
            tokens = _led_by(token, tokens, is_match, moves_down)
            lengths = _led_by(torch.full_like(token, length), lengths, is_match, moves_down)
        # An n-gram that would reach into another document gets a number of its own.
        prefixes = group.roll(1, dims=1).where(~is_first, -1 - columns)
    return tokens, lengths


def _run_starts(values: Tensor) -> Tensor:
    """For each column, the first of the run of equal values that it is in."""
    is_new = F.pad(values[:, 1:] != values[:, :-1], (1, 0), value=True)
    return (torch.arange(values.size(1), device=values.device) * is_new).cummax(1).values


def _led_by(new: Tensor, pair: Tensor, leads: Tensor, moves_down: Tensor) -> Tensor:
    first, second = pair.unbind(-1)
    return torch.stack((new.where(leads, first), first.where(moves_down, second)), dim=-1)
