"""The parts that every layer has, whatever mixes its tokens."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import LilmConfig
from .rope import Rotation


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x.to(self.weight.dtype))
        # Autocast would otherwise make, and keep, one copy for each projection that follows.
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        return x


class BranchOutput(nn.Linear):
    """The projection that ends a residual branch. It starts smaller than the others."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)


class SwiGLU(nn.Module):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.w_gate = nn.Linear(config.n_embd, config.intermediate_size, bias=False)
        self.w_up = nn.Linear(config.n_embd, config.intermediate_size, bias=False)
        self.w_down = BranchOutput(config.intermediate_size, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w_down(F.silu(self.w_gate(x)) * self.w_up(x))
        return out


class Block(nn.Module):
    """A pre-norm layer: a token mixer, then a feed-forward network. Subclasses supply the mixer."""

    kinds: ClassVar[dict[str, type["Block"]]] = {}

    def __init_subclass__(cls, kind: str) -> None:
        """`kind` is the name by which `layer_types` asks for the subclass."""
        Block.kinds[kind] = cls

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.norm1 = RMSNorm(config.n_embd)
        self.norm2 = RMSNorm(config.n_embd)
        self.mlp = SwiGLU(config)
        self.dropout = nn.Dropout(config.resid_dropout_p)

    def mix(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Map (B, T, n_embd) to the same shape, with no position seeing a later one."""
        raise NotImplementedError

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        x = x + self.dropout(self.mix(self.norm1(x), rotation))
        out: Tensor = x + self.dropout(self.mlp(self.norm2(x)))
        return out
