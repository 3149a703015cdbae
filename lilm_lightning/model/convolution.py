"""The convolution mixer."""

import torch.nn.functional as F
from torch import Tensor, nn

from .config import LilmConfig
from .layers import Block, BranchOutput
from .rope import Rotation


class CausalConv(nn.Module):
    """A filter for each channel, over the current token and those just before it."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        # Holds the weights under the names and shapes that checkpoints use.
        self.conv = nn.Conv1d(width, width, kernel_size, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        # Shifted multiply-adds keep the (B, T, C) layout, and compile to a single kernel.
        taps = self.conv.weight.squeeze(1).T.contiguous()  # (kernel_size, C)
        length = x.size(1)
        padded = F.pad(x, (0, 0, len(taps) - 1, 0))
        out = self.conv.bias
        assert out is not None
        for shift, tap in enumerate(taps.unbind()):
            out = out + padded[:, shift : shift + length] * tap
        return out.type_as(x)


class ConvBlock(Block, kind="conv"):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__(config)
        width = config.n_embd
        self.in_proj = nn.Linear(width, 3 * width, bias=False) if config.conv_gating else None
        self.conv1d = CausalConv(width, config.kernel_size)
        self.conv_proj = BranchOutput(width, width)

    def mix(self, x: Tensor, rotation: Rotation) -> Tensor:
        if self.in_proj is None:
            mixed = F.silu(self.conv1d(x))
        else:
            input_gate, output_gate, x = self.in_proj(x).chunk(3, dim=-1)
            mixed = output_gate * self.conv1d(input_gate * x)
        out: Tensor = self.conv_proj(mixed)
        return out
