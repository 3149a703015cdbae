"""A gated linear recurrence, as an example of a mixer of your own. docs/mixers.md explains it."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from lilm_lightning.model.layers import Block, BranchOutput


def scan(kept, added):
    """state[t] = kept[t] * state[t - 1] + added[t], along the tokens, in log2(tokens) rounds."""
    reach = 1
    while reach < added.size(1):
        back = (0, 0, reach, -reach)
        added, kept = added + kept * F.pad(added, back), kept * F.pad(kept, back)
        reach *= 2
    return added


class GatedRecurrence(Block):
    """Each channel holds a running mean, and each token decides how much of it is kept."""

    def __init__(self, config, memory=16):
        super().__init__(config)
        width = config.n_embd
        self.into = nn.Linear(width, 3 * width, bias=False)
        self.out = BranchOutput(width, width)
        # At first, the channels remember from about one token up to `memory` tokens.
        self.patience = nn.Parameter(torch.linspace(-2, math.log(memory), width))

    def terms(self, x):
        keep, value, gate = self.into(x).chunk(3, dim=-1)
        kept = (keep.float() + self.patience).sigmoid()
        return kept, (1 - kept) * value, F.silu(gate)

    def mix(self, x, rotation):
        kept, added, gate = self.terms(x)
        return self.out((scan(kept, added) * gate).type_as(x))

    def mix_documents(self, x, rotation, documents):
        kept, added, gate = self.terms(x)
        kept = kept * ~documents.is_first[..., None]
        return self.out((scan(kept, added) * gate).type_as(x))

    def mix_after(self, x, rotation, cache):
        kept, added, gate = self.terms(x)
        if cache.real is not None:  # Padding leaves the state as it is.
            real = cache.real[:, -x.size(1) :, None]
            kept, added = kept.where(real, 1), added * real
        states = scan(kept, added)
        if (before := cache.recall("state")) is not None:
            states = states + kept.cumprod(1) * before
        cache.keep("state", states[:, -1:].clone())
        return self.out((states * gate).type_as(x))
