"""A saved config can name any class. It is imported only if the user has named it too."""

from collections.abc import Collection
from typing import Any

from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.model.user_mixers import is_imported


def mixer_paths(layer_types: Any) -> set[str]:
    entries = layer_types if isinstance(layer_types, list | tuple) else [layer_types]
    kinds = (entry.get("class_path") if isinstance(entry, dict) else entry for entry in entries)
    return {kind for kind in kinds if isinstance(kind, str) and "." in kind}


def require_named(layer_types: Any, named: Collection[str], advice: str = "") -> None:
    paths = sorted(path for path in mixer_paths(layer_types) if path not in named)
    if paths := [printable(path) for path in paths if not is_imported(path)]:
        flags = " ".join(f"--mixer {path}" for path in paths)
        raise UserError(
            f"Cannot build the model: its layer_types has {', '.join(paths)}. That may be "
            f"someone else's choice, so it is not imported unasked.\nIf you trust it, "
            f"{advice or f'add {flags}'}"
        )
