"""How long a step's collectives take, and how much of that the computation cannot hide."""

from dataclasses import dataclass

from lilm_lightning.plan.devices import Layout, Speed
from lilm_lightning.training.traffic import Traffic

_TOLERABLE_SLOWDOWN = 1.1


@dataclass(frozen=True)
class Communication:
    """Of one step."""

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
) -> Communication:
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
