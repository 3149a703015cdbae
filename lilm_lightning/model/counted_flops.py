"""The FLOPs of one token in each layer, forward and backward.

A user's class is run on the CPU and counted, since it may use a weight twice or not at all. Only a
`mixing_flops` that was written for that very class is taken at its word.
"""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .attention import AttentionBlock
from .config import LilmConfig
from .layers import Block
from .lora import is_adapter
from .rope import rotation_at
from .user_layers import build_on_cpu, describe_layer, first_identical, seeded, trial_tokens

# Beyond this length, the cost of a token is taken to grow as it did from half of it.
_LONGEST = 1024


def layer_flops(
    layers: Sequence[Block], hidden: Collection[Tensor], config: LilmConfig, seq_len: int
) -> list[tuple[int, int]]:
    """Each layer's FLOPs in the forward and in the backward pass, given the `hidden` weights.

    A matrix takes one product forward and two backward, or one if it is frozen.
    """
    adapters = {w for layer in layers for name, w in layer.named_parameters() if is_adapter(name)}
    matrices, firsts = set(hidden) - adapters, first_identical(config)
    frozen = {weight for weight in matrices if not weight.requires_grad}
    plain = {i: _plain_flops(layers[i], matrices, config, i, seq_len) for i in set(firsts)}
    flops = []
    for layer, first in zip(layers, firsts, strict=True):
        # The share of the matrices that a token meets, which is below 1 among experts.
        in_matrices = max(plain[first] - layer.mixing_flops(seq_len), 0)
        used = min(in_matrices / max(6 * _size(layer, matrices), 1), 1)
        total = plain[first] + round(6 * used * _size(layer, adapters))
        flops.append((total // 3, total - total // 3 - round(2 * used * _size(layer, frozen))))
    return flops


def _size(module: nn.Module, among: Collection[Tensor]) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight in among)


def _plain_flops(
    layer: Block, hidden: Collection[Tensor], config: LilmConfig, index: int, seq_len: int
) -> int:
    """The FLOPs of both passes, were the layer trained whole and without adapters."""

    formula = 6 * _size(layer, hidden) + layer.mixing_flops(seq_len)
    is_inherited = type(layer).mixing_flops is AttentionBlock.mixing_flops
    try:
        if not layer.is_built_in and (is_inherited or not layer.knows_flops):
            return _count(config, index, seq_len, only_mlp=False)
        if config.has_user_feed_forward:
            counted = _count(config, index, seq_len, only_mlp=True)
            return formula - 6 * _size(layer.mlp, hidden) + counted
    except Exception as error:  # Such as a kernel for CUDA. `fit` names any real fault.
        warnings.warn(
            f"The FLOPs of {describe_layer(config, index)} are taken from its weights, as it does "
            f"not run on a CPU: {error}",
            stacklevel=1,
        )
    return formula


def _count(config: LilmConfig, index: int, seq_len: int, *, only_mlp: bool) -> int:
    """Run a copy of the layer forward. The backward pass is taken to cost twice as much."""
    from torch.utils.flop_counter import FlopCounterMode

    layer = build_on_cpu(config, index, seed=index)[0].eval()
    aten = torch.ops.aten
    formulas = {aten.convolution: _convolution_flops, aten._grouped_mm: _grouped_flops}

    def per_token(length: int) -> float:
        x = torch.randn(1, length, config.n_embd)
        rotation = rotation_at(torch.arange(length), config)
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            if only_mlp:
                layer.mlp(x)
            else:
                layer(x, rotation, None, **layer.tokens_for("forward", trial_tokens(x, config)))
        return 3 * int(counter.get_total_flops()) / length

    # The counter cannot see into the CPU's fused attention and LSTM.
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with seeded(0), torch.device("cpu"), torch.no_grad(), sdpa_kernel(SDPBackend.MATH), unfused:
        if seq_len <= _LONGEST:
            return round(per_token(seq_len))
        half, whole = per_token(_LONGEST // 2), per_token(_LONGEST)
        return round(whole + max(whole - half, 0) * 2 * (seq_len / _LONGEST - 1))


def _convolution_flops(_: Any, weight: Sequence[int], *__: Any, out_shape: Sequence[int]) -> int:
    """The FLOPs of a convolution. A depthwise one is no matrix product, so it counts as 0."""
    return 0 if weight[1] == 1 else 2 * math.prod(out_shape) * math.prod(weight[1:])


def _grouped_flops(left: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    """The FLOPs of `grouped_mm`, which torch's counter does not know."""
    return 2 * math.prod(out_shape) * left[-1]
