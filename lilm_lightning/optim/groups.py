"""Which parameters an optimizer treats alike."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import nn

ParameterGroups = Iterable[dict[str, Any]]


class HasRoles(Protocol):
    def parameter_roles(self) -> dict[str, list[nn.Parameter]]: ...


def parameter_groups(model: HasRoles, head: nn.Module | None = None) -> list[dict[str, Any]]:
    """A group for each of the model's roles, with its `name`. Any torch optimizer accepts them.

    The weights of `head` are kept out of `hidden`, as those of the model's own head always are.
    """
    roles, apart = model.parameter_roles(), set(head.parameters() if head else ())
    roles["other"] += [weight for weight in roles["hidden"] if weight in apart]
    roles["hidden"] = [weight for weight in roles["hidden"] if weight not in apart]
    return [
        {"name": role, "params": params, **({"weight_decay": 0.0} if role == "no_decay" else {})}
        for role, params in roles.items()
    ]
