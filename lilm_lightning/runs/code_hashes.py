"""The hashes by which the source of users' classes counts toward an experiment."""

from collections.abc import Iterable, Mapping
from typing import Any

from lilm_lightning.config.layers import class_paths
from lilm_lightning.model.user_mixers import layer_class
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.user_code import source_hash


def code_hashes(settings: Mapping[str, Any], stored: Iterable[RunFacts] = ()) -> dict[str, str]:
    """A hash for each setting that names a class of the user's. This imports those classes.

    Args:
        settings: An experiment's whole settings.
        stored: The runs that it may be the same as. Where one has the older kind of hash and
            that still fits the source, the value is kept, so that the run keeps its identity.
    """
    codes = [facts.code for facts in stored]
    hashes = {}
    for key, classes in _classes_by_setting(settings).items():
        if current := source_hash(classes):
            hashes[key] = _as_stored(current, {code[key] for code in codes if key in code}, classes)
    return hashes


def has_edited_layers(config: Mapping[str, Any], facts: RunFacts) -> bool:
    """Whether the source of a trained model's layers differs from what its run recorded."""
    now = code_hashes({"model": {"config": config}}, [facts])
    return any(facts.code.get(key, value) != value for key, value in now.items())


def _as_stored(current: str, earlier: set[str], classes: list[type | str]) -> str:
    if not earlier - {current}:
        return current
    from lilm_lightning.runs.migrate_user_code import statement_hash

    older = statement_hash(classes)
    return older if older in earlier else current


def _classes_by_setting(settings: Mapping[str, Any]) -> dict[str, list[type | str]]:
    model, stages = settings["model"], settings.get("stages") or {}
    named = {
        "model.optimizer": model.get("optimizer"),
        "model.schedule": model.get("schedule"),
        "model.objective": model.get("objective"),
        "trainer.callbacks": settings.get("trainer", {}).get("callbacks"),
        "stages": [stage.get("model.schedule") for stage in stages.values()],
    }
    for name, stage in stages.items():
        named[f"stages.{name}.model.objective"] = stage.get("model.objective")
    classes: dict[str, list[type | str]] = {
        key: list(class_paths(value)) for key, value in named.items()
    }
    for key in ("layer_types", "feed_forward"):
        value = model["config"].get(key) or []
        entries = value if isinstance(value, list) else [value]
        names = [entry if isinstance(entry, str) else entry["class_path"] for entry in entries]
        classes[f"model.config.{key}"] = [name for name in names if "." in name]
        if key == "layer_types":  # A user's Block may also go by a short name.
            classes[f"model.config.{key}"] += [layer_class(n) for n in names if "." not in n]
    return classes
