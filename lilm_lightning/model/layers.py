"""The parts that every layer has, whatever mixes its tokens."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache, in_order
from .config import LilmConfig
from .projection import Projection
from .rope import Rotation, rotation_at

INIT_STD = 0.02


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float = LilmConfig.norm_eps) -> None:
        super().__init__(width, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x.to(self.weight.dtype))
        # Autocast would otherwise make, and keep, one copy for each projection that follows.
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        return x


class BranchOutput(Projection):
    """The projection that ends a residual branch. It starts smaller than the others."""


class SwiGLU(nn.Module):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.w_gate = Projection(config.n_embd, config.intermediate_size)
        self.w_up = Projection(config.n_embd, config.intermediate_size)
        self.w_down = BranchOutput(config.intermediate_size, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w_down(F.silu(self.w_gate(x)) * self.w_up(x))
        return out


class Block(nn.Module):
    """A pre-norm layer: a token mixer, then a feed-forward network. Subclasses supply the mixer."""

    kinds: ClassVar[dict[str, type["Block"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        """`kind` is the name by which `layer_types` asks for the subclass. FSDP's have none."""
        if kind:
            Block.kinds[kind] = cls

    def __init__(self, config: LilmConfig) -> None:
        super().__init__()
        self.norm1 = RMSNorm(config.n_embd, config.norm_eps)
        self.norm2 = RMSNorm(config.n_embd, config.norm_eps)
        self.mlp = SwiGLU(config)
        self.dropout = nn.Dropout(config.resid_dropout_p)
        self._rope = (config.head_dim, config.rope_theta)

    def mix(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Map (B, T, n_embd) to the same shape, with no position seeing a later one."""
        raise NotImplementedError

    def mix_after(self, x: Tensor, rotation: Rotation, cache: LayerCache) -> Tensor:
        """`mix` for tokens that follow earlier ones, or that have padding among them.

        This keeps every input and mixes them all again, which is right for any mixer. A subclass
        can decode faster by keeping less.
        """
        inputs = cache.extend("inputs", x, dim=1)
        positions = torch.arange(inputs.size(1), device=x.device)

        def mix(tokens: Tensor) -> Tensor:
            return self.mix(tokens, rotation_at(positions, *self._rope))

        mixed = mix(inputs) if cache.real is None else in_order(mix, inputs, later=~cache.real)
        return mixed[:, -x.size(1) :]

    def forward(self, x: Tensor, rotation: Rotation, cache: LayerCache | None = None) -> Tensor:
        mix, rest = (self.mix, ()) if cache is None else (self.mix_after, (cache,))
        x = x + self.dropout(mix(self.norm1(x), rotation, *rest))
        out: Tensor = x + self.dropout(self.mlp(self.norm2(x)))
        return out
