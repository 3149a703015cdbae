"""The SiLU conv as a Mamba-2 mixer that has nothing left to scan.

Mamba-2 computes `out_proj(RMSNorm((scan(x, B, C) + D * x) * silu(z)))`, where x, B and C have been
through a depthwise conv and a SiLU. With B = C = 0 and D = 1 only the gate and the norm are in the
way. Half of the mixer's channels are spare, and some of those hold a huge constant: the ballast. It
alone then decides the norm's divisor, which makes the norm linear. A z that is positive and the
same in all channels cancels between the gate and that divisor, whatever its size.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lilm_lightning.checkpoints.stock.blueprint import CONV_BIAS, TAPS, padded

# The norm's relative error is the square of (the conv's output / the ballast).
_MARGIN = 2.0**11


@dataclass(frozen=True)
class Mamba:
    """The sizes of the mixer. `in_proj` has the rows of z, x, B, C and dt, in that order."""

    width: int
    state: int
    heads: int
    least_ballast: float
    #: What the identity matrix has on its diagonal. The taps make up for it.
    unit: float = 1.0

    @property
    def inner(self) -> int:
        return 2 * self.width  # llama.cpp takes no other.

    def weights(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give the mixer's weights by their names in transformers. The caller fills in z."""
        taps, inner = layer[TAPS][:, 0], self.inner
        channels, convolved = len(taps), inner + 2 * self.state
        in_proj = torch.zeros(inner + convolved + self.heads, self.width)
        in_proj[inner:].diagonal()[:channels] = self.unit
        bias = torch.zeros(convolved)
        bias[:channels] = layer.get(CONV_BIAS, 0)
        needed = max(self.least_ballast, _MARGIN * _largest_rms(layer))
        ballast = 2.0 ** math.ceil(math.log2(needed))
        # In a quarter of the channels, its rms is a power of two as well.
        loaded = max(inner // 4, 1)
        bias[inner - loaded : inner] = ballast
        divisor = torch.full((channels,), ballast * math.sqrt(loaded / inner))
        return {
            "in_proj.weight": in_proj,
            "conv1d.weight": padded(taps / self.unit, convolved, taps.size(1)),
            "conv1d.bias": bias,
            "dt_bias": torch.zeros(self.heads),
            "D": torch.ones(self.heads),
            "norm.weight": padded(divisor, inner),
            "out_proj.weight": padded(layer["conv_proj.weight"], self.width, inner),
        }


def _largest_rms(layer: dict[str, Tensor]) -> float:
    """Bound the rms of the conv's output: its input is normalised, and |silu(x)| <= |x|."""
    gains = (layer[TAPS][:, 0] * layer["norm1.weight"][:, None]).abs().amax(0)
    bias = layer.get(CONV_BIAS, torch.zeros(1))
    return float((gains.sum() + bias.square().mean().sqrt()).detach())
