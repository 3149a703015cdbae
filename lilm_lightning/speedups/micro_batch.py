"""Choosing the micro-batch that fits the device, by the estimate of `lightning plan`."""

from dataclasses import replace

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lilm_lightning import hardware
from lilm_lightning.plan.cost import COMFORTABLE
from lilm_lightning.plan.devices import Layout
from lilm_lightning.plan.memory import Memory
from lilm_lightning.training import LilmModule
from lilm_lightning.training.strategies import FSDP2Strategy

# By this size, the work that each micro-batch does on the weights is a small part of it.
MOST_TOKENS = 2**16


def fit_micro_batches(trainer: Trainer, module: LilmModule) -> None:
    """Give each stage the largest micro-batch that fits, whatever the settings say."""
    data, room = module.data, COMFORTABLE * _least_memory(trainer)
    names = [stage.name for stage in data.timeline.stages]
    memory = Memory(module, _layout(trainer), saves=True, isolating=names)
    fitted = []
    for stage in data.timeline.stages:
        rows = max(MOST_TOKENS // stage.seq_len, 1)
        largest = replace(stage, micro_batch_size=rows)
        if memory.by_part(largest)["total"] > room:
            rows = memory.largest_micro_batch(largest, room) or 1
        fitted.append(replace(stage, micro_batch_size=rows))
    data.timeline = replace(data.timeline, stages=fitted)


def _least_memory(trainer: Trainer) -> float:
    """Return the bytes of the smallest device, so that every rank makes the same choice.

    The free memory could differ when the run resumes, and with it the rounding and the dropout.
    """
    device = trainer.strategy.root_device
    if device.type == "cuda":
        mine: float = torch.cuda.get_device_properties(device).total_memory
    else:
        mine = hardware.host_memory() / trainer.num_devices
    least = torch.tensor(float(mine), device=device)
    if dist.is_initialized():
        dist.all_reduce(least, dist.ReduceOp.MIN)
    return least.item()


def _layout(trainer: Trainer) -> Layout:
    strategy, name, reshards = trainer.strategy, "ddp" if trainer.world_size > 1 else "single", None
    if isinstance(strategy, FSDP2Strategy):
        name = "fsdp_hybrid" if strategy.hybrid else "fsdp"
        reshards = strategy.reshard_after_forward
    devices, nodes = trainer.num_devices, trainer.num_nodes
    return Layout(strategy.root_device.type, name, devices, nodes, str(trainer.precision), reshards)
