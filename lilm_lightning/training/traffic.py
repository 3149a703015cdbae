"""What the ranks send to one another in a step, worked out without any of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lilm_lightning.model import LilmModel
from lilm_lightning.optim.adamw import by_shape
from lilm_lightning.training.strategies import frees_weights, rounded_by_autocast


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
    model: LilmModel,
    *,
    strategy: str,
    devices: int,
    nodes: int,
    accumulation: int,
    precision: str,
    muon_bytes: int = 0,
    reshard_after_forward: bool | None = None,
) -> list[Traffic]:
    """Leaves out the few numbers that carry the loss and the metrics.

    Args:
        model: It may be on the meta device.
        strategy: fsdp or fsdp_hybrid. Any other counts as ddp.
        devices: On each node.
        nodes: Machines.
        accumulation: Micro-batches in a step, on each rank.
        precision: As Lightning names it.
        muon_bytes: The size of a number in Muon's iteration: 2 on a GPU with bf16, and 4
            elsewhere. 0 for any other optimizer.
        reshard_after_forward: As FSDP2Strategy takes it.
    """
    is_fsdp = strategy in ("fsdp", "fsdp_hybrid")
    ranks = devices if strategy == "fsdp_hybrid" else devices * nodes
    width = int(precision.removeprefix("bf")[:2]) // 8 if precision.endswith("true") else 4
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    sizes = dict.fromkeys(("all_reduce", "reduce_scatter", "all_gather", "all_to_all"), 0)

    def padded(weights: Iterable[Tensor]) -> int:
        return sum(math.ceil(len(w) / ranks) * ranks * (w.numel() // len(w)) for w in weights)

    if is_fsdp:
        is_mixed = precision == "bf16-mixed"
        halved = set(rounded_by_autocast(model) if is_mixed else [])
        gathered: list[Tensor] = list(model.parameters())
        if frees := frees_weights(reshard_after_forward, accumulation):
            in_blocks = (weight for block in model.blocks for weight in block.parameters())
            gathered += [weight for weight in in_blocks if weight in halved or not is_mixed]
        once = sum(padded([weight]) * (2 if weight in halved else width) for weight in gathered)
        sizes["all_gather"] = once * (accumulation if frees else 1)
        sizes["reduce_scatter"] = padded(trained) * width
    else:
        sizes["all_reduce"] = sum(weight.numel() for weight in trained) * width
    for alike in by_shape([w for w in model.parameter_roles()["hidden"] if w.requires_grad]):
        share = math.ceil(len(alike) / ranks) * padded(alike[:1]) * muon_bytes
        sizes["all_to_all"] += share * (2 if is_fsdp else 1)
        sizes["all_gather"] += 0 if is_fsdp else padded(alike) * muon_bytes

    traffic = [Traffic(kind, size, ranks, ranks > devices) for kind, size in sizes.items()]
    if strategy == "fsdp_hybrid":
        traffic.append(Traffic("all_reduce", sizes["reduce_scatter"] // ranks, nodes, True))
    return [entry for entry in traffic if entry.size and entry.ranks > 1]
