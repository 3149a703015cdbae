"""Nested settings as flat keys. The process that sends to MLflow uses it, so it stays light."""

import re
from collections.abc import Mapping
from typing import Any


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give nested settings the keys that are typed as flags, such as `model.optimizer.lr`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = re.sub(r"\.(class_path|init_args)(?=\.|$)", "", f"{prefix}{name}")
        if isinstance(value, dict):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat
