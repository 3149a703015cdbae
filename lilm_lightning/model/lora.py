"""Training part of a model: freezing weights, and low-rank adapters (LoRA, Hu et al., 2021).

An adapted matrix W stays frozen, and acts as W + alpha / rank * B A. B starts at zero, so the model
starts as it was. A and B are parameters beside W, which keeps its name.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Projection, project

_EXAMPLES = 12


class AdaptedLinear(nn.Linear):
    """A linear layer with an adapter."""

    lora_a: nn.Parameter
    lora_b: nn.Parameter
    scale: float

    def forward(self, x: Tensor) -> Tensor:
        # Never through B A itself, whose gradient would cost as much as that of W.
        change = F.linear(F.linear(x, self.lora_a) * self.scale, self.lora_b)
        out = project(x, self.weight) if self.bias is None else super().forward(x)
        return out + change


def freeze_all_but(model: nn.Module, patterns: Sequence[str]) -> None:
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    trained = _matching(names, patterns, "model.train_only")
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)


def add_adapters(
    layers: nn.Module, rank: int, alpha: float | None = None, targets: Sequence[str] | None = None
) -> None:
    """Give the frozen matrices in a model's `layers` adapters, which have no values yet."""
    alpha = rank if alpha is None else alpha
    if rank < 1 or not 0 < alpha < math.inf:
        raise ValueError(f"lora has rank {rank} and alpha {alpha}, but both must be above 0.")
    # With any other `forward`, a layer might compute something else once it is merged.
    linears = {
        f"{path}.weight": module
        for path, module in layers.named_modules(prefix="layers")
        if type(module).forward in (nn.Linear.forward, Projection.forward)
    }
    chosen = _matching(linears, targets or ["*"], "model.lora.targets")
    frozen = [linears[name] for name in chosen if not linears[name].weight.requires_grad]
    if not frozen:
        raise ValueError(
            "train_only trains every matrix that lora would adapt.\nNarrow it, or drop lora."
        )
    for linear in frozen:
        _adapt(linear, rank, alpha / rank)


def _adapt(linear: nn.Module, rank: int, scale: float) -> None:
    """Change the layer in place, as its owner may hold it under two names."""
    weight = linear.get_parameter("weight")
    # A class and not a hook, since torch.compile tells layers apart only by the former.
    linear.__class__ = AdaptedLinear
    assert isinstance(linear, AdaptedLinear)
    linear.lora_a = nn.Parameter(weight.new_empty(rank, weight.size(1)))
    linear.lora_b = nn.Parameter(weight.new_empty(weight.size(0), rank))
    linear.scale = scale


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def adapted_layers(model: nn.Module) -> dict[str, AdaptedLinear]:
    """Give the layers that have an adapter, by every path that a state_dict has for them."""
    modules = model.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if isinstance(module, AdaptedLinear)}


def initial_adapters(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Draw the adapters' part of a state_dict, whole and on the CPU. A starts as nn.Linear does."""
    generator = torch.Generator().manual_seed(seed)
    for path, layer in adapted_layers(model).items():
        a = torch.empty(layer.lora_a.shape, device="cpu", dtype=torch.float32)
        bound = 1 / math.sqrt(layer.in_features)
        yield f"{path}.lora_a", a.uniform_(-bound, bound, generator=generator)
        yield f"{path}.lora_b", a.new_zeros(layer.lora_b.shape)


def _matching(names: Collection[str], patterns: Sequence[str], setting: str) -> set[str]:
    """Pick the names of which a pattern matches whole parts: `layers.2` is not in `layers.20`."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            # One of each kind, and the last two, which are outside the layers.
            kinds = {re.sub(r"\.\d+", "", name): name for name in names}
            examples = [name.removesuffix(".weight") for name in kinds.values()]
            if len(examples) > _EXAMPLES:
                examples = examples[: _EXAMPLES - 2] + examples[-2:]
            raise ValueError(
                f"{setting} has {pattern!r}, which matches nothing.\n"
                f"Give whole parts of a name, with * for any text. Some names are:\n"
                f"{', '.join(examples)}"
            )
        found |= matches
    return found
