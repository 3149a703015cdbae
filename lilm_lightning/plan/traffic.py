"""The bytes that the ranks exchange in a step, and how much that slows the step.

Collectives go round a ring at the full bandwidth, with no latency. They can hide behind the
computation of one micro-batch at best.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lilm_lightning.model import LilmModel
from lilm_lightning.optim.adamw import by_shape
from lilm_lightning.plan.activations import value_bytes
from lilm_lightning.plan.devices import Layout, Speed
from lilm_lightning.training.strategies import frees_weights, rounded_by_autocast

_TOLERABLE_SLOWDOWN = 1.1


@dataclass(frozen=True)
class Traffic:
    """All of a step's collectives of one kind."""

    #: all_reduce, reduce_scatter, all_gather or all_to_all.
    kind: str
    #: Bytes of the whole tensors: what an all_gather gives, or what the others take.
    size: int
    ranks: int
    crosses_nodes: bool

    @property
    def sent(self) -> float:
        """Bytes that each rank sends, and receives, in a ring."""
        passes = 2 if self.kind == "all_reduce" else 1
        return passes * self.size * (self.ranks - 1) / self.ranks


def step_traffic(
    model: LilmModel, layout: Layout, accumulation: int, muon_bytes: int
) -> list[Traffic]:
    """The collectives of one step, but for the few numbers of the loss and the metrics.

    `muon_bytes` is the size of a number in Muon's iteration, or 0 for another optimizer.
    """
    strategy, precision = layout.strategy, layout.precision
    is_fsdp = strategy in ("fsdp", "fsdp_hybrid")
    ranks = layout.shards if is_fsdp else layout.world_size
    width = value_bytes(precision)[0]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    sizes = dict.fromkeys(("all_reduce", "reduce_scatter", "all_gather", "all_to_all"), 0)

    def padded(weights: Iterable[Tensor]) -> int:
        return sum(math.ceil(len(w) / ranks) * ranks * (w.numel() // len(w)) for w in weights)

    if is_fsdp:
        is_mixed = precision == "bf16-mixed"
        halved = set(rounded_by_autocast(model) if is_mixed else [])
        gathered: list[Tensor] = list(model.parameters())
        if frees := frees_weights(layout.reshard_after_forward, accumulation):
            # The backward pass gathers each layer that it reaches, and the next ahead of time.
            in_blocks = model.layers[max(model.frozen_depth - 1, 0) :].parameters()
            gathered += [weight for weight in in_blocks if weight in halved or not is_mixed]
        once = sum(padded([weight]) * (2 if weight in halved else width) for weight in gathered)
        sizes["all_gather"] = once * (accumulation if frees else 1)
        sizes["reduce_scatter"] = padded(trained) * width
    else:
        sizes["all_reduce"] = sum(weight.numel() for weight in trained) * width
    # Muon exchanges nothing for a stack of experts.
    matrices = [w for w in model.parameter_roles()["hidden"] if w.requires_grad and w.ndim == 2]
    for alike in by_shape(matrices):
        share = math.ceil(len(alike) / ranks) * padded(alike[:1]) * muon_bytes
        sizes["all_to_all"] += share * (2 if is_fsdp else 1)
        sizes["all_gather"] += 0 if is_fsdp else padded(alike) * muon_bytes

    traffic = [Traffic(kind, size, ranks, ranks > layout.devices) for kind, size in sizes.items()]
    if strategy == "fsdp_hybrid":
        traffic.append(Traffic("all_reduce", sizes["reduce_scatter"] // ranks, layout.nodes, True))
    return [entry for entry in traffic if entry.size and entry.ranks > 1]


@dataclass(frozen=True)
class Communication:
    """The time that one step's collectives take."""

    #: What a device sends to the others of its machine, and a machine to other machines.
    device_bytes: int
    node_bytes: int
    seconds: float
    #: The step's time, as a multiple of what its computation takes.
    slowdown: float
    limits: bool
    #: Whether the network between the machines is the slower part, or the links within one.
    is_between_nodes: bool
    #: The speed of that part at which the collectives would be hidden.
    needed_gbps: float


def communication(
    traffic: list[Traffic], layout: Layout, speed: Speed, step_seconds: float, accumulation: int
) -> Communication | None:
    if not traffic:
        return None
    within = between = 0.0
    for entry in traffic:
        neighbours = entry.ranks // layout.nodes if entry.crosses_nodes else entry.ranks
        if entry.kind == "all_to_all":
            within += entry.size * (neighbours - 1) / entry.ranks
            between += layout.devices * entry.size * (entry.ranks - neighbours) / entry.ranks
        else:  # A ring leaves each machine once, and a machine may have a part in several.
            within += entry.sent if neighbours > 1 else 0
            between += entry.sent * layout.devices / neighbours if entry.crosses_nodes else 0
    times = 8e-9 * within / speed.link_gbps, 8e-9 * between / speed.network_gbps
    # Gradients are sent only during the last micro-batch.
    hidden = step_seconds / accumulation
    slowdown = 1 + max(max(times) - hidden, 0) / step_seconds
    is_between = times[1] > times[0]
    return Communication(
        device_bytes=round(within),
        node_bytes=round(between),
        seconds=max(times),
        slowdown=slowdown,
        limits=slowdown > _TOLERABLE_SLOWDOWN,
        is_between_nodes=is_between,
        needed_gbps=8e-9 * (between if is_between else within) / hidden,
    )
