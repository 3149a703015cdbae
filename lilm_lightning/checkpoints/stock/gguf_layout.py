"""A model's tensors and sizes under llama.cpp's names."""

import math
from typing import Any

import torch
from torch import Tensor

from lilm_lightning.checkpoints.hub.layout import paired_in_halves
from lilm_lightning.checkpoints.stock.architecture import attention_interval
from lilm_lightning.checkpoints.stock.blueprint import TAPS, Blueprint, Tensors, padded
from lilm_lightning.checkpoints.stock.mamba import Mamba
from lilm_lightning.model.rope import llama3_scales, unscaled_frequencies

Q8_BLOCK = 32
# Q8_0 holds 127 times a power of two exactly, and so does bf16.
_UNIT = 127 / 128

_NAMES = {
    "embed_tokens.weight": "token_embd.weight",
    "final_norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
    "norm1.weight": "attn_norm.weight",
    "norm2.weight": "ffn_norm.weight",
    "mlp.w_gate.weight": "ffn_gate.weight",
    "mlp.w_up.weight": "ffn_up.weight",
    "mlp.w_down.weight": "ffn_down.weight",
    "attn.q_proj.weight": "attn_q.weight",
    "attn.k_proj.weight": "attn_k.weight",
    "attn.v_proj.weight": "attn_v.weight",
    "attn.q_proj.bias": "attn_q.bias",
    "attn.k_proj.bias": "attn_k.bias",
    "attn.v_proj.bias": "attn_v.bias",
    "attn.o_proj.weight": "attn_output.weight",
    "attn.q_norm.weight": "attn_q_norm.weight",
    "attn.k_norm.weight": "attn_k_norm.weight",
}


class Layout:
    """The layout of Llama, Qwen2 and Qwen3. The other architectures differ in their conv layers."""

    names = _NAMES

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.config = blueprint, blueprint.config
        self.name: str = blueprint.architecture
        self.width, self.eps = self.config.n_embd, self.config.norm_eps

    def settings(self) -> dict[str, Any]:
        """Give the metadata that goes under the architecture's name."""
        config = self.config
        kv_heads = [config.kv_heads * (kind == "attention") for kind in config.layer_kinds]
        return {
            "vocab_size": config.vocab_size,
            "block_count": config.n_layer,
            "embedding_length": self.width,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.n_head,
            "attention.head_count_kv": kv_heads if config.n_conv_layers else config.kv_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": float(self.eps),
            "rope.dimension_count": config.head_dim,
            "rope.freq_base": float(config.rope_theta),
        }

    def tensors(self) -> Tensors:
        """Make the tensors one at a time. A weight that has no place here is a KeyError."""
        if self.config.rope_factor != 1:  # llama.cpp divides each frequency by its entry here.
            scales = llama3_scales(unscaled_frequencies(self.config), self.config)
            yield "rope_freqs.weight", scales.reciprocal()
        for name, weight in self.blueprint.outside_layers().items():
            yield self.names[name], self._adapted(name, weight)
        for index, kind in enumerate(self.config.layer_kinds):
            layer = self.blueprint.layer(index)
            if kind == "conv":
                yield from ((f"blk.{index}.{name}", t) for name, t in self._take_conv(layer))
            for name, weight in layer.items():
                yield f"blk.{index}.{self.names[name]}", self._adapted(name, weight)

    def _take_conv(self, layer: dict[str, Tensor]) -> Tensors:
        """Give the mixer's tensors, and remove the weights that they replace from `layer`."""
        raise NotImplementedError

    def _adapted(self, name: str, weight: Tensor) -> Tensor:
        # In llama.cpp, only these pair neighbours in RoPE. The others pair the halves of a head.
        if self.blueprint.architecture in ("llama", "granite"):
            return weight
        return paired_in_halves(name, weight, self.config)


class Lfm2Layout(Layout):
    names = _NAMES | {"final_norm.weight": "token_embd_norm.weight"}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"shortconv.l_cache": self.config.kernel_size}

    def _take_conv(self, layer: dict[str, Tensor]) -> Tensors:
        yield "shortconv.in_proj.weight", layer.pop("in_proj.weight")
        yield "shortconv.conv.weight", layer.pop(TAPS)[:, 0]
        yield "shortconv.out_proj.weight", layer.pop("conv_proj.weight")


class MarkedLayout(Layout):
    """A layout with a wider residual stream, whose last channel is a small constant: the marker.

    llama.cpp's mixers have no bias from which to get a gate that is always positive. After a norm,
    the marker is one. Its square is taken out of eps, which leaves the other channels as they were.
    """

    # A conv's norm makes the marker into this / rms(stream), which float16 can hold.
    _GAIN = 16

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        own, budget = self.config.n_embd, self.config.n_embd * self.config.norm_eps
        # The marker needs a block to itself, or quantising would round it away. K-quants have
        # blocks of 256, and pass over rows of other lengths. CUDA's conv needs a multiple of 64.
        self.width = 64 * math.ceil((own + Q8_BLOCK) / 64)
        self.width += 64 if self.width % 256 == 0 else 0
        self._marker = _UNIT * 2.0 ** math.floor(math.log2(budget / 2) / 2)
        self.eps = (budget - self._marker**2) / self.width

    def _adapted(self, name: str, weight: Tensor) -> Tensor:
        weight = super()._adapted(name, weight)
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            return weight
        if weight.ndim == 1:
            return padded(weight * math.sqrt(len(weight) / self.width), self.width)
        if name.endswith(("o_proj.weight", "w_down.weight")):
            return padded(weight, self.width, weight.size(1))
        weight = padded(weight, len(weight), self.width)
        if name == "embed_tokens.weight":
            weight[:, -1] = self._marker
        return weight

    def _take_norm(self, layer: dict[str, Tensor]) -> tuple[str, Tensor]:
        """Take a conv layer's first norm, which is the only one that lets the marker through."""
        weight = self._adapted("norm1.weight", layer.pop("norm1.weight"))
        weight[-1] = self._GAIN / self._marker
        return self.names["norm1.weight"], weight


class GraniteLayout(MarkedLayout):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.name = "granitehybrid"
        # The state and the heads of 64 are sizes that the GPU kernels take. The gate shrinks as the
        # stream grows, and the ballast must still outweigh eps after it.
        self._mamba = Mamba(self.width, 128, self.width // 32, least_ballast=2.0**28, unit=_UNIT)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "rope.scaling.finetuned": True,  # Granite has no RoPE without it.
            "ssm.conv_kernel": self.config.kernel_size,
            "ssm.inner_size": self._mamba.inner,
            "ssm.state_size": self._mamba.state,
            "ssm.time_step_rank": self._mamba.heads,
            "ssm.group_count": 1,
        }

    def _take_conv(self, layer: dict[str, Tensor]) -> Tensors:
        mixer = self._mamba.weights(layer)
        for name in [name for name in layer if name.startswith("conv")]:
            del layer[name]
        mixer["in_proj.weight"][: self._mamba.inner, -1] = _UNIT
        yield self._take_norm(layer)
        yield "ssm_in.weight", mixer["in_proj.weight"]
        yield "ssm_conv1d.weight", mixer["conv1d.weight"]
        yield "ssm_conv1d.bias", mixer["conv1d.bias"]
        yield "ssm_dt.bias", mixer["dt_bias"]
        yield "ssm_a", -torch.ones(self._mamba.heads, 1)
        yield "ssm_d", mixer["D"][:, None]
        yield "ssm_norm.weight", mixer["norm.weight"][None]
        yield "ssm_out.weight", mixer["out_proj.weight"]


class Qwen35Layout(MarkedLayout):
    """The SiLU conv as a gated delta net that forgets everything at each token.

    With q = k, each head then puts out its values, which have been through a conv and a SiLU, as
    `RMSNorm(v) * silu(z)`. The last value of each head is a huge multiple of the marker, so the
    norm divides by the marker. z is a large multiple of it, so the gate multiplies by it again.
    """

    names = _NAMES | {"norm2.weight": "post_attention_norm.weight"}
    _HEAD = 128
    _BALLAST = 2.0**32
    _GATE = _UNIT * 2.0**15
    _FORGETTING = 32.0  # The state is multiplied by exp(-32).

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._heads = math.ceil(self.config.n_embd / (self._HEAD - 1))

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "attention.head_count_kv": self.config.kv_heads,
            "full_attention_interval": attention_interval(self.config),
            "rope.dimension_sections": _rope_sections(self.config.head_dim // 2),
            "ssm.conv_kernel": self.config.kernel_size,
            "ssm.inner_size": self._heads * self._HEAD,
            "ssm.state_size": self._HEAD,
            "ssm.time_step_rank": self._heads,
            "ssm.group_count": 1,
        }

    def _adapted(self, name: str, weight: Tensor) -> Tensor:
        weight = super()._adapted(name, weight)
        if name in ("attn.q_proj.weight", "attn.k_proj.weight"):
            weight = weight * math.sqrt(self.eps / self.config.norm_eps)  # Their norms share eps.
        if name == "attn.q_proj.weight":  # Each head's rows are followed by those of a gate.
            heads = weight.unflatten(0, (self.config.n_head, -1))
            return padded(heads, len(heads), 2 * heads.size(1), self.width).flatten(0, 1)
        return 2 * weight if name == "attn.o_proj.weight" else weight  # That gate is sigmoid(0).

    def _take_conv(self, layer: dict[str, Tensor]) -> Tensors:
        head, inner, kernel = self._HEAD, self._heads * self._HEAD, self.config.kernel_size
        channels = torch.arange(self.config.n_embd)
        values = channels + channels // (head - 1)
        # The rows are q, k and v. The marker goes to the last row of each of their heads.
        qkv, taps = (torch.zeros(2 * head + inner, columns) for columns in (self.width, kernel))
        qkv[head - 1 :: head, -1], taps[head - 1 :: head, -1] = _UNIT, self._BALLAST / _UNIT
        qkv[2 * head + values, channels] = _UNIT
        taps[2 * head + values] = layer.pop(TAPS)[:, 0] / _UNIT
        gate, out = torch.zeros(inner, self.width), torch.zeros(self.width, inner)
        gate[:, -1] = self._GATE
        out[: len(channels), values] = layer.pop("conv_proj.weight")
        norm = torch.full((head - 1,), self._BALLAST / self._GATE / math.sqrt(head))
        yield self._take_norm(layer)
        yield "attn_qkv.weight", qkv
        yield "attn_gate.weight", gate
        yield "ssm_conv1d.weight", taps
        yield "ssm_dt.bias", torch.full((self._heads,), self._FORGETTING)
        yield "ssm_a", -torch.ones(self._heads)
        yield "ssm_alpha.weight", torch.zeros(self._heads, self.width)
        yield "ssm_beta.weight", torch.zeros(self._heads, self.width)
        yield "ssm_norm.weight", padded(norm, head)
        yield "ssm_out.weight", out


def _rope_sections(pairs: int) -> list[int]:
    """Share RoPE's pairs among an image's three axes, on all of which a text has its position."""
    return [len(range(axis, pairs, 3)) for axis in range(3)] + [0]


def layout_of(blueprint: Blueprint) -> Layout:
    special = {"lfm2": Lfm2Layout, "granite": GraniteLayout, "qwen35": Qwen35Layout}
    return special.get(blueprint.architecture, Layout)(blueprint)
