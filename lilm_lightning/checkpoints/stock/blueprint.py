"""A model's weights, made ready for a stock architecture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.checkpoints.stock.architecture import (
    CUDA_KERNEL_SIZES,
    TITLES,
    Architecture,
    Format,
    choose_architecture,
)
from lilm_lightning.model import LilmConfig, LilmModel

Tensors = Iterator[tuple[str, Tensor]]

TAPS = "conv1d.conv.weight"
CONV_BIAS = "conv1d.conv.bias"
_IDLE_HEAD_WIDTH = 64


def padded(tensor: Tensor, *shape: int) -> Tensor:
    """Pad a tensor to a shape, with zeros after its end along each dimension."""
    if tensor.shape == shape:
        return tensor
    extra = [want - has for want, has in zip(shape, tensor.shape, strict=True)]
    return F.pad(tensor, [side for size in reversed(extra) for side in (0, size)])


@dataclass
class Blueprint:
    """A model in the shape that a stock architecture needs. It shares the model's memory."""

    architecture: Architecture
    config: LilmConfig
    #: By the names of LilmModel's state_dict.
    weights: dict[str, Tensor]
    #: How many numbers of `weights` were trained.
    trained_parameters: int

    @classmethod
    def of(cls, model: LilmModel, format: Format, tokens: int) -> Self:
        """Adapt a model, and cut its vocabulary to `tokens`, as a runtime draws from any row."""
        config, weights = model.config, dict(model.state_dict())
        architecture = choose_architecture(config, format)
        tables = weights.keys() & {"embed_tokens.weight", "lm_head.weight"}
        weights |= {name: weights[name][:tokens] for name in tables}
        count = sum(weight.numel() for weight in weights.values())
        weights |= {name: padded(weights[name], tokens, config.n_embd) for name in tables}
        made = cls(architecture, replace(config, vocab_size=tokens), weights, count)
        # transformers keeps at least one earlier token.
        sizes = CUDA_KERNEL_SIZES if format == "gguf" else (2,)
        made._widen_convs(next((n for n in sizes if n >= config.kernel_size), config.kernel_size))
        if not config.n_attn_layers:
            made._add_idle_attention()
        return made

    def describe(self, total: int) -> str:
        """Name the architecture, and count the filler among an export's `total` numbers."""
        title, filler = TITLES[self.architecture], total - self.trained_parameters
        share = f"{filler:,}" if filler else "none"
        return f"The architecture is {title}, with {total:,} parameters, {share} of them filler."

    def layer(self, index: int) -> dict[str, Tensor]:
        prefix = f"layers.{index}."
        return {k.removeprefix(prefix): w for k, w in self.weights.items() if k.startswith(prefix)}

    def outside_layers(self) -> dict[str, Tensor]:
        return {name: w for name, w in self.weights.items() if not name.startswith("layers.")}

    def _widen_convs(self, kernel_size: int) -> None:
        """Give each conv leading taps of zeros, which change nothing that it computes."""
        extra = (kernel_size - self.config.kernel_size, 0)
        self.config = replace(self.config, kernel_size=kernel_size)
        self.weights |= {k: F.pad(w, extra) for k, w in self.weights.items() if k.endswith(TAPS)}

    def _add_idle_attention(self) -> None:
        """Add an attention layer of zeros, as a hybrid counts its tokens in such a layer."""
        last, width, head = self.config.n_layer, self.config.n_embd, _IDLE_HEAD_WIDTH
        self.config = replace(
            self.config,
            n_layer=last + 1,
            layer_types=[*self.config.layer_kinds, "attention"],
            n_head=1,
            kv_heads=1,
            head_width=head,
            qk_norm=self.config.conv_gating,
        )
        shapes = {k: w.shape for k, w in self.layer(0).items() if k.startswith(("norm", "mlp."))}
        shapes |= {f"attn.{part}_proj.weight": torch.Size((head, width)) for part in "qkv"}
        shapes["attn.o_proj.weight"] = torch.Size((width, head))
        if self.config.qk_norm:
            shapes |= {f"attn.{part}_norm.weight": torch.Size((head,)) for part in "qk"}
        self.weights |= {f"layers.{last}.{k}": torch.zeros(shape) for k, shape in shapes.items()}
