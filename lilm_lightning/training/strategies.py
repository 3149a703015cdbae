"""Spreading the model over devices. It is done from outside, so the model knows nothing of it."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lilm_lightning.model import LilmModel
from lilm_lightning.optim.shards import shard_like, whole


class FSDP2Strategy(ModelParallelStrategy):
    """Shards weights, gradients and optimizer state with FSDP2.

    Its checkpoints are the same single file that every other strategy writes.

    Args:
        hybrid: Shard within each node and replicate across nodes, which spares a slow network.
        reshard_after_forward: Free a layer's gathered weights until the backward pass. Turning
            it off takes more memory and less communication.
        timeout: How long a collective waits for the other ranks.
    """

    def __init__(
        self,
        hybrid: bool = False,
        reshard_after_forward: bool = True,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False, timeout=timeout)
        self.hybrid = hybrid
        self.reshard_after_forward = reshard_after_forward

    def setup_environment(self) -> None:
        # Lightning's default is the number of nodes, which on one node shards nothing.
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    def shard(self, model: LilmModel) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = self.device_mesh["data_parallel"]
        if self.hybrid and self.num_nodes > 1:
            shape, names = (self.num_nodes, self.num_processes), ("replicate", "shard")
            mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
        for layer in model.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=self.reshard_after_forward)
        fully_shard(model, mesh=mesh)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        def gather(tensor: Tensor) -> Tensor | None:
            joined = whole(tensor)
            return joined.cpu() if self.is_global_zero else None

        gathered: dict[str, Any] = apply_to_collection(state, Tensor, gather)
        return gathered

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self._gathered(self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._gathered(optimizer.state_dict())

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        layout = self.lightning_module.state_dict()
        shards = {k: shard_like(v, layout[k]) for k, v in checkpoint["state_dict"].items()}
        self.lightning_module.load_state_dict(shards, strict=strict)


def average_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    """A DDP hook whose rounding does not depend on where a gradient lies in its bucket.

    DDP rearranges its buckets after a process's first step. With gloo's ring on three or more
    ranks, the first step of a resumed run would round differently from the uninterrupted run.
    """
    mine: Tensor = bucket.buffer()
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, mine, async_op=True).get_future()

    def average(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()
        return mine.copy_(sum(parts[1:], start=parts[0])).div_(len(parts))

    averaged: torch.futures.Future[Tensor] = gathered.then(average)
    return averaged
