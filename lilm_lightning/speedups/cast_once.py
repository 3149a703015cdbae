"""Cast the layers' matrices once a step, and add up their gradients inside the products.

Autocast casts each weight for each micro-batch. It then writes the gradient in 16 bits, widens
it and adds it to `.grad`. Here the product that finds the gradient adds it to `.grad` directly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lilm_lightning.model import LilmModel
from lilm_lightning.model.layers import Projection
from lilm_lightning.objectives.chunked_loss import add_product
from lilm_lightning.speedups.methods import is_training, use_in_training


class Matrix(NamedTuple):
    """A projection's weight, as an autograd function takes it."""

    #: Always an input, even where it gets no gradient, so that DDP hears when its `.grad` is whole.
    weight: Tensor
    #: In the type of the product.
    rounded: Tensor
    #: Where to add the gradient. None leaves that to autograd.
    total: Tensor | None


def matrix_of(projection: Any, dtype: torch.dtype) -> Matrix:
    if getattr(projection, "rounded", None) is not None:
        return Matrix(projection.weight, projection.rounded, projection.total)
    return Matrix(projection.weight, projection.weight.detach().to(dtype), None)


def weight_gradient(total: Tensor | None, out_grad: Tensor, x: Tensor) -> Tensor | None:
    """Add a weight's gradient to `total` if there is one, or else return it."""
    if total is None:
        return out_grad.T @ x
    _add_to_total(total, out_grad.T, x)
    return None


@torch.library.custom_op("lilm::add_to_total", mutates_args=["total"])
def _add_to_total(total: Tensor, left: Tensor, right: Tensor) -> None:
    add_product(total, left, right)


def use_cast_once(model: LilmModel) -> None:
    """Cast at the first forward pass. Call `drop_casts` before the weights change."""
    for projection in _projections(model):
        use_in_training(projection, "forward", _project)
    model.register_forward_pre_hook(_prepare)
    drop_casts(model)


def drop_casts(model: LilmModel) -> None:
    for projection in _projections(model):
        projection.rounded = projection.total = None


def _projections(model: LilmModel) -> list[Any]:
    return [
        module
        for module in model.modules()
        if isinstance(module, Projection) and module.weight.requires_grad
    ]


def _prepare(model: LilmModel, inputs: object) -> None:
    if not is_training(model):
        return
    device = model.head.weight.device.type
    for projection in _projections(model):
        weight = projection.weight
        if projection.rounded is None:
            is_mixed = torch.is_autocast_enabled(device)
            dtype = torch.get_autocast_dtype(device) if is_mixed else weight.dtype
            projection.rounded = weight.detach().to(dtype)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        projection.total = weight.grad  # Anew for each pass, since DDP may move it into a bucket.


def _project(projection: Projection, x: Tensor) -> Tensor:
    matrix = matrix_of(projection, x.dtype)
    apply: Callable[..., Tensor] = _Product.apply
    out = apply(x.flatten(0, -2).to(matrix.rounded.dtype), *matrix)
    return out.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rounded: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(x, rounded)
        ctx.total = total
        return x @ rounded.T

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rounded = ctx.saved_tensors
        return out_grad @ rounded, weight_gradient(ctx.total, out_grad, x), None, None
