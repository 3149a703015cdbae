"""Losses over a large vocabulary, a chunk of tokens at a time, so that no full logits are held.

`summed_loss` finds its gradients in the forward pass, and takes three products with the head.
`log_probs` serves any loss, so it makes the logits again in the backward pass, and takes four.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX
from lilm_lightning.model.cpu_products import is_faster_in_onednn
from lilm_lightning.model.layers import project

# Logits held at once. A GPU needs larger chunks to stay busy.
CPU_CHUNK_LOGITS = 2**25
GPU_CHUNK_LOGITS = 2**28
_CPU_PRODUCT_ROWS = 2048
# A GPU's fast products need aligned sizes, which vocabularies such as 257 or 50,257 are not.
_VOCABULARY_MULTIPLE = {"cuda": 64}
#: Makes logits of hidden states and the head's weight, as `F.linear` does.
Linear = Callable[[Tensor, Tensor], Tensor]
#: Takes a chunk's logits, its targets and its place among the scored tokens. It gives the tokens'
#: losses as a column, and their gradient by the logits. Both are 0 where a target is not scored.
Score = Callable[[Tensor, Tensor, slice], tuple[Tensor, Tensor]]


@dataclass
class LossDetails:
    """How a loss is to run, and what it finds beside its result, without a gradient."""

    compiled: bool = False
    #: Whether other batches have other numbers of tokens, for which one graph must serve.
    length_varies: bool = False
    wants_max_logit: bool = False
    #: For `summed_loss`, whose score is by default the cross-entropy.
    linear: Linear = project
    score: Score | None = None
    #: In the shape of the targets, and 0 where they are not scored.
    token_losses: Tensor | None = None
    max_logit: Tensor | None = None


def summed_loss(hidden: Tensor, head: Tensor, targets: Tensor, details: LossDetails) -> Tensor:
    """Return the summed cross-entropy of `hidden @ head.T`, for training."""
    apply: Callable[..., Tensor] = _SummedLoss.apply
    return apply(hidden.flatten(0, -2), head, targets, details)


def log_probs(
    hidden: Tensor, head: Tensor, targets: Tensor, details: LossDetails
) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability and log-sum-exp, and 0 where it is not scored."""
    apply: Callable[..., tuple[Tensor, Tensor]] = _LogProbs.apply
    chosen, log_sums = apply(hidden.flatten(0, -2), head, targets.flatten(), details)
    scored = targets != IGNORE_INDEX
    chosen, log_sums = chosen.view_as(targets), log_sums.view_as(targets)
    return (chosen - log_sums).where(scored, 0), log_sums.where(scored, 0)


@torch.no_grad()
def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Return each token's cross-entropy, and 0 where it is not scored, for evaluation."""
    flat, flat_targets = hidden.flatten(0, -2), targets.flatten()
    weight = _padded(head.to(hidden.dtype))
    losses = [
        F.cross_entropy(
            _widened(_logits(flat[rows], weight, len(head))), flat_targets[rows], reduction="none"
        )
        for rows in _chunks(flat, head)
    ]
    return torch.cat(losses).view_as(targets)


def _padded(head: Tensor) -> Tensor:
    extra = -len(head) % _VOCABULARY_MULTIPLE.get(head.device.type, 1)
    return F.pad(head, (0, 0, 0, extra)) if extra else head


def _logits(
    hidden: Tensor, padded_head: Tensor, vocabulary: int, linear: Linear = project
) -> Tensor:
    logits = linear(hidden, padded_head)
    if len(padded_head) > vocabulary:
        logits[:, vocabulary:].fill_(-torch.inf)  # No probability, and so no gradient.
    return logits


def _chunks(hidden: Tensor, head: Tensor) -> Iterator[slice]:
    budget = GPU_CHUNK_LOGITS if hidden.is_cuda else CPU_CHUNK_LOGITS
    size = 1 << max(budget // len(head), 1).bit_length() - 1
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def add_at(table: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Add one value to each row of `table`, at that row's column."""
    if torch.compiler.is_compiling():
        # A comparison fuses into the same kernel, where a scatter would split it.
        is_column = torch.arange(table.size(1), device=table.device) == columns
        return table + values.where(is_column, 0)
    return table.scatter_add_(1, columns, values)


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient by the logits: the softmax, less 1 at the target."""
    scored = (targets != IGNORE_INDEX)[:, None]
    column = targets.clamp(min=0)[:, None]
    log_probabilities = _widened(logits).log_softmax(dim=1)
    losses = -log_probabilities.gather(1, column).where(scored, 0)
    gradient = add_at(log_probabilities.exp_(), column, losses.new_full(column.shape, -1))
    return losses, gradient.mul_(scored).to(logits.dtype)


@cache
def _compiled_loss_and_gradient() -> Any:
    return torch.compile(_loss_and_gradient, fullgraph=True, dynamic=False)


def _fused_scoring(hidden: Tensor) -> Any:
    if hidden.is_cuda and hidden.dtype != torch.float64:
        # Only CUDA builds of torch bring Triton.
        from lilm_lightning.objectives.loss_kernel import loss_and_gradient

        return loss_and_gradient
    return _compiled_loss_and_gradient()


def _write_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    if is_faster_in_onednn(left, right.T):
        out.copy_(project(left, right.T))
    else:
        torch.mm(left, right, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype and not is_faster_in_onednn(left, right.T):
        total.addmm_(left, right)
    elif total.is_cuda and torch.cuda.get_device_capability(total.device)[0] >= 8:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        # The CPU makes a whole product before it adds it, so it gets pieces that fit its cache.
        size = _CPU_PRODUCT_ROWS if total.is_cpu else len(total)
        for part, rows in zip(total.split(size), left.split(size), strict=True):
            part += project(rows, right.T)


def _head_gradient(ctx: Any, padded_head: Tensor, head: Tensor) -> Tensor:
    """Make room for the head's gradient. That of a frozen head has no rows."""
    rows = padded_head if ctx.needs_input_grad[1] else padded_head[:0]
    return torch.zeros_like(rows, dtype=torch.promote_types(head.dtype, torch.float32))


class _SummedLoss(torch.autograd.Function):
    """Finds the gradients in the forward pass, so no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, details: LossDetails
    ) -> Tensor:
        score = _fused_scoring(hidden) if details.compiled else _loss_and_gradient
        weight, flat_targets = _padded(head.to(hidden.dtype)), targets.flatten()
        hidden_grad = torch.empty_like(hidden)
        head_grad = _head_gradient(ctx, weight, head)
        loss, losses, largest = head_grad.new_zeros(()), [], []
        for rows in _chunks(hidden, head):
            logits = _logits(hidden[rows], weight, len(head), details.linear)
            if details.wants_max_logit:
                largest.append(logits.amax())
            wanted = flat_targets[rows]
            if details.score:
                chunk_losses, logits_grad = details.score(logits, wanted, rows)
            else:
                if details.compiled and details.length_varies:
                    torch._dynamo.mark_dynamic(logits, 0)
                    torch._dynamo.mark_dynamic(wanted, 0)
                chunk_losses, logits_grad = score(logits, wanted)
            del logits
            loss += chunk_losses.sum()
            losses.append(chunk_losses)
            _write_product(hidden_grad[rows], logits_grad, weight)
            if ctx.needs_input_grad[1]:
                add_product(head_grad, logits_grad.T, hidden[rows])
            del logits_grad  # Or the next chunk's logits would be made beside it.
        details.token_losses = torch.cat(losses).view_as(targets)
        details.max_logit = torch.stack(largest).amax().float() if largest else None
        ctx.save_for_backward(hidden_grad, head_grad[: len(head)])
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return _widened(hidden_grad) * loss_grad, head_grad.mul_(loss_grad), None, None


def _target_logits_and_log_sums(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = _widened(logits)
    return logits.gather(1, targets.clamp(min=0)[:, None])[:, 0], logits.logsumexp(1)


def _logits_gradient(
    logits: Tensor, targets: Tensor, log_sums: Tensor, target_grad: Tensor, log_sum_grad: Tensor
) -> Tensor:
    """A log-sum-exp's gradient is the softmax, and a target logit's is 1 at the target."""
    gradient = (_widened(logits) - log_sums[:, None]).exp_().mul_(log_sum_grad[:, None])
    return add_at(gradient, targets.clamp(min=0)[:, None], target_grad[:, None]).to(logits.dtype)


@cache
def compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, fullgraph=True)


class _LogProbs(torch.autograd.Function):
    """Gives each target's logit and the log-sum-exp, and keeps no logits for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, details: LossDetails
    ) -> tuple[Tensor, Tensor]:
        reduce = _target_logits_and_log_sums
        reduce = compiled(reduce) if details.compiled else reduce
        weight, results, largest = _padded(head.to(hidden.dtype)), [], []
        for rows in _chunks(hidden, head):
            logits = _logits(hidden[rows], weight, len(head))
            if details.wants_max_logit:
                largest.append(logits.amax())
            results.append(reduce(logits, targets[rows]))
            del logits  # Or the next chunk's would be made beside them.
        details.max_logit = torch.stack(largest).amax().float() if largest else None
        target_logits, log_sums = (torch.cat(parts) for parts in zip(*results, strict=True))
        ctx.save_for_backward(hidden, head, targets, log_sums)
        ctx.compiled = details.compiled
        return target_logits, log_sums

    @staticmethod
    def backward(ctx: Any, target_grad: Tensor, log_sum_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, log_sums = ctx.saved_tensors
        gradient_of = compiled(_logits_gradient) if ctx.compiled else _logits_gradient
        weight, hidden_grad = _padded(head.to(hidden.dtype)), torch.empty_like(hidden)
        head_grad = _head_gradient(ctx, weight, head)
        for rows in _chunks(hidden, head):
            logits_grad = gradient_of(
                _logits(hidden[rows], weight, len(head)),
                targets[rows],
                log_sums[rows],
                target_grad[rows],
                log_sum_grad[rows],
            )
            _write_product(hidden_grad[rows], logits_grad, weight)
            if ctx.needs_input_grad[1]:
                add_product(head_grad, logits_grad.T, hidden[rows])
            del logits_grad
        return hidden_grad, head_grad[: len(head)], None, None
