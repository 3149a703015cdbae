"""The FLOPs of a user's mixer that does not state its own, found by running it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .config import LilmConfig
from .rope import rotation_at
from .user_mixers import built_on_cpu, seeded

# Beyond this length, the cost of a token is taken to grow as it did from half of it.
_LONGEST = 1024


def counted_flops(config: LilmConfig, index: int, seq_len: int) -> int | None:
    """Of a whole layer's matrix products for a token, forward and backward.

    None if the layer does not run on a CPU.
    """
    from torch.utils.flop_counter import FlopCounterMode

    layer = built_on_cpu(config, index, seed=index)[0].eval()

    def count(length: int) -> float:
        rotation = rotation_at(torch.arange(length), config.head_dim, config.rope_theta)
        convolutions = {torch.ops.aten.convolution: _convolution_flops}
        with FlopCounterMode(display=False, custom_mapping=convolutions) as counter:
            layer(torch.randn(1, length, config.n_embd), rotation, None)
        return 3 * int(counter.get_total_flops()) / length

    # The counter cannot see into the CPU's fused attention and LSTM.
    mkldnn: Any = torch.backends.mkldnn
    had_mkldnn, mkldnn.enabled = mkldnn.enabled, False
    try:
        with seeded(0), torch.device("cpu"), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            if seq_len <= _LONGEST:
                return round(count(seq_len))
            half, whole = count(_LONGEST // 2), count(_LONGEST)
            return round(whole + max(whole - half, 0) * 2 * (seq_len / _LONGEST - 1))
    except Exception:  # Such as a kernel for CUDA. Any real fault is named when it is checked.
        return None
    finally:
        mkldnn.enabled = had_mkldnn


def _convolution_flops(_: Any, weight: Sequence[int], *__: Any, out_shape: Sequence[int]) -> int:
    """A depthwise filter is no matrix product, and the built-in one does not count either."""
    return 0 if weight[1] == 1 else 2 * math.prod(out_shape) * math.prod(weight[1:])
