"""Moving between whole tensors and FSDP's shards. Plain tensors pass through."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> "TypeGuard[DTensor]":
    # By attribute, since importing DTensor costs a second that one device need not pay.
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All parts joined. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(value: Tensor, model: Tensor) -> Tensor:
    """A whole tensor that every rank holds, laid out as `model` is."""
    if not is_sharded(model):
        return value.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)
