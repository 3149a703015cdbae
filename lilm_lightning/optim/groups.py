"""Which parameters an optimizer treats alike."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import nn

ParameterGroups = Iterable[dict[str, Any]]


class HasRoles(Protocol):
    def parameter_roles(self) -> dict[str, list[nn.Parameter]]: ...


def parameter_groups(model: HasRoles) -> list[dict[str, Any]]:
    """A group for each of the model's roles, with its `name`. Any torch optimizer accepts them."""
    return [
        {"name": role, "params": params, **({"weight_decay": 0.0} if role == "no_decay" else {})}
        for role, params in model.parameter_roles().items()
    ]
