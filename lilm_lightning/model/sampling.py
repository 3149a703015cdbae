"""Choosing the next token, again and again."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cache import Cache
from .layers import project
from .network import LilmModel


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. The settings act in this order, as they do in transformers.

    Args:
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Keep only this many of the likeliest tokens. 0 keeps all.
        top_p: Keep only the likeliest tokens that together reach this probability.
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

    def probabilities(self, logits: Tensor) -> Tensor:
        """Of (B, vocab_size) logits, for a temperature above 0."""
        # In float64 and relative to the best, so that no temperature overflows.
        scores = (logits - logits.amax(-1, keepdim=True)).double() / self.temperature
        if 0 < self.top_k < scores.size(-1):
            best = scores.topk(self.top_k)
            scores = torch.full_like(scores, -math.inf).scatter(-1, best.indices, best.values)
        if self.top_p < 1:
            ranked, order = scores.softmax(-1).sort(descending=True)
            surplus = ranked.cumsum(-1) - ranked >= self.top_p
            scores = scores.masked_fill(surplus.scatter(-1, order, surplus), -math.inf)
        return scores.softmax(-1)

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1)
        # On the CPU, so that a seed gives the same draws on every device.
        probabilities = self.probabilities(logits.cpu().float())
        return torch.multinomial(probabilities, 1, generator=generator)[:, 0]


def left_padded(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Token ids as one batch, and the mask that is False for its padding."""
    longest = max(map(len, rows))
    ids = torch.tensor([[-1] * (longest - len(row)) + list(row) for row in rows])
    return ids.clamp(min=0), ids >= 0


@torch.no_grad()
def next_tokens(
    model: LilmModel, prompts: Sequence[Sequence[int]], sampling: Sampling, vocab_size: int
) -> Iterator[list[int]]:
    """A token for each prompt, at the cost of one forward pass, for as long as the caller asks.

    Args:
        model: In eval mode.
        prompts: At least one token each.
        sampling: How to choose. The global random state is neither read nor changed.
        vocab_size: The tokenizer's. The model may have more rows, which stand for no text.
    """
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    device, cache = model.head.weight.device, Cache()
    ids, real = left_padded(prompts)
    mask = None if real.all() else real.to(device)

    def last_logits(hidden: Tensor, head: Tensor) -> Tensor:
        return project(hidden[:, -1], head[:vocab_size])

    while True:
        logits = model(ids.to(device), last_logits, cache=cache, mask=mask)
        ids, mask = sampling.choose(logits, generator)[:, None], None
        yield ids[:, 0].tolist()
