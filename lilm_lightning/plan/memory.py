"""The most memory that one device holds during training."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import nn

from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.model import LilmModel
from lilm_lightning.model.lora import adapted_layers
from lilm_lightning.objectives import Objective
from lilm_lightning.objectives.frozen import frozen_of
from lilm_lightning.optim import AdamW, Muon, parameter_groups
from lilm_lightning.optim.adamw import by_shape
from lilm_lightning.optim.averaged_weights import AveragedWeights
from lilm_lightning.plan.activations import pass_bytes, value_bytes
from lilm_lightning.plan.devices import Layout
from lilm_lightning.training import LilmModule
from lilm_lightning.training.optimizer_check import check_optimizer
from lilm_lightning.training.strategies import frees_weights

# Python, the libraries and their buffers, as measured on Linux; and a guess at CUDA's context.
_RUNTIME_BYTES = {"cpu": 0.55e9, "cuda": 1e9}
_COMPILER_BYTES_ON_CPU = 0.15e9
# Freed blocks that the allocator cannot use again, as a share of what a pass holds.
_FRAGMENTATION = {"cpu": 0.2, "cuda": 0.1}
# A CPU run never gives memory back, and its heap comes to hold holes of its largest blocks.
_HOLES = {"cpu": 3, "cuda": 0}
# Muon's directions, their stack, the iterate and its successor, and the Gram matrices.
_COPIES_IN_MUON = 5


class Memory:
    """The estimate for one module on one layout. `isolating` stages keep documents apart."""

    def __init__(
        self,
        module: LilmModule,
        layout: Layout,
        *,
        saves: bool,
        isolating: Collection[str] = (),
        objectives: Collection[Objective] = (),
    ) -> None:
        self._isolating = isolating
        self._module, self._layout, self._saves = module, layout, saves
        self._kind = "cpu" if layout.accelerator == "cpu" else "cuda"
        self._width = value_bytes(layout.precision)[0]
        self._weights = _count(module.parameters())
        self._trained = module.model.count_trained()
        optimizer = module.make_optimizer(parameter_groups(module.model))
        if not isinstance(optimizer, AdamW | Muon):
            check_optimizer(
                module.make_optimizer, parameter_groups(module.model), torch.device("cpu")
            )
        #: A step that logs copies the weights to measure their update. Ours take a shape at a time.
        self._copied = self._trained
        if isinstance(optimizer, AdamW):
            groups = (group["params"] for group in optimizer.param_groups)
            self._copied = max(_count(alike) for group in groups for alike in by_shape(group))
        self._state = _state_values(module)
        #: The size of a number in Muon's iteration, or 0 for another optimizer.
        self.muon_bytes = (4 if self._kind == "cpu" else 2) if isinstance(optimizer, Muon) else 0
        # A checkpoint has a matrix with an adapter twice: merged, and as it was.
        twice = _count(layer.weight for layer in adapted_layers(module.model).values())
        self.saved_bytes = self._width * (self._weights + twice + self._state)
        references = [
            sum(frozen.name is None for frozen in frozen_of(objective).values())
            for objective in objectives
        ]
        self.saved_bytes += max(references, default=0) * self._frozen_bytes(module.model)
        self._merged_bytes = self._width * twice if saves and layout.shards == 1 else 0

    def by_part(self, stage: Stage) -> dict[str, int]:
        """Bytes at the moment of the peak, and their total."""
        module, layout, is_cpu = self._module, self._layout, self._kind == "cpu"
        rows = stage.micro_batches(layout.world_size)
        share = self._width / layout.shards
        parts = {
            "weights": share * self._weights,
            "gradients": share * self._trained,
            "optimizer": share * self._state,
        }
        if layout.shards > 1:
            parts["gathered layers"] = self._gathered_bytes(len(rows))
        for name, frozen in frozen_of(module.objective_of(stage)).items():
            parts[name] = self._frozen_bytes(frozen.empty(module.config))
        if stage.reads == "prompts":
            parts["copy to sample from"] = self._frozen_bytes(module.model)
        in_pass = pass_bytes(
            module.model,
            replace(module.config, **stage.model),
            (rows[0], stage.seq_len),
            layout,
            compiles=module.compiles,
            isolates=stage.name in self._isolating,
        )
        # The gradients arrive only as the activations go, unless DDP keeps them in its buckets.
        is_early = len(rows) > 1 or layout.strategy == "ddp"
        at_first = in_pass.peak - (0 if is_early else parts["gradients"])
        update = self._update_bytes()
        parts["activations"] = max(at_first, in_pass.end, update, self._merged_bytes)
        parts["freed blocks"] = _FRAGMENTATION[self._kind] * max(in_pass.peak, update)
        parts["freed blocks"] += _HOLES[self._kind] * in_pass.largest_block
        if is_cpu and self._saves:
            parts["checkpoint copy"] = self.saved_bytes
        parts["runtime"] = _RUNTIME_BYTES[self._kind]
        if is_cpu and module.compiles:
            parts["runtime"] += _COMPILER_BYTES_ON_CPU
        sizes = {name: round(size) for name, size in parts.items()}
        return sizes | {"total": sum(sizes.values())}

    def largest_micro_batch(self, stage: Stage, room: float) -> int | None:
        """The most rows, below the stage's own, that fit in `room`. None if not even one does."""

        def with_rows(rows: int) -> Stage:
            return replace(stage, micro_batch_size=rows)

        smaller = range(1, stage.micro_batches(self._layout.world_size)[0])
        rows = bisect_right(smaller, room, key=lambda n: self.by_part(with_rows(n))["total"])
        return with_rows(rows).micro_batches(self._layout.world_size)[0] if rows else None

    def _frozen_bytes(self, model: LilmModel) -> int:
        """What a frozen model takes on every device. Autocast's type holds its layers' matrices."""
        hidden = _count(model.parameter_roles()["hidden"])
        rounded = 2 if "16-mixed" in self._layout.precision else 4
        return 4 * _count(model.parameters()) - (4 - rounded) * hidden

    def _gathered_bytes(self, accumulation: int) -> int:
        """What FSDP holds whole: the embedding, the head, two layers, and their gradients."""
        layers = [_count(block.parameters()) for block in self._module.model.blocks]
        at_once = self._weights - sum(layers) + min(2 * max(layers), sum(layers))
        frees = frees_weights(self._layout.reshard_after_forward, accumulation)
        weights = (at_once if frees else self._weights) * value_bytes(self._layout.precision)[1]
        # Gradients are reduced only after the last micro-batch, and are whole until then.
        trained_at_once = min(at_once, self._trained)
        gradients = self._trained if accumulation > 1 else trained_at_once
        # Weights and gradients each pass through a buffer of their own size.
        return weights + self._width * (gradients + at_once + trained_at_once)

    def _update_bytes(self) -> float:
        """What an optimizer step needs. Muon takes a device's matrices of one shape at once."""
        hidden = self._module.model.parameter_roles()["hidden"]
        shapes = Counter(weight.shape for weight in hidden if weight.requires_grad)
        shares = (shape.numel() * math.ceil(n / self._layout.shards) for shape, n in shapes.items())
        copied = self._copied * self._width / self._layout.shards
        return copied + _COPIES_IN_MUON * max(shares, default=0) * self.muon_bytes


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _state_values(module: LilmModule) -> int:
    """The numbers that the optimizer keeps, found by having it step on tiny weights."""
    groups = parameter_groups(module.model)
    sizes = [_count(group["params"]) for group in groups]
    weights = [nn.Parameter(torch.ones(8, 8)) for _ in groups]
    for group, weight in zip(groups, weights, strict=True):
        weight.grad, group["params"] = torch.ones_like(weight), [weight]
    optimizer = module.make_optimizer(groups)
    AveragedWeights(optimizer)  # A schedule-free one steps only in its training mode.
    optimizer.step(lambda: 0.0)
    return sum(
        size
        for weight, size in zip(weights, sizes, strict=True)
        for state in optimizer.state[weight].values()
        if isinstance(state, torch.Tensor) and state.shape == weight.shape
    )
