"""SwiGLU's gate in the epilogue of the products beside it, in Triton, for Hopper and later.

The forward kernel makes both projections and gates them. The backward kernel makes the hidden
values' gradient and takes it through the gate, so it is never written. cuBLAS does the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.model.layers import SwiGLU
from lilm_lightning.speedups.cast_once import matrix_of, weight_gradient
from lilm_lightning.speedups.methods import use_in_training

#: A tile's tokens and hidden channels, and the depth of each step of its product.
ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
LAUNCH = {"num_warps": 8, "num_stages": 4}
_ALIGNMENT = 8  # The copy engine takes rows of a multiple of 16 bytes.


def use_gate_kernel(model: LilmModel) -> None:
    config, device = model.config, model.head.weight.device
    if config.n_embd % _ALIGNMENT or config.intermediate_size % _ALIGNMENT:
        raise UserError(
            f"gate_kernel needs n_embd and intermediate_size to be multiples of {_ALIGNMENT}.\n"
            "Turn it off."
        )
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0):
        raise UserError("gate_kernel needs a GPU from Hopper on.\nTurn it off.")
    for block in model.blocks:
        use_in_training(block.mlp, "forward", _feed_forward)


def _feed_forward(mlp: SwiGLU, x: Tensor) -> Tensor:
    gate, up, down = (matrix_of(each, x.dtype) for each in (mlp.w_gate, mlp.w_up, mlp.w_down))
    apply: Callable[..., Tensor] = _FeedForward.apply
    return apply(x.flatten(0, -2), *gate, *up, *down).view_as(x)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *matrices: Any) -> Tensor:
        """`matrices` has the three fields of each Matrix in turn."""
        w_gate, w_up, w_down = matrices[1::3]
        gate, up, hidden = gated_products(x, w_gate, w_up)
        ctx.save_for_backward(x, gate, up, hidden, w_gate, w_up, w_down)
        ctx.totals = matrices[2::3]
        out: Tensor = hidden @ w_down.T
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, hidden, w_gate, w_up, w_down = ctx.saved_tensors
        gate_total, up_total, down_total = ctx.totals
        gate_grad, up_grad = gate_gradients(out_grad, w_down, gate, up)
        return (
            torch.addmm(gate_grad @ w_gate, up_grad, w_up),
            *(weight_gradient(gate_total, gate_grad, x), None, None),
            *(weight_gradient(up_total, up_grad, x), None, None),
            *(weight_gradient(down_total, out_grad, hidden), None, None),
        )


@triton.jit  # type: ignore[untyped-decorator]
def forward_kernel(
    x: tl.tensor_descriptor,
    w_gate: tl.tensor_descriptor,
    w_up: tl.tensor_descriptor,
    gates: tl.tensor_descriptor,
    ups: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    tokens: int,
    channels: tl.constexpr,
    width: tl.constexpr,
) -> None:
    across = tl.cdiv(channels, COLUMNS)
    tiles = tl.cdiv(tokens, ROWS) * across
    # One flat loop, so that the next tile's loads begin during this one's epilogue.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // across * ROWS, tile % across * COLUMNS
        gate = tl.zeros((ROWS, COLUMNS), tl.float32)
        up = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, width, DEPTH):
            inputs = x.load([row, depth])
            gate = tl.dot(inputs, w_gate.load([column, depth]).T, gate)
            up = tl.dot(inputs, w_up.load([column, depth]).T, up)
        hidden.store([row, column], (gate * tl.sigmoid(gate) * up).to(hidden.dtype))
        gates.store([row, column], gate.to(gates.dtype))
        ups.store([row, column], up.to(ups.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def backward_kernel(
    out_grad: tl.tensor_descriptor,
    w_down: tl.tensor_descriptor,
    gates: tl.tensor_descriptor,
    ups: tl.tensor_descriptor,
    gate_grad: tl.tensor_descriptor,
    up_grad: tl.tensor_descriptor,
    tokens: int,
    channels: tl.constexpr,
    width: tl.constexpr,
) -> None:
    across = tl.cdiv(channels, COLUMNS)
    tiles = tl.cdiv(tokens, ROWS) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // across * ROWS, tile % across * COLUMNS
        grad = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, width, DEPTH):
            grad = tl.dot(out_grad.load([row, depth]), w_down.load([depth, column]), grad)
        gate = gates.load([row, column]).to(tl.float32)
        up = ups.load([row, column]).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        up_grad.store([row, column], (grad * gate * sigmoid).to(up_grad.dtype))
        slope = sigmoid * (1 + gate - gate * sigmoid)
        gate_grad.store([row, column], (grad * up * slope).to(gate_grad.dtype))


def _tiled(tensor: Tensor, rows: tl.constexpr, columns: tl.constexpr) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor.contiguous(), [rows.value, columns.value])


def _grid(x: Tensor) -> tuple[int]:
    """One program for each multiprocessor. Any number gives the same result."""
    return (torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2,)


@torch.library.custom_op("lilm::gated_products", mutates_args=())
def gated_products(x: Tensor, w_gate: Tensor, w_up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gate's and the up projection of (tokens, width) inputs, and `silu(gate) * up`."""
    outputs = _gated_outputs(x, w_gate, w_up)
    forward_kernel[_grid(x)](
        _tiled(x, ROWS, DEPTH),
        *(_tiled(weight, COLUMNS, DEPTH) for weight in (w_gate, w_up)),
        *(_tiled(out, ROWS, COLUMNS) for out in outputs),
        len(x),
        *w_gate.shape,
        **LAUNCH,
    )
    return outputs


def _gated_outputs(x: Tensor, w_gate: Tensor, w_up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.size(0), w_gate.size(0)
    return x.new_empty(shape), x.new_empty(shape), x.new_empty(shape)


@torch.library.custom_op("lilm::gate_gradients", mutates_args=())
def gate_gradients(
    out_grad: Tensor, w_down: Tensor, gate: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the two projections, from that of the network's output."""
    outputs = _gradient_outputs(out_grad, w_down, gate, up)
    backward_kernel[_grid(gate)](
        _tiled(out_grad, ROWS, DEPTH),
        _tiled(w_down, DEPTH, COLUMNS),
        *(_tiled(each, ROWS, COLUMNS) for each in (gate, up, *outputs)),
        *gate.shape,
        len(w_down),
        **LAUNCH,
    )
    return outputs


def _gradient_outputs(
    out_grad: Tensor, w_down: Tensor, gate: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), up.new_empty(up.shape)


gated_products.register_fake(_gated_outputs)
gate_gradients.register_fake(_gradient_outputs)
