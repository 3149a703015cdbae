"""Attention within documents on CUDA, by a kernel that skips the blocks between them."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

_BLOCK = 128
# Taken from the score of a dropped weight. It is finite, so that a row may lose every weight.
_DROPPED = 40.0
# Odd multipliers that spread each bit of an int32 over the higher ones.
_SPREAD = (0x7FEB352D, 0x2C1B3C6D)


def has_kernel(x: Tensor, head_dim: int) -> bool:
    """Whether flex_attention suits. It needs Triton, heads of 16 channels, and Ampere or later."""
    return x.is_cuda and x.dtype != torch.float64 and head_dim >= 16 and _suits(x.device)


@cache
def _suits(device: torch.device) -> bool:
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8


def block_mask(starts: Tensor) -> BlockMask:
    """Make the mask from each token's first visible column, with no (T, T) matrix and no sync."""
    length = starts.size(1)
    # A last block that is cut short counts as partly masked.
    starts = F.pad(starts, (0, -length % _BLOCK), value=length).int()
    earliest, latest = (starts[:, None, row::_BLOCK, None] for row in (0, _BLOCK - 1))
    keys = torch.arange(0, length, _BLOCK, device=starts.device)
    is_needed = (earliest < keys + _BLOCK) & (keys <= keys[:, None])
    is_whole = (latest <= keys) & (keys < keys[:, None])

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[row, query] <= key) & (key <= query)

    return BlockMask.from_kv_blocks(
        *_listed(is_needed & ~is_whole),
        *_listed(is_whole),
        BLOCK_SIZE=_BLOCK,
        mask_mod=sees,
        seq_lengths=(length, length),
    )


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    first = chosen.int().argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32), first.int().contiguous()


def attend_sparsely(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, p: float) -> Tensor:
    """Attend under `mask`. `q` is (B, T, n_head, head_dim); `k` and `v` may have fewer heads."""
    attend = _attend if torch.compiler.is_compiling() else _compiled_attend()
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, p).transpose(1, 2)


@cache
def _compiled_attend() -> Callable[..., Tensor]:
    """Compile `_attend` once. Uncompiled, flex_attention would work out every score."""
    return torch.compile(_attend)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, p: float) -> Tensor:
    if not p:
        out: Tensor = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
        return out
    # The kernel has no dropout. So attend to the kept keys alone, and scale by their share of the
    # whole softmax. A weight's fate is a hash of one draw for its query and one for its key.
    of_query, of_key = (
        torch.randint(2**31 - 1, q.shape[:3], dtype=torch.int32, device=q.device) for _ in range(2)
    )
    first_kept = int(p * 2**32) - 2**31

    def drop(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        bits = (of_query[row, head, query] ^ of_key[row, head, key]) * _SPREAD[0]
        bits = (bits ^ (bits >> 15)) * _SPREAD[1]
        return torch.where(bits >= first_kept, score, score - _DROPPED)

    sums = AuxRequest(lse=True)
    plain, whole = flex_attention(q, k, v, None, mask, enable_gqa=True, return_aux=sums)
    out, kept = flex_attention(q, k, v, drop, mask, enable_gqa=True, return_aux=sums)
    assert whole.lse is not None and kept.lse is not None
    scale = (kept.lse - whole.lse).exp() / (1 - p)
    # The kernel's backward pass does not compile unless its output has a gradient.
    return (out * scale[..., None] + 0 * plain).type_as(q)
