"""Which parameters an optimizer treats alike."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import nn

ParameterGroups = Iterable[dict[str, Any]]


class HasRoles(Protocol):
    def parameter_roles(self) -> dict[str, list[nn.Parameter]]: ...

    def finer_role(self, parameter: nn.Parameter) -> str: ...


def parameter_groups(model: HasRoles, head: nn.Module | None = None) -> list[dict[str, Any]]:
    """A group for each of the model's roles, with its `name`. Any torch optimizer accepts them.

    The weights of `head` are kept out of `hidden`, as those of the model's own head always are.
    The group `other` also has `roles`: `embedding`, `head` or `gain` for each of its parameters.
    """
    roles, apart = model.parameter_roles(), set(head.parameters() if head else ())
    roles["other"] += [weight for weight in roles["hidden"] if weight in apart]
    roles["hidden"] = [weight for weight in roles["hidden"] if weight not in apart]
    extras: dict[str, dict[str, Any]] = {
        "other": {"roles": ["head" if w in apart else model.finer_role(w) for w in roles["other"]]},
        "no_decay": {"weight_decay": 0.0},
    }
    return [
        {"name": role, "params": params, **extras.get(role, {})} for role, params in roles.items()
    ]
