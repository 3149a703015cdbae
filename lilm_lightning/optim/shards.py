"""Moving between whole tensors and FSDP's shards. Plain tensors pass through."""

from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> "TypeGuard[DTensor]":
    # By attribute, since importing DTensor costs a second that one device need not pay.
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, which shares its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Join the parts of all ranks. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(value: Tensor, model: Tensor) -> Tensor:
    """Lay out a whole tensor, which every rank holds, as `model` is."""
    if not is_sharded(model):
        return value.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def local_gradients(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """Return this rank's part of each parameter's gradient."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    return {param: local(param.grad) for param in params if param.grad is not None}


@torch.no_grad()
def local_grad_norms(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """Return the norm of this rank's part of each parameter's gradient."""
    gradients = local_gradients(optimizer)
    return dict(zip(gradients, torch._foreach_norm(list(gradients.values())), strict=True))
