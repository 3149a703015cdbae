"""A run's nested settings as flat keys."""

from typing import Any


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Keys as they are typed on the command line, such as `model.optimizer.lr`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "class_path":
            flat[prefix.removesuffix(".")] = value
        elif key == "init_args" and isinstance(value, dict):
            flat |= flatten(value, prefix)
        elif isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
