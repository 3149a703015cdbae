"""The settings that a checkpoint passes on. Someone else's names no code that gets imported."""

import copy
import getpass
import hmac
import inspect
import json
import os
import re
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import platformdirs
import yaml

from lilm_lightning.config.stages import STAGE_KEYS
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.model import LilmConfig
from lilm_lightning.redaction import redact, without_redacted
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.user_code import class_paths

# A checkpoint moves between machines, so it does not pass these on.
_PLACEMENT = ("accelerator", "strategy", "devices", "num_nodes")
# Settings whose type is no class, so that no value makes the parser import anything.
_PLAIN = {
    "": (
        *("name", "seed_everything", "validate_every", "checkpoint_every", "keep_checkpoints"),
        *("keep_every", "sample_prompts", "sample_tokens"),
    ),
    "data": tuple(inspect.signature(LilmDataModule).parameters),
    "trainer": (
        *("max_steps", "min_steps", "max_epochs", "max_time", "precision", "limit_val_batches"),
        *("gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps", "deterministic"),
        *("enable_checkpointing", "enable_progress_bar", "num_sanity_val_steps"),
    ),
    "model": ("compile", "init_from"),
    "config": tuple(field.name for field in fields(LilmConfig)),
}
_TRAINER_CLASSES = ("callbacks", "logger", "plugins", "profiler")
_MODEL_CLASSES = ("model.optimizer", "model.schedule", "model.objective")
_SHIPPED_CLASS = re.compile(
    r"(torch\.optim|lilm_lightning\.optim|lilm_lightning\.objectives(\.[a-z]\w*)?)\.[A-Z]\w*"
)


def to_score(saved: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """For the commands that only use weights. It names no class, whoever saved it."""
    plain = _plain(saved)
    return {
        "name": plain.get("name"),
        "seed_everything": plain.get("seed_everything", 0),
        "model.config": _section(config, "config"),
        "data": plain["data"] | {"skip_batches": 0},
        "trainer.precision": plain["trainer"].get("precision"),
    }


def to_inspect(saved: dict[str, Any]) -> dict[str, Any]:
    """What decides the batches."""
    plain = _plain(saved)
    stages = {
        name: _checked(
            {key: v for key, v in stage.items() if key == "steps" or key.startswith("data.")}
        )
        for name, stage in (saved.get("stages") or {}).items()
    }
    return plain | {"stages": stages}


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
    trainer, model = saved.get("trainer", {}), saved["model"]
    for key in _PLACEMENT:
        trainer.pop(key, None)
    if is_own:
        _checked({"trainer.precision": trainer.get("precision")})
        return saved, []
    plain = _plain(saved) | {"stages": saved.get("stages") or {}}
    if trainer.get("logger") is False:
        plain["trainer"]["logger"] = False
    classes = {key: model.get(key.removeprefix("model.")) for key in _MODEL_CLASSES}
    for name, stage in plain["stages"].items():
        classes |= {f"stages.{name}.{key}": stage.pop(key, None) for key in _MODEL_CLASSES}
        if extra := stage.keys() - {"steps", *STAGE_KEYS}:
            raise UserError(f"The checkpoint's stage {name} sets {min(extra)}, so it was altered.")
        _checked(stage)
    for key, spec in classes.items():
        if _is_allowed(spec, [*named, given.get(key)]):
            plain[key] = _without_inner_classes(spec)
        elif spec is not None and key not in given:
            path = printable(str(spec.get("class_path") if isinstance(spec, dict) else spec))
            raise UserError(
                f"The checkpoint's {key} is {path}. It is not from a run of yours, so that is not "
                f"imported unasked.\nIf you trust it, add --{key} {path}, or else name another."
            )
    notes = []
    for key in _TRAINER_CLASSES:
        value = trainer.get(key)
        if value in (None, True, False, []) or f"trainer.{key}" in given:
            continue
        specs = value if isinstance(value, list) else [value]
        if all(_is_allowed(spec, named) for spec in specs):
            kept = [_without_inner_classes(spec) for spec in specs]
            plain["trainer"][key] = kept if isinstance(value, list) else kept[0]
        else:
            paths = printable(", ".join(map(str, class_paths(value))))
            notes.append(
                f"The checkpoint is not from a run of yours, so its trainer.{key} is left out: "
                f"{paths or 'a class'}. Give it again, or name each class with --mixer, to use it."
            )
    return plain, notes


def _is_allowed(spec: Any, named: Collection[Any]) -> bool:
    path = spec.get("class_path") if isinstance(spec, dict) else None
    return isinstance(path, str) and (path in named or bool(_SHIPPED_CLASS.fullmatch(path)))


def _without_inner_classes(spec: dict[str, Any]) -> dict[str, Any]:
    return {"class_path": spec["class_path"], "init_args": _checked(spec.get("init_args") or {})}


def _plain(saved: dict[str, Any]) -> dict[str, Any]:
    plain = _section(saved, "")
    plain |= {name: _section(saved.get(name, {}), name) for name in ("model", "data", "trainer")}
    plain["model"]["config"] = _section(saved["model"].get("config", {}), "config")
    return plain


def _section(values: Any, name: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise UserError(f"The checkpoint's settings are damaged: {name} is {values!r}.")
    plain = {key: value for key, value in values.items() if key in _PLAIN[name]}
    # The parser imports nothing for these two, and `require_trusted` guards the building.
    _checked({key: v for key, v in plain.items() if key not in ("layer_types", "feed_forward")})
    return plain


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    if key := next((key for key, value in values.items() if _names_class({key: value})), None):
        raise UserError(f"The checkpoint's setting {key} names a class, so it has been altered.")
    return values


def _names_class(value: Any) -> bool:
    if isinstance(value, str):
        with suppress(yaml.YAMLError):  # The parser reads each string as YAML once more.
            return isinstance(inner := yaml.safe_load(value), dict | list) and _names_class(inner)
    if isinstance(value, dict):
        return any("class_path" in str(key) or _names_class(item) for key, item in value.items())
    return isinstance(value, list | tuple) and any(map(_names_class, value))


def ownership_tags(settings: dict[str, Any], root: Path) -> dict[str, str]:
    """By which a later command knows that the user chose these classes."""
    return {
        "owner.user": digest(_user()),
        "owner.folder": digest(_user(), str(root.resolve())),
        "owner.signature": _signature(settings, _signing_key()),
    }


def is_own(
    run: RunFolder | None, settings: dict[str, Any], tags: Mapping[str, str], root: Path
) -> bool:
    """Whether the user chose these settings. A file outside a run folder never counts."""
    if run is None:
        return False
    if "experiment.id" not in run.info().tags and "owner.user" not in tags:
        # Format 1 has no marks, so the user's own runs folder must vouch for it.
        record = run.config_path.read_text(encoding="utf-8") + json.dumps(run.info().tags)
        is_named = all(str(path) in record for path in class_paths(settings))
        _plain(settings)  # Refuses a class where none belongs.
        return is_named and run.path.resolve().is_relative_to(root.resolve())
    signed, key = tags.get("owner.signature", ""), _signing_key()
    if not signed or signed.partition(":")[0] == digest(key.hex()):
        return hmac.compare_digest(signed.encode(), _signature(settings, key).encode())
    # A new machine or container lacks the key, but has the same user and folder, or store.
    is_in_place = tags.get("owner.folder") == digest(_user(), str(run.path.resolve().parents[1]))
    is_from_mlflow = _fetch_mark(run).exists()
    return is_in_place or (is_from_mlflow and tags.get("owner.user") == digest(_user()))


def note_fetched(run: RunFolder) -> None:
    """Outside the run's folder, where someone else could not have put it."""
    with suppress(OSError):
        _fetch_mark(run).parent.mkdir(parents=True, exist_ok=True)
        _fetch_mark(run).touch()


def _fetch_mark(run: RunFolder) -> Path:
    return platformdirs.user_state_path("lilm") / "fetched" / digest(str(run.path.resolve()))


def _signature(settings: dict[str, Any], key: bytes) -> str:
    shown = redact(settings)
    shown["trainer"].pop("precision", None)  # config.yaml has the one that the machine chose.
    text = json.dumps(shown, sort_keys=True, default=str)
    return f"{digest(key.hex())}:{hmac.new(key, text.encode(), 'sha256').hexdigest()[:32]}"


def _signing_key() -> bytes:
    """Where the home folder cannot keep one, a key that nobody will have again."""
    path, key = platformdirs.user_state_path("lilm") / "signing-key", secrets.token_bytes(32)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key)
    with suppress(OSError):
        return path.read_bytes() or key
    return key


def _user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container may run under a number that has no name.
        return ""
