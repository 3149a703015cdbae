"""A user's mixer with one of everything that a mixer can hold."""

import torch
from lightning.pytorch import Callback
from torch import nn

from lilm_lightning.model.convolution import CausalConv
from lilm_lightning.model.layers import Block, BranchOutput


class Decayed(Block, kind="decayed"):
    def __init__(self, config):
        super().__init__(config)
        width = config.n_embd
        self.inner = nn.LayerNorm(width)
        self.gate = nn.Linear(width, width)
        nn.init.constant_(self.gate.bias, 2.0)
        self.rates = nn.Parameter(torch.rand(2, width) + 1)
        self.filter = CausalConv(width, 3)
        self.out = BranchOutput(width, width)
        self.register_buffer("signs", torch.randn(width).sign())
        self.register_buffer("features", torch.randn(width), persistent=False)
        fading = torch.linspace(1, 0.5, config.max_seq_len).tolist()
        self.register_buffer("fading", torch.tensor(fading), persistent=False)
        self.dropout_inside = nn.Dropout(config.attn_dropout_p)

    def mix(self, x, rotation):
        x = self.inner(x) * self.gate(x).sigmoid() * self.rates.mean(0) * self.signs
        x = self.filter(x + self.features) * self.fading[: x.size(1), None]
        return self.out(self.dropout_inside(x))

    def mix_after(self, x, rotation, earlier):
        return super().mix_after(x, rotation, earlier)


class Learned(Block, kind="learned_positions"):
    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Parameter(torch.zeros(config.max_seq_len, config.n_embd))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def mix(self, x, rotation):
        return self.scale * x + self.table[: x.size(1)]


class Routed(Block, kind="routed"):
    """Its expert gets no token in most batches, and its spare layer never does."""

    def __init__(self, config):
        super().__init__(config)
        self.common, self.expert, self.spare = (
            nn.Linear(config.n_embd, config.n_embd) for _ in range(3)
        )

    def mix(self, x, rotation):
        out, excess = self.common(x), (x[..., :1] - 2.2).relu()
        return out + excess * self.expert(x) if x.is_meta or excess.any() else out


class Imported(Callback):
    """Naming this in a command's flags makes it import the mixers."""
