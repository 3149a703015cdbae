"""Compiling the model and spreading it over devices, from outside: it knows nothing of either."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lilm_lightning import lightning_private
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.optim.shards import shard_like, whole

# All kinds of layer share one function, and each has a graph for training, one for a smaller
# micro-batch, and one for validation.
_GRAPHS_IN_A_STAGE = 16


def compile_blocks(model: LilmModel, stages: int) -> None:
    """Compile each layer in place, so that the keys of the state_dict stay as they are."""
    for module in (*model.blocks, model.final_norm):
        module.compile(dynamic=False)
    model.is_compiled = True
    settings = torch._dynamo.config
    # It would cut each layer at DDP's buckets, but gradients already arrive layer by layer.
    settings.optimize_ddp = False
    # Past these limits, torch would go on without compiling, at a fraction of the speed.
    settings.recompile_limit += _GRAPHS_IN_A_STAGE * stages
    settings.accumulated_recompile_limit += _GRAPHS_IN_A_STAGE * stages


def sync_gradients(
    strategy: Strategy, model: Any, is_last: bool, micro_batches: int
) -> AbstractContextManager[Any]:
    """Surround a micro-batch, so that the ranks exchange gradients only in a step's last one."""
    if isinstance(strategy, FSDP2Strategy):
        frees = frees_weights(strategy.reshard_after_forward, micro_batches)
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last or frees)
        for block in model.blocks:
            block.set_reshard_after_forward(frees)
    elif isinstance(strategy.model, DistributedDataParallel) and not is_last:
        return strategy.model.no_sync()
    return nullcontext()


def sync_buffers_next(strategy: Strategy) -> None:
    """Have DDP send rank 0's buffers before the next step. Under manual optimization it stops."""
    if isinstance(strategy.model, DistributedDataParallel):
        strategy.model.require_forward_param_sync = True


def release_weights(model: LilmModel) -> None:
    """Free the weights that FSDP leaves gathered after forward passes with no backward pass."""
    for unit in model.modules():
        if reshard := getattr(unit, "reshard", None):
            reshard()


class FSDP2Strategy(ModelParallelStrategy):
    """Shards weights, gradients and optimizer state with FSDP2.

    Its checkpoints are the same single file that every other strategy writes.

    Args:
        hybrid: Shard within each node and replicate across nodes, which spares a slow network.
        reshard_after_forward: Free a layer's gathered weights after each pass through it, which
            takes less memory and more communication. By default they are freed, unless a step
            has several micro-batches: those share one gathering.
        timeout: How long the ranks wait for one another to connect.
    """

    def __init__(
        self,
        hybrid: bool = False,
        reshard_after_forward: bool | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False, timeout=timeout)
        self.hybrid = hybrid
        #: The groups that carry weights and gradients, once the model is sharded.
        self.process_groups: list[dist.ProcessGroup] = []
        self.to_host: Callable[[Tensor], Tensor] = Tensor.cpu
        self.reshard_after_forward = reshard_after_forward

    def setup_environment(self) -> None:
        # Lightning's default is the number of nodes, which on one node shards nothing.
        lightning_private.shard_over(self, self.num_nodes * self.num_processes)
        super().setup_environment()

    @property
    def shards(self) -> int:
        """The number of ranks that hold one whole copy of the model between them."""
        return self.num_processes if self.hybrid else self.world_size

    def shard(self, model: LilmModel) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        if scalars := [name for name, value in model.named_parameters() if value.ndim == 0]:
            raise UserError(
                f"FSDP cannot shard {scalars[0]}, which has no dimension.\n"
                "Give it the shape (1,), or use trainer.strategy ddp."
            )
        mesh = self.device_mesh["data_parallel"]
        if self.hybrid and self.num_nodes > 1:
            shape, names = (self.num_nodes, self.num_processes), ("replicate", "shard")
            mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
        self.process_groups = mesh.get_all_groups()
        policy, exact = MixedPrecisionPolicy(), set()
        if self.precision_plugin.precision == "bf16-mixed":
            # Inputs are left alone, so the residual stream and RoPE's tables stay in float32.
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
            rounded = set(rounded_by_autocast(model))
            # A unit of FSDP has one dtype. The embedding's runs first and stays gathered, so it
            # adopts the norms and the filters of all layers for as long as it is being made.
            model.embedding.adopted = nn.ModuleList(
                child for child in model.children() if child is not model.embedding
            )
            fully_shard(
                model.embedding, mesh=mesh, reshard_after_forward=False, ignored_params=rounded
            )
            del model.embedding.adopted
            exact = set(model.parameters()) - rounded
            # A callback that calls the model would otherwise meet bf16 weights without autocast.
            autocast = torch.autocast(self.root_device.type, torch.bfloat16, cache_enabled=False)
            model.forward = autocast(model.forward)  # type: ignore[method-assign]
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=exact)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        def gather(tensor: Tensor) -> Tensor | None:
            joined = whole(tensor)
            return self.to_host(joined) if self.is_global_zero else None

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


def frees_weights(reshard_after_forward: bool | None, accumulation: int) -> bool:
    # Between micro-batches the gradients are whole anyway, and they are the larger part.
    return accumulation == 1 if reshard_after_forward is None else reshard_after_forward


def rounded_by_autocast(model: LilmModel) -> list[Any]:
    """Return the weights that only ever enter a matrix product, and so lose nothing in bf16."""
    is_tied = model.head is model.embedding
    return [*model.parameter_roles()["hidden"], *([] if is_tied else [model.head.weight])]


def make_ddp_repeatable(strategy: Strategy) -> None:
    """Have gloo round a resumed run's gradients as it would have rounded them without a stop."""
    is_ring = dist.is_initialized() and dist.get_world_size() > 2 and dist.get_backend() == "gloo"
    if is_ring and isinstance(strategy.model, DistributedDataParallel):
        strategy.model.register_comm_hook(None, _average_in_rank_order)


def _average_in_rank_order(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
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
