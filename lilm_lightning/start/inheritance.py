"""The settings that a checkpoint passes on to a command.

The parser imports the classes that settings name, and a checkpoint may be anyone's. So unless the
run is the user's own, only plain settings are taken, and only those classes that are lilm's or
torch's or that the user has named. `runs/trust.py` says whose a run is, and guards the layers.
"""

import copy
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import yaml

from lilm_lightning.config.layers import as_list, class_paths
from lilm_lightning.config.metrics import OUR_SCORERS
from lilm_lightning.config.settings import DEFAULT_CLASSES, FIELDS, has_role, keys_with
from lilm_lightning.config.yaml_file import load_yaml
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.redaction import without_redacted

# The keys that are taken from anyone. Their types are no classes, so the parser imports nothing.
_PLAIN_KEYS = {key for key in FIELDS if not has_role(key, "local")} - {"stages", *DEFAULT_CLASSES}
# These name classes, but only building the model imports them.
_LAYER_KEYS = ("layer_types", "feed_forward")
_TRAINER_CLASSES = ("callbacks", "logger", "plugins", "profiler")
_SHIPPED_CLASS = re.compile(
    r"(torch\.optim|lilm_lightning\.optim|lilm_lightning\.objectives(\.[a-z]\w*)?)\.[A-Z]\w*"
)


def to_score(saved: dict[str, Any], config: dict[str, Any], *, is_own: bool) -> dict[str, Any]:
    """The settings that `validate` and `test` take, given those saved and the weights' config."""
    plain, evaluate = _plain(saved), _plain_section(saved.get("evaluate", {}), "evaluate.")
    return {
        "evaluate.answers": [
            s for s in as_list(evaluate.get("answers")) if is_own or s in OUR_SCORERS
        ],
        "evaluate.max_new_tokens": evaluate.get("max_new_tokens"),
        "name": plain.get("name"),
        "seed_everything": plain.get("seed_everything", 0),
        "model.config": _plain_section(config, "model.config."),
        "data": plain["data"] | {"skip_batches": 0},
        "trainer.precision": plain["trainer"].get("precision"),
    }


def to_inspect(saved: dict[str, Any], *, is_own: bool) -> dict[str, Any]:
    """The settings that `inspect` takes, which are those that decide the batches."""
    plain = _plain(saved)
    stages = {
        name: _require_no_class(
            {key: v for key, v in stage.items() if key == "steps" or key.startswith("data.")}
        )
        for name, stage in (saved.get("stages") or {}).items()
    }
    if is_own:  # Ours say whether rows hold pairs or prompts. A user's may be gone by now.
        plain["model"] |= _shipped(saved["model"], "objective")
        for name, stage in (saved.get("stages") or {}).items():
            stages[name] |= _shipped(stage, "model.objective")
    return plain | {"stages": stages, "keep_best": None}


def _shipped(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return {key: settings[key]} if _is_allowed(settings.get(key), ()) else {}


def to_train(
    saved: dict[str, Any], given: dict[str, Any], *, is_own: bool, named: Collection[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """The settings that `fit` takes from a checkpoint, and notes on what was left out.

    Args:
        saved: The checkpoint's settings.
        given: The user's files and flags, by flat key.
        is_own: Whether the run is the user's own, so that all its classes may be imported.
        named: The class paths that `--mixer` allows.
    """
    saved = without_redacted(copy.deepcopy(saved))
    trainer = saved.get("trainer", {})
    for key in keys_with("placement"):  # A checkpoint moves between machines.
        trainer.pop(key.removeprefix("trainer."), None)
    if is_own:
        _require_no_class({"trainer.precision": trainer.get("precision")})
        return saved, []
    settings = _plain(saved) | _stages_and_model_classes(saved, given, named)
    kept, notes = _trainer_classes(trainer, given, named)
    settings["trainer"] |= kept
    if evaluate := saved.get("evaluate"):
        settings["evaluate"] = plain = _plain_section(evaluate, "evaluate.")
        scorers = [name for name in as_list(plain.get("answers")) if name not in OUR_SCORERS]
        if any(name not in named for name in scorers) or evaluate.get("include_path"):
            settings |= {"evaluate": {}, "keep_best": None}
            notes.append(
                "The checkpoint is not from a run of yours, and its `evaluate` would run code. So "
                "that and keep_best are left out. Give them again to use them."
            )
    return settings, notes


def _stages_and_model_classes(
    saved: dict[str, Any], given: dict[str, Any], named: Collection[str]
) -> dict[str, Any]:
    """Someone else's stages, optimizer, schedule and objective. An unnamed class is refused."""
    stages = saved.get("stages") or {}
    classes = {key: saved["model"].get(key.removeprefix("model.")) for key in DEFAULT_CLASSES}
    for name, stage in stages.items():
        if extra := stage.keys() - {"steps", *keys_with("stage")}:
            raise UserError(f"The checkpoint's stage {name} sets {min(extra)}, so it was altered.")
        classes |= {f"stages.{name}.{key}": stage.pop(key, None) for key in DEFAULT_CLASSES}
        _require_no_class(stage)
        _require_no_path(f"stages.{name}.model.optimizer.lr", stage.get("model.optimizer.lr"))
    settings: dict[str, Any] = {"stages": stages}
    for key, spec in classes.items():
        if _is_allowed(spec, [*named, given.get(key)]):
            settings[key] = _with_plain_arguments(key, spec, given)
        elif spec is not None and key not in given:
            path = printable(str(spec.get("class_path") if isinstance(spec, dict) else spec))
            raise UserError(
                f"The checkpoint's {key} is {path}. It is not from a run of yours, so that is not "
                f"imported unasked.\nIf you trust it, add --{key} {path}, or else name another."
            )
    return settings


def _trainer_classes(
    trainer: dict[str, Any], given: dict[str, Any], named: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """Someone else's callbacks, loggers and the like that are named, and notes on the others."""
    kept: dict[str, Any] = {"logger": False} if trainer.get("logger") is False else {}
    notes = []
    for key in _TRAINER_CLASSES:
        value = trainer.get(key)
        if value in (None, True, False, []) or f"trainer.{key}" in given:
            continue
        specs = value if isinstance(value, list) else [value]
        if all(_is_allowed(spec, named) for spec in specs):
            specs = [_with_plain_arguments(f"trainer.{key}", spec, given) for spec in specs]
            kept[key] = specs if isinstance(value, list) else specs[0]
        else:
            paths = printable(", ".join(map(str, class_paths(value))))
            notes.append(
                f"The checkpoint is not from a run of yours, so its trainer.{key} is left out: "
                f"{paths or 'a class'}. Give it again, or name each class with --mixer, to use it."
            )
    return kept, notes


def _is_allowed(spec: Any, named: Collection[Any]) -> bool:
    path = spec.get("class_path") if isinstance(spec, dict) else None
    return isinstance(path, str) and (path in named or bool(_SHIPPED_CLASS.fullmatch(path)))


def _with_plain_arguments(key: str, spec: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Someone else's class with the arguments that the user has not given, which must be plain."""
    arguments = spec.get("init_args") or {}
    arguments = {name: value for name, value in arguments.items() if f"{key}.{name}" not in given}
    for name, value in arguments.items():
        _require_no_path(f"{key}.{name}", value)
    return {"class_path": spec["class_path"], "init_args": arguments}


def _require_no_path(key: str, value: Any) -> None:
    """Refuse all but numbers and single words. For some types, the parser imports any `a.B`."""
    if isinstance(value, list | tuple):
        for item in value:
            _require_no_path(key, item)
    elif isinstance(value, dict) or (isinstance(value, str) and not re.fullmatch(r"\w*", value)):
        raise UserError(
            f"The checkpoint's {printable(key)} could name a class, and it is not from a run of "
            "yours.\nGive that setting yourself."
        )


def _plain(saved: dict[str, Any]) -> dict[str, Any]:
    """The saved settings that are taken from anyone."""
    plain = _plain_section(saved, "")
    for name in ("model", "data", "trainer"):
        plain[name] = _plain_section(saved.get(name, {}), f"{name}.")
    plain["model"]["config"] = _plain_section(saved["model"].get("config", {}), "model.config.")
    return plain


def _plain_section(values: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise UserError(f"The checkpoint's settings are damaged: {prefix[:-1]} is {values!r}.")
    plain = {
        key: value
        for key, value in values.items()
        if f"{prefix}{key}" in _PLAIN_KEYS and "." not in key
    }
    _require_no_class({key: value for key, value in plain.items() if key not in _LAYER_KEYS})
    return plain


def _require_no_class(values: dict[str, Any]) -> dict[str, Any]:
    if key := next((key for key, value in values.items() if _names_class({key: value})), None):
        raise UserError(f"The checkpoint's setting {key} names a class, so it has been altered.")
    return values


def _names_class(value: Any) -> bool:
    if isinstance(value, str):
        with suppress(yaml.YAMLError):  # The parser reads each string as YAML once more.
            return isinstance(inner := load_yaml(value), dict | list) and _names_class(inner)
    if isinstance(value, dict):
        return any("class_path" in str(key) or _names_class(item) for key, item in value.items())
    return isinstance(value, list | tuple) and any(map(_names_class, value))
