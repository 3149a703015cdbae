"""Large float32 matrix products on AMD's CPUs with AVX-512, through oneDNN.

torch gives float32 products to MKL, which keeps its best kernels for Intel's CPUs. torch also
carries oneDNN, which goes by the instruction set, and is twice as fast on an AMD with AVX-512.
With only AVX2, MKL is the faster of the two.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# An export carries a copy of this file, which can be loaded beside the original.
_NAMESPACE = re.sub(r"[\W_]+", "_", __name__)


def _is_amd() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as cpuinfo:
            return "AuthenticAMD" in cpuinfo.read(256)
    except OSError:
        return False


# The choice follows the kind of CPU and never a timing, so that a run can be repeated.
_PREFERS_ONEDNN = (
    _is_amd()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# A call to oneDNN costs more, which a small product does not win back.
_FEWEST_MULTIPLICATIONS = 2**22


def is_faster_in_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear_in_onednn` can stand in for `F.linear(x, weight)`, and beats it."""
    return (
        _PREFERS_ONEDNN
        and weight.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and type(weight) in (Tensor, nn.Parameter)  # A subclass may have products of its own.
        and x.numel() * weight.size(0) >= _FEWEST_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and (torch.compiler.is_compiling() or not _is_transformed())
    )


def _is_transformed() -> bool:
    """Whether torch.func, forward-mode AD or a FLOP counter is at work. They need torch's own."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
    )


def linear_in_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`."""
    # An operator's first call imports the compiler, for which generating should not wait.
    needs_operator = torch.is_grad_enabled() or torch.compiler.is_compiling()
    out: Tensor = (_operator if needs_operator else _linear)(x, weight)
    return out


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # With gaps in it, oneDNN is a thousand times slower.
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return out


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    x_grad = weight_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = _operator(grad, weight.T)
    if ctx.needs_input_grad[1]:
        weight_grad = _operator(grad.reshape(-1, len(weight)).T, x.reshape(-1, x.size(-1)).T)
    return x_grad, weight_grad


# torch's own operator has no gradient.
_operator = torch.library.custom_op(f"{_NAMESPACE}::linear", _linear, mutates_args=())
_operator.register_autograd(_differentiate, setup_context=_remember)
_operator.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], weight.size(0)))
