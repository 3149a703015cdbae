"""Cross-entropy and its gradient in one Triton kernel, for compiled runs on CUDA.

It works on few rows at a time, so its second reading of a row comes from the GPU's cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_WIDEST_BLOCK = 16384
_COLUMNS_FOR_A_WARP = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _score_row(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    target = tl.load(targets + row)
    largest, total = -float("inf"), 0.0
    for start in range(0, vocabulary, block):
        columns = start + tl.arange(0, block)
        x = tl.load(
            logits + columns, columns < vocabulary, -float("inf"), eviction_policy="evict_last"
        ).to(tl.float32)
        grown = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - grown) + tl.sum(tl.exp(x - grown))
        largest = grown
    log_total = largest + tl.log(total)
    # A target beyond the vocabulary gives a loss that is not a number, and reads nothing.
    wanted = tl.load(logits + target, (target >= 0) & (target < vocabulary), float("nan"))
    tl.store(losses + row, tl.where(target >= 0, log_total - wanted.to(tl.float32), 0.0))
    tl.debug_barrier()  # Another thread is about to write over the target's logit.
    for start in range(0, vocabulary, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, columns < vocabulary, eviction_policy="evict_first")
        gradient = tl.exp(x.to(tl.float32) - log_total) - (columns == target).to(tl.float32)
        tl.store(logits + columns, tl.where(target >= 0, gradient, 0.0), columns < vocabulary)


def loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient takes the place of the logits. A negative target is not scored."""
    rows, vocabulary = logits.shape
    losses = logits.new_empty(rows, 1, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocabulary), _WIDEST_BLOCK)
    warps = max(block // _COLUMNS_FOR_A_WARP, 1)
    _score_row[(rows,)](logits, targets.contiguous(), losses, vocabulary, block, num_warps=warps)
    return losses, logits
