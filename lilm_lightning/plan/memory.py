"""The most memory that one device holds during training."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from lilm_lightning.optim import Muon, parameter_groups
from lilm_lightning.plan.activations import pass_bytes, weight_bytes
from lilm_lightning.training import LilmModule, loss

# Python, the libraries and their buffers, as measured on Linux; and a guess at CUDA's context.
_RUNTIME_BYTES = {"cpu": 0.45e9, "cuda": 1e9}
_COMPILER_BYTES_ON_CPU = 0.15e9
# Freed blocks that the allocator cannot use again, as a share of what a pass holds.
_FRAGMENTATION = {"cpu": 0.2, "cuda": 0.1}
# Muon's directions, their stack, the iterate and its successor, and the Gram matrices.
_COPIES_IN_MUON = 5


@dataclass(frozen=True)
class Layout:
    """Where an experiment runs."""

    accelerator: str
    strategy: str
    devices: int
    nodes: int
    precision: str

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def shards(self) -> int:
        return {"fsdp": self.world_size, "fsdp_hybrid": self.devices}.get(self.strategy, 1)


def state_values(module: LilmModule) -> int:
    """The numbers that the optimizer keeps, found by having it step on tiny weights."""
    groups = parameter_groups(module.model, module.model.head)
    sizes = [_count(group["params"]) for group in groups]
    for group in groups:
        weight = nn.Parameter(torch.ones(8, 8))
        weight.grad = torch.ones_like(weight)
        group["params"] = [weight]
    weights = [group["params"][0] for group in groups]
    optimizer = module.make_optimizer(groups)
    optimizer.step(lambda: 0.0)
    return sum(
        size
        for weight, size in zip(weights, sizes, strict=True)
        for state in optimizer.state[weight].values()
        if isinstance(state, torch.Tensor) and state.shape == weight.shape
    )


def memory_by_part(
    module: LilmModule, layout: Layout, micro_batch: tuple[int, int], accumulation: int
) -> dict[str, int]:
    """Bytes at the moment of the peak."""
    width, kind = weight_bytes(layout.precision), "cpu" if layout.accelerator == "cpu" else "cuda"
    weights = width * _count(list(module.parameters()))
    parts = {
        "weights": weights / layout.shards,
        "gradients": weights / layout.shards,
        "optimizer": width * state_values(module) / layout.shards,
    }
    if layout.shards > 1:
        parts["gathered layers"] = width * _gathered_values(module, accumulation)
    working = pass_bytes(
        module.config, micro_batch, layout.precision, is_cpu=kind == "cpu", compiles=module.compiles
    )
    if kind == "cuda":
        working += _larger_loss_chunk(micro_batch[0] * micro_batch[1] * module.config.vocab_size)
    if accumulation == 1 and layout.strategy != "ddp":  # DDP keeps them in its buckets.
        working -= round(parts["gradients"])  # They arrive only as the activations go.
    parts["activations"] = max(working, _muon_bytes(module, kind)) * (1 + _FRAGMENTATION[kind])
    parts["runtime"] = _RUNTIME_BYTES[kind]
    if kind == "cpu" and module.compiles:
        parts["runtime"] += _COMPILER_BYTES_ON_CPU
    return {name: round(size) for name, size in parts.items()}


def _count(parameters: list[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _gathered_values(module: LilmModule, accumulation: int) -> int:
    """What FSDP holds whole: the embedding and the head, a layer and the next, and gradients."""
    layers = [_count(list(layer.parameters())) for layer in module.model.layers]
    total = _count(list(module.parameters()))
    at_once = total - sum(layers) + 2 * max(layers)
    # Gradients are reduced only after the last micro-batch, and are whole until then.
    gradients = total if accumulation > 1 else at_once
    # Weights and gradients each pass through a buffer of their own size.
    return at_once + gradients + 2 * at_once


def _larger_loss_chunk(logits: int) -> int:
    """The pass is traced for a CPU. A logit takes two bytes, and four in each of two copies."""
    return 10 * (min(logits, loss.GPU_CHUNK_LOGITS) - min(logits, loss.CPU_CHUNK_LOGITS))


def _muon_bytes(module: LilmModule, kind: str) -> int:
    """Muon works on all matrices of one shape at once, and on each device they are whole."""
    groups = parameter_groups(module.model, module.model.head)
    if not isinstance(module.make_optimizer(groups), Muon):
        return 0
    shapes = Counter(parameter.shape for parameter in groups[0]["params"])
    largest = max(shape.numel() * count for shape, count in shapes.items())
    return int(_COPIES_IN_MUON * largest * (4 if kind == "cpu" else 2))
