"""The convolution mixer."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache, in_order
from .config import LilmConfig
from .documents import Documents
from .layers import INIT_STD, Block, BranchOutput, Projection, Tokens
from .rope import Rotation


class CausalConv(nn.Module):
    """A filter for each channel, over the current token and those just before it."""

    def __init__(self, width: int, kernel_size: int, bias: bool = True) -> None:
        super().__init__()
        # Holds the weights under the names and shapes that checkpoints use.
        self.conv = nn.Conv1d(width, width, kernel_size, groups=width, bias=bias)
        if not self.conv.weight.is_meta:  # In a user's mixer, which initialises itself.
            nn.init.normal_(self.conv.weight, std=INIT_STD)
            if self.conv.bias is not None:
                nn.init.zeros_(self.conv.bias)

    def forward(self, x: Tensor, documents: Documents | None = None) -> Tensor:
        # Shifted multiply-adds keep the (B, T, C) layout, and compile to a single kernel.
        taps = self.conv.weight.squeeze(1).T.contiguous()  # (kernel_size, C)
        length, reach = x.size(1), len(taps) - 1
        padded = F.pad(x, (0, 0, reach, 0))
        out = taps.new_zeros(()) if self.conv.bias is None else self.conv.bias
        for shift, tap in enumerate(taps.unbind()):
            inputs = padded[:, shift : shift + length]
            if documents is not None and shift < reach:
                inputs = inputs * (documents.positions >= reach - shift)[..., None].type_as(x)
            out = out + inputs * tap
        return out.type_as(x)

    def after(self, x: Tensor, cache: LayerCache) -> Tensor:
        """Filter new tokens after the cached `kernel_size - 1` inputs, which are all it needs."""
        reach, length = self.conv.kernel_size[0] - 1, x.size(1)
        earlier = cache.recall("inputs")
        inputs = F.pad(x, (0, 0, reach, 0)) if earlier is None else torch.cat((earlier, x), dim=1)

        def filtered(tokens: Tensor) -> Tensor:
            # A copy, since a view would keep the whole prompt alive.
            cache.keep("inputs", tokens[:, length:].clone())
            return self.forward(tokens)

        if cache.real is not None and cache.has_new_padding:
            # The padding moves to the front, where the earlier inputs put it out of reach.
            real = F.pad(cache.real[:, -length:], (reach, 0), value=True)
            return in_order(filtered, inputs, later=real)[:, reach:]
        if length > 1:
            return filtered(inputs)[:, reach:]
        cache.keep("inputs", inputs[:, 1:])
        out = (inputs * self.conv.weight.squeeze(1).T).sum(1, keepdim=True)
        return (out if self.conv.bias is None else out + self.conv.bias).type_as(x)


class ConvBlock(Block, kind="conv", built_in=True):
    def __init__(self, config: LilmConfig) -> None:
        super().__init__(config)
        width = config.n_embd
        self.in_proj = Projection(width, 3 * width) if config.conv_gating else None
        self.conv1d = CausalConv(width, config.kernel_size, config.conv_bias)
        self.conv_proj = BranchOutput(width, width)

    def mix(self, x: Tensor, rotation: Rotation) -> Tensor:
        return self._around(self.conv1d, x)

    def mix_documents(self, x: Tensor, rotation: Rotation, documents: Documents) -> Tensor:
        return self._around(partial(self.conv1d, documents=documents), x)

    def mix_after(
        self, x: Tensor, rotation: Rotation, cache: LayerCache, tokens: Tokens | None = None
    ) -> Tensor:
        return self._around(partial(self.conv1d.after, cache=cache), x)

    def _around(self, convolve: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if self.in_proj is None:
            mixed = F.silu(convolve(x))
        else:
            input_gate, output_gate, x = self.in_proj(x).chunk(3, dim=-1)
            mixed = output_gate * convolve(input_gate * x)
        out: Tensor = self.conv_proj(mixed)
        return out
