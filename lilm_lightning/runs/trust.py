"""Which stored classes may be imported: those of the user's own run, and those that they name.

A checkpoint can name any class, and importing a file runs it. A run is the user's own if `fit`
left a mark for its id and its settings in their state folder, where a download cannot put one.
The code that a run keeps has a mark of its own, since whoever holds the record can edit it.
"""

import copy
import json
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
from torch import nn

from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.redaction import redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder


def mark_as_own(run_id: str, settings: dict[str, Any]) -> None:
    """Note that the user trains this run with these settings, as its checkpoints store them."""
    mark = _mark(run_id, settings)
    with suppress(OSError):  # Without a writable home folder, they have to name their classes.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def mark_recipe_as_own(run_id: str, settings: dict[str, Any], code: dict[str, bytes]) -> None:
    """Note that the user runs this code with these settings, as the run's record has both."""
    mark_as_own(_with_code(run_id, code), settings)


def is_own_recipe(run_id: str, settings: dict[str, Any], code: dict[str, bytes]) -> bool:
    """Whether the user ran this very code with these settings, wherever the record now lies."""
    with suppress(OSError):
        return _mark(_with_code(run_id, code), settings).exists()
    return False


def _with_code(run_id: str, code: dict[str, bytes]) -> str:
    return digest(run_id, {name: content.hex() for name, content in code.items()})


def is_own(run: RunFolder | None, settings: dict[str, Any], facts: RunFacts) -> bool:
    """Whether the user chose these stored settings. A file outside a run folder never counts."""
    if run is None:
        return False
    with suppress(OSError):
        if _mark(run.info().id, settings).exists():
            return True
    if "signature" not in facts.owner:
        return False
    from lilm_lightning.runs.migrate_user_code import is_signed_here

    return is_signed_here(_as_json(settings), facts.owner["signature"])


def own_layer_classes(run: RunFolder | None, settings: dict[str, Any], facts: RunFacts) -> set[str]:
    """The class paths of the layers in these stored settings, if the run is the user's own."""
    try:
        paths = layer_classes(settings["model"]["config"])
    except (KeyError, TypeError, AttributeError):
        return set()
    return paths if paths and is_own(run, settings, facts) else set()


def layer_classes(config: Mapping[str, Any]) -> set[str]:
    """The class paths that building a model of this config would import. It may be damaged."""
    entries: list[Any] = []
    for value in (config.get("layer_types"), config.get("feed_forward")):
        entries += value if isinstance(value, list | tuple) else [value]
    names = (entry.get("class_path") if isinstance(entry, dict) else entry for entry in entries)
    return {name for name in names if isinstance(name, str) and "." in name}


def require_trusted(config: Mapping[str, Any], trusted: Collection[str], advice: str = "") -> None:
    """Refuse a model's config if it names a class that is neither trusted nor imported already."""
    unknown = sorted(layer_classes(config) - set(trusted))
    if paths := [printable(path) for path in unknown if not _is_imported(path)]:
        flags = " ".join(f"--mixer {path}" for path in paths)
        raise UserError(
            f"Cannot build the model: its config has {', '.join(paths)}. That may be "
            f"someone else's choice, so it is not imported unasked.\nIf you trust it, "
            f"{advice or f'add {flags}'}"
        )


def _is_imported(path: str) -> bool:
    """Whether the class is there without running any code."""
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return isinstance(found, type) and issubclass(found, nn.Module)


def _mark(run_id: str, settings: dict[str, Any]) -> Path:
    return platformdirs.user_state_path("lilm") / "own-runs" / digest(run_id, _as_json(settings))


def _as_json(settings: dict[str, Any]) -> str:
    stored = copy.deepcopy(redact(settings))
    stored.get("trainer", {}).pop("precision", None)  # config.yaml has the machine's choice.
    return json.dumps(stored, sort_keys=True, default=str)
