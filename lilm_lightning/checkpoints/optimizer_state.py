"""Optimizer state keyed by parameter name, which means the same under every strategy."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lilm_lightning.optim.shards import shard_like


def class_name(optimizer: Optimizer) -> str:
    # Not the module, so that stored checkpoints survive a move of the class.
    kind = type(optimizer)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _named(optimizer: Optimizer, model: nn.Module) -> list[tuple[str, Tensor]]:
    names = {param: name for name, param in model.named_parameters()}
    return [(names[param], param) for group in optimizer.param_groups for param in group["params"]]


def by_name(
    indexed: dict[str, Any], optimizer: Optimizer, model: nn.Module, settings: list[dict[str, Any]]
) -> dict[str, Any]:
    """What a checkpoint keeps of an optimizer's `state_dict()`.

    `settings` are the groups as they were built. Those are left out, so that a resumed run obeys
    its own. Entries that the optimizer has changed since then are state, and are kept.
    """
    named = _named(optimizer, model)
    return {
        "class": class_name(optimizer),
        "state": {named[index][0]: state for index, state in indexed["state"].items()},
        "groups": [
            {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr") and value is not built.get(key)
            }
            for group, built in zip(optimizer.param_groups, settings, strict=True)
        ],
    }


def restore(saved: dict[str, Any], optimizer: Optimizer, model: nn.Module) -> None:
    def placed(value: Any, param: Tensor) -> Any:
        if not isinstance(value, Tensor):
            return value
        # Cloned, so that nothing keeps the checkpoint file mapped.
        return (shard_like(value, param) if value.shape == param.shape else value).clone()

    state = {
        index: {key: placed(value, param) for key, value in saved["state"][name].items()}
        for index, (name, param) in enumerate(_named(optimizer, model))
        if name in saved["state"]
    }
    groups = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    for group, built, changed in zip(optimizer.param_groups, groups, saved["groups"], strict=True):
        group.update(built | changed)
