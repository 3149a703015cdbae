"""Causal attention for training on the CPU, with dropout, in bfloat16 or within documents.

torch's fast CPU kernel has no dropout, and its fallback keeps several (T, T) matrices for each
head. Without AMX, the fast one is also slower in bfloat16 than plain products. This takes a
block of queries at a time, skips the keys that lie after the block or before its documents, and in
the backward pass works out the weights and draws the masks again instead of keeping them.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_BLOCK = 128
# A mask takes 16 random bits for each weight, four from each draw.
_LEVELS = 2**16
# An export carries a copy of this file, which can be loaded beside the original.
_NAMESPACE = re.sub(r"[\W_]+", "_", __name__)
# The choice follows the kind of CPU and never a timing, so that a run can be repeated.
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def is_faster_in_blocks(q: Tensor, p: float) -> bool:
    return q.is_cpu and (p > 0 or (q.dtype == torch.bfloat16 and not _HAS_AMX))


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, p: float, starts: Tensor | None = None
) -> Tensor:
    """Attend causally. `q` is (B, T, n_head, head_dim); `k` and `v` may have fewer heads.

    `starts` is (B, T): the first key that each query sees.
    """
    grouped = q.unflatten(2, (k.size(2), -1)).transpose(1, 2)  # (B, kv_heads, T, group, head_dim)
    k, v = (heads.transpose(1, 2).contiguous() for heads in (k, v))
    seed = torch.randint(2**31, ()) if p else torch.zeros((), dtype=torch.int64)
    dropped = min(round(p * _LEVELS), _LEVELS - 1)
    out: Tensor = _forward(grouped.contiguous(), k, v, starts, seed, dropped)
    return out.transpose(1, 2).flatten(2, 3)


def _blocks(
    q: Tensor, k: Tensor, starts: Tensor | None, seed: Tensor, dropped: int
) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
    """Yield each block's rows, its keys, their weights, and a 0 for each that is dropped."""
    generator = torch.Generator().manual_seed(int(seed))
    length, group, head_dim = q.shape[2:]
    future = q.new_full((_BLOCK, _BLOCK), -torch.inf).triu(1)
    for start in range(0, length, _BLOCK):
        rows = slice(start, min(start + _BLOCK, length))
        size = rows.stop - start
        queries = q[:, :, rows].flatten(2, 3) * head_dim**-0.5
        seen = slice(0 if starts is None else int(starts[:, start].min()), rows.stop)
        scores = queries @ k[:, :, seen].mT
        by_query = scores.unflatten(2, (size, group))
        by_query[..., -size:] += future[:size, None, :size]
        if starts is not None and (last := int(starts[:, rows].max())) > seen.start:
            is_foreign = torch.arange(seen.start, last) < starts[:, None, rows, None, None]
            hidden = q.new_zeros(is_foreign.shape).masked_fill_(is_foreign, -torch.inf)
            by_query[..., : last - seen.start] += hidden
        weights, kept = scores.softmax(-1), None
        if dropped:
            draws = torch.empty((scores.numel() + 3) // 4, dtype=torch.int64)
            bits = draws.random_(-(2**63), None, generator=generator).view(torch.int16)
            # Not a comparison, since torch is slow to make numbers of booleans.
            first_kept = dropped - _LEVELS // 2
            bits.clamp_(first_kept - 1, first_kept).sub_(first_kept - 1)
            kept = scores.copy_(bits[: scores.numel()].view_as(scores))
        yield rows, seen, weights, kept


# As operators, so that torch.compile neither unrolls the loops nor breaks its graph at them.
@torch.library.custom_op(f"{_NAMESPACE}::forward", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, seed: Tensor, dropped: int
) -> Tensor:
    out = torch.empty_like(q)
    for rows, seen, weights, kept in _blocks(q, k, starts, seed, dropped):
        mixed = (weights if kept is None else weights.mul_(kept)) @ v[:, :, seen]
        out[:, :, rows] = mixed.view_as(q[:, :, rows])
    return out.mul_(_LEVELS / (_LEVELS - dropped))


@torch.library.custom_op(f"{_NAMESPACE}::backward", mutates_args=())
def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, seed: Tensor, dropped: int
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    q_grad = torch.empty_like(q)
    k_grad, v_grad = (torch.zeros_like(heads, dtype=wide) for heads in (k, v))
    grad = grad * (_LEVELS / (_LEVELS - dropped))
    for rows, seen, weights, kept in _blocks(q, k, starts, seed, dropped):
        out_grad = grad[:, :, rows].flatten(2, 3)
        weights_grad, used = out_grad @ v[:, :, seen].mT, weights
        if kept is not None:
            weights_grad, used = weights_grad.mul_(kept), kept.mul_(weights)
        v_grad[:, :, seen] += used.mT @ out_grad
        scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, q.dtype)
        q_grad[:, :, rows] = (scores_grad @ k[:, :, seen]).view_as(q[:, :, rows])
        k_grad[:, :, seen] += scores_grad.mT @ q[:, :, rows].flatten(2, 3)
    scale = q.size(-1) ** -0.5
    return q_grad.mul_(scale), k_grad.mul_(scale).to(k.dtype), v_grad.to(v.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.dropped = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, ctx.dropped), None, None, None


_forward.register_autograd(_differentiate, setup_context=_remember)
_forward.register_fake(lambda q, *_: torch.empty_like(q))
_backward.register_fake(lambda grad, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))))
