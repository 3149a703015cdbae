"""Which parameters an optimizer treats alike."""

from collections.abc import Iterable
from typing import Any

from torch import nn

ParameterGroups = Iterable[dict[str, Any]]


def parameter_groups(model: nn.Module, head: nn.Module) -> list[dict[str, Any]]:
    """Groups that any torch optimizer accepts, each with a `name`.

    `hidden` has the matrices inside the layers, which Muon orthogonalises. `other` has the
    embedding, the head and the convolution filters. `no_decay` has the norms and biases.
    """
    groups: dict[str, list[nn.Parameter]] = {"hidden": [], "other": [], "no_decay": []}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if parameter.ndim < 2:
            groups["no_decay"].append(parameter)
        elif isinstance(owner, nn.Linear) and owner is not head:
            groups["hidden"].append(parameter)
        else:
            groups["other"].append(parameter)
    return [
        {"name": "hidden", "params": groups["hidden"]},
        {"name": "other", "params": groups["other"]},
        {"name": "no_decay", "params": groups["no_decay"], "weight_decay": 0.0},
    ]
