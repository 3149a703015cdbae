"""Choosing the next token from its logits, on their device.

Each row has a random stream of its own, so its neighbours in a batch play no part. A token is drawn
by the Gumbel-max trick, which a rounding error in the logits hardly ever sways, whereas it would
shift every boundary of a cumulative sum. The trick is used twice, for a block of the vocabulary and
then within that, so that it takes only 2 * sqrt(vocab_size) random numbers.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

_COLDEST = 1e-30  # Below this, a temperature could round to 0 in float32.
_USUAL_NUCLEUS = 256


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. The settings act in this order, as they do in transformers.

    Args:
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Keep only this many of the likeliest tokens, and any that tie. 0 keeps all.
        top_p: Keep only the likeliest tokens that together reach this probability, likewise.
        seed: Makes the draws repeatable.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, holds, rule in (
            ("temperature", 0 <= self.temperature < math.inf, "0 (greedy) or a positive number"),
            ("top_k", self.top_k >= 0, "0 (no limit) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", 0 <= (self.seed or 0) < 2**64, "at least 0 and below 2**64"),
        ):
            if not holds:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be {rule}.")

    def seeds_for(self, prompts: Iterable[Sequence[int]]) -> list[int]:
        """A seed for each prompt, from `seed`, its tokens, and how often it has come before."""
        seed = Random().getrandbits(64) if self.seed is None else self.seed
        seen: Counter[int] = Counter()
        seeds = []
        for prompt in prompts:
            text = " ".join(map(str, (seed, *prompt)))
            first = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
            seeds.append(first + seen[first])
            seen[first] += 1
        return seeds

    def choose(self, logits: Tensor, streams: Sequence[Random]) -> Tensor:
        """Draw a token for each row of (B, vocab_size) float32 logits, from that row's stream."""
        if self.temperature == 0:
            return logits.argmax(-1)
        side = math.isqrt(logits.size(-1) - 1) + 1
        noise = _exponential(streams, 2 * side).to(logits.device, non_blocking=True)
        weights = F.pad(self._weights(logits), (0, side * side - logits.size(-1)))
        blocks = weights.unflatten(-1, (side, side))
        block = (blocks.sum(-1) / noise[:, :side]).argmax(-1)
        within = blocks[torch.arange(len(blocks), device=blocks.device), block]
        tokens: Tensor = block * side + (within / noise[:, side:]).argmax(-1)
        return tokens

    def log_probs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Of (B,) tokens, at the temperature (1 if that is 0), but before `top_k` and `top_p`."""
        return self._scaled(logits).log_softmax(-1).gather(-1, tokens[:, None])[:, 0]

    def _scaled(self, logits: Tensor) -> Tensor:
        if self.temperature in (0, 1):
            return logits
        # Relative to the best, so that no temperature overflows.
        return (logits - logits.amax(-1, keepdim=True)).div_(max(self.temperature, _COLDEST))

    def _weights(self, logits: Tensor) -> Tensor:
        """Each token's chance, up to a factor."""
        scores = self._scaled(logits)
        if 0 < self.top_k < logits.size(-1):
            scores = scores.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        weights = scores.softmax(-1)
        if self.top_p < 1:
            weights.masked_fill_(weights < _least_in_nucleus(weights, self.top_p), 0)
        return weights


def _least_in_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """The probability of the token with which each row's likeliest reach `top_p`, as (B, 1)."""
    # Sorting the whole vocabulary can take as long as the model does, and is seldom needed.
    count, size = _USUAL_NUCLEUS, probabilities.size(-1)
    while True:
        best = probabilities.topk(min(count, size)).values
        is_short = best.cumsum(-1) < top_p
        if count >= size or not is_short[:, -1].any():
            return best.gather(-1, is_short[:, :-1].sum(-1, keepdim=True))
        count *= 16


def _exponential(streams: Sequence[Random], count: int) -> Tensor:
    """(B, count) positive draws. They are made on the CPU, to be the same for every device."""
    random = bytearray().join(stream.randbytes(4 * count) for stream in streams)
    integers = torch.frombuffer(random, dtype=torch.int32).view(-1, count)
    uniform = (integers.double() + 0.5) / 2**32 + 0.5
    return uniform.log().neg().float()
