"""Which parameters an optimizer treats alike."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import nn

ParameterGroups = Iterable[dict[str, Any]]


class HasRoles(Protocol):
    def parameter_roles(self) -> dict[str, list[nn.Parameter]]: ...

    def finer_role(self, parameter: nn.Parameter) -> str: ...


def parameter_groups(model: HasRoles) -> list[dict[str, Any]]:
    """A group for each of the model's roles, with its `name`. Any torch optimizer accepts them.

    Frozen parameters are left out, so a group may be empty.
    The group `other` also has `roles`: `embedding`, `head` or `gain` for each of its parameters.
    """
    roles = {
        role: [weight for weight in weights if weight.requires_grad]
        for role, weights in model.parameter_roles().items()
    }
    extras: dict[str, dict[str, Any]] = {
        "other": {"roles": [model.finer_role(weight) for weight in roles["other"]]},
        "no_decay": {"weight_decay": 0.0},
    }
    return [
        {"name": role, "params": params, **extras.get(role, {})} for role, params in roles.items()
    ]
