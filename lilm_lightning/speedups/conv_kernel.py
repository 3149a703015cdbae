"""The causal convolution and its SiLU, in one Triton kernel for each direction.

A program walks along a run of tokens with the last three inputs in its registers, so it reads each
value once. The backward pass works the filter's output out again, and keeps only the input.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.model.convolution import ConvBlock
from lilm_lightning.model.documents import Documents
from lilm_lightning.model.rope import Rotation
from lilm_lightning.speedups.methods import use_in_training

TAPS = 4
LAUNCH = {"run": 64, "block": 256, "num_warps": 2}


def use_conv_kernel(model: LilmModel) -> None:
    if model.config.conv_gating or model.config.kernel_size > TAPS:
        raise UserError(
            f"conv_kernel needs a kernel_size of at most {TAPS}, and no conv_gating.\nTurn it off."
        )
    for block in model.blocks:
        if isinstance(block, ConvBlock):
            use_in_training(block, "mix", _mix)
            use_in_training(block, "mix_documents", _mix)


def _mix(
    block: ConvBlock, x: Tensor, rotation: Rotation, documents: Documents | None = None
) -> Tensor:
    rows, length, width = x.shape
    if documents is None:
        positions = torch.arange(length, device=x.device).repeat(rows)
    else:
        positions = documents.positions.flatten()
    weight, bias = block.conv1d.conv.weight, block.conv1d.conv.bias
    taps = F.pad(weight.squeeze(1).flip(1), (0, TAPS - weight.size(2))).T
    bias = weight.new_zeros(width) if bias is None else bias
    mixed = conv_silu(x.flatten(0, 1), torch.cat((taps, bias[None])).float(), positions)
    out: Tensor = block.conv_proj(mixed.view_as(x))
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _load_row(table: tl.tensor, row: int, rows: int, columns: tl.tensor, width: int) -> tl.tensor:
    """Some columns of a row in float32, and zeros for whatever lies outside the table."""
    end = tl.where((row >= 0) & (row < rows), width, 0)
    return tl.load(table + row * width + columns, columns < end, 0.0).to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def forward_kernel(
    x: tl.tensor,
    filters: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    tokens: int,
    width: tl.constexpr,
    run: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * run
    columns = tl.program_id(1) * block + tl.arange(0, block)
    w0, w1, w2, w3, bias = [_load_row(filters, n, 5, columns, width) for n in (0, 1, 2, 3, 4)]
    x1, x2, x3 = [_load_row(x, start - n, tokens, columns, width) for n in (1, 2, 3)]
    for step in tl.range(run, num_stages=4):
        token = start + step
        position = tl.load(positions + token, token < tokens, 0)
        x0 = _load_row(x, token, tokens, columns, width)
        x1 = tl.where(position >= 1, x1, 0.0)
        x2 = tl.where(position >= 2, x2, 0.0)
        x3 = tl.where(position >= 3, x3, 0.0)
        z = bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        end = tl.where(token < tokens, width, 0)
        tl.store(out + token * width + columns, z * tl.sigmoid(z), columns < end)
        x1, x2, x3 = x0, x1, x2


@triton.jit  # type: ignore[untyped-decorator]
def backward_kernel(
    out_grad: tl.tensor,
    x: tl.tensor,
    filters: tl.tensor,
    positions: tl.tensor,
    x_grad: tl.tensor,
    filter_grads: tl.tensor,
    tokens: int,
    width: tl.constexpr,
    run: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * run
    columns = tl.program_id(1) * block + tl.arange(0, block)
    w0, w1, w2, w3, bias = [_load_row(filters, n, 5, columns, width) for n in (0, 1, 2, 3, 4)]
    x1, x2, x3 = [_load_row(x, start - n, tokens, columns, width) for n in (1, 2, 3)]
    zeros = tl.zeros((block,), tl.float32)
    dx1, dx2, dx3 = zeros, zeros, zeros
    dw0, dw1, dw2, dw3, dbias = zeros, zeros, zeros, zeros, zeros
    # An input's gradient is whole three tokens later, so the walk goes that far into the next run.
    for step in tl.range(run + 3, num_stages=4):
        token = start + step
        position = tl.load(positions + token, token < tokens, 0)
        x0 = _load_row(x, token, tokens, columns, width)
        x1 = tl.where(position >= 1, x1, 0.0)
        x2 = tl.where(position >= 2, x2, 0.0)
        x3 = tl.where(position >= 3, x3, 0.0)
        z = bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        sigmoid = tl.sigmoid(z)
        dz = _load_row(out_grad, token, tokens, columns, width) * sigmoid * (1 + z - z * sigmoid)
        dx1 += tl.where(position >= 1, w1 * dz, 0.0)
        dx2 += tl.where(position >= 2, w2 * dz, 0.0)
        dx3 += tl.where(position >= 3, w3 * dz, 0.0)
        end = tl.where((token - 3 >= start) & (token - 3 < tokens), width, 0)
        tl.store(x_grad + (token - 3) * width + columns, dx3, columns < end)
        dx1, dx2, dx3 = w0 * dz, dx1, dx2
        dz = tl.where(token < start + run, dz, 0.0)
        dw0, dw1, dw2, dw3 = dw0 + dz * x0, dw1 + dz * x1, dw2 + dz * x2, dw3 + dz * x3
        dbias += dz
        x1, x2, x3 = x0, x1, x2
    # Each run has its own sums. Atomic additions would come in any order.
    sums = filter_grads + tl.program_id(0) * 5 * width + columns
    grads = dw0, dw1, dw2, dw3, dbias
    for n in tl.static_range(5):
        tl.store(sums + n * width, grads[n], columns < width)


def _grid(x: Tensor) -> tuple[int, int]:
    return -(-len(x) // LAUNCH["run"]), -(-x.size(1) // LAUNCH["block"])


@torch.library.custom_op("lilm::conv_silu", mutates_args=())
def conv_silu(x: Tensor, filters: Tensor, positions: Tensor) -> Tensor:
    """Filter (tokens, width) inputs, and apply the SiLU.

    Args:
        x: The tokens of all rows, one after the other.
        filters: (5, width): the taps for the token itself and the three before it, and the bias.
        positions: Each token's place in its row or document. No tap reaches before place 0.
    """
    out = x.new_empty(x.shape)
    inputs = (tensor.contiguous() for tensor in (x, filters, positions))
    forward_kernel[_grid(x)](*inputs, out, *x.shape, **LAUNCH)
    return out


@torch.library.custom_op("lilm::conv_silu_backward", mutates_args=())
def _gradients(
    out_grad: Tensor, x: Tensor, filters: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    x_grad, by_run = x.new_empty(x.shape), filters.new_empty(_grid(x)[0], *filters.shape)
    inputs = (tensor.contiguous() for tensor in (out_grad, x, filters, positions))
    backward_kernel[_grid(x)](*inputs, x_grad, by_run, *x.shape, **LAUNCH)
    return x_grad, by_run.sum(0)


conv_silu.register_fake(lambda x, *_: x.new_empty(x.shape))
_gradients.register_fake(
    lambda _, x, filters, __: (x.new_empty(x.shape), filters.new_empty(5, x.size(1)))
)
conv_silu.register_autograd(
    lambda ctx, out_grad: (*_gradients(out_grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
