"""Merging layers of settings, such as config files: a later one wins, key by key."""

import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any

import torch

from lilm_lightning import optim
from lilm_lightning.config import sizing
from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError

# Each key that is chosen by class, and the classes that need no module path. Ours hide torch's.
_SHORT_NAMES = {
    "optimizer": ["AdamW", "Muon", "ScaledMuon"],
    "schedule": ["Cosine", "WarmupStableDecay"],
}
CLASS_KEYS = tuple(f"model.{key}" for key in _SHORT_NAMES)
_SPLITS = ("train", "val", "test")
_SOURCE_NAMES = {"path", "stage"}
SOURCE_KEYS = tuple(f"data.{split}" for split in _SPLITS)


def merge(layers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    choices = {key: _ClassChoice(key) for key in _SHORT_NAMES}
    for layer in layers:
        nested = _nested(layer)
        if "stages" in nested:
            merged["stages"] = _merge_stages(merged.get("stages", {}), nested.pop("stages"))
        model = _section(nested, "model")
        for name in ("data", "trainer"):
            _section(nested, name)
        _section(model, "config")
        sizing.make_way(merged, nested)
        for key in choices.keys() & model.keys():
            choices[key].update(model.pop(key))
        for split in _SPLITS:
            # Spelt out like this, the path is one option among the others, not a new source.
            source = merged.get("data", {}).get(split)
            if (path := layer.get(f"data.{split}.path")) and isinstance(source, dict):
                source["path"] = path
        merged = _overlay(merged, nested)
        if isinstance(stray := merged.get("model", {}).get("config", {}).get("layer_types"), dict):
            _with_arguments([], stray)  # Refused, as no list came before them.
    return _overlay(merged, {"model": {key: choice.spec() for key, choice in choices.items()}})


def _merge_stages(below: dict[str, Any], above: Any) -> dict[str, Any]:
    """`null` removes one stage, or all. A layer that names every stage decides their order."""
    if above is None:
        return {}
    merged = dict(below)
    for name, stage in _section({"stages": above}, "stages").items():
        if stage is None:
            merged.pop(name, None)
            continue
        model = _section({f"stages.{name}": stage}, f"stages.{name}").get("model")
        if isinstance(model, dict) and isinstance(choice := model.get("schedule"), str | dict):
            spec: dict[str, Any] = {"class_path": choice} if isinstance(choice, str) else choice
            arguments = _section({"init_args": spec.pop("init_args", None) or {}}, "init_args")
            model["schedule"] = arguments | spec
        merged[name] = _overlay(merged.get(name, {}), stage)
    return (
        {name: merged[name] for name in above if name in merged}
        if merged.keys() <= above.keys()
        else merged
    )


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := settings.get(name, {}), dict):
        raise UserError(f"{name} is {section!r}.\nIt must hold lines of the form `key: value`.")
    return section


def given_keys(layers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """What some layers say, by flat key."""
    return {key: value for layer in layers for key, value in flatten(_nested(layer)).items()}


def _nested(layer: dict[str, Any]) -> dict[str, Any]:
    """A copy in which `a.b: 1` has become `a: {b: 1}`."""
    nested: dict[str, Any] = {}
    for dotted, value in layer.items():
        if value is None and dotted in ("model", "config", "data", "trainer"):
            continue  # A section whose lines are all commented out.
        # The dots in a tag's name are part of the name.
        if (
            dotted == "stages"
            and isinstance(value, dict)
            and any(isinstance(name, bool) for name in value)
        ):
            raise UserError("YAML reads a stage's name as true or false.\nPut it in quotes.")
        value = _nested(value) if isinstance(value, dict) and dotted != "tags" else value
        is_tag = str(dotted).startswith("tags.")
        for key in reversed(str(dotted).split(".", 1 if is_tag else -1)):
            value = {key: value}
        nested = _overlay(nested, value)
    return nested


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    result = dict(below)
    for key, value in above.items():
        old = result.get(key)
        if key in _SPLITS and isinstance(value, dict) and not value.keys() & _SOURCE_NAMES:
            if isinstance(old, list):
                raise UserError(f"data.{key} is a list of sources.\nGive the whole list again.")
            old = {"path": old} if isinstance(old, str) else old
        if key == "layer_types" and isinstance(old, list) and isinstance(value, dict):
            value = _with_arguments(old, value)
        if key == "schedule" and isinstance(old, str) and isinstance(value, dict):
            old = {"class_path": old}
        if isinstance(old, dict) and isinstance(value, dict) and _is_same_thing(old, value):
            value = _overlay(old, value)
        result[key] = value
    return result


def _with_arguments(layer_types: list[Any], given: dict[str, Any]) -> list[Any]:
    """`layer_types.NAME` sets an argument of each mixer that the list names by its class path."""
    arguments = {key: value for key, value in given.items() if key != "init_args"}
    arguments |= _section(given, "init_args")
    changed = []
    for entry in layer_types:
        spec = {"class_path": entry} if isinstance(entry, str) and "." in entry else entry
        if isinstance(spec, dict):
            own = _section({"init_args": spec.get("init_args") or {}}, "init_args")
            spec = spec | {"init_args": own | arguments}
        changed.append(spec)
    if not any(isinstance(spec, dict) for spec in changed):
        raise UserError(
            f"model.config.layer_types has no mixer of yours to take {', '.join(arguments)}.\n"
            "Name one in the list, as in [mine.Decay, attention]."
        )
    return changed


def _is_same_thing(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Another class or another source is a whole new value, not a change to the old one."""
    if ("stage" in old and "path" in new) or ("path" in old and "stage" in new):
        return False
    return all(old[key] == new[key] for key in ("class_path", "path") if key in old and key in new)


class _ClassChoice:
    """A class and its arguments. A new class keeps the earlier arguments that it also takes."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._arguments: dict[str, Any] = {}
        self._choose(_SHORT_NAMES[key][0])

    def _choose(self, name: str) -> None:
        short = _SHORT_NAMES[self._key]
        if name in short:
            name = f"{optim.__name__}.{name}"
        elif self._key == "optimizer" and hasattr(torch.optim, name):
            name = f"torch.optim.{name}"
        try:
            self._takes = inspect.signature(pkgutil.resolve_name(name)).parameters
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise UserError(
                f"model.{self._key}: there is no class {name} ({error}).\n"
                f"Use {', '.join(short)}, or the full path of a class that Python can import."
            ) from error
        self._path = name
        self._arguments = {k: v for k, v in self._arguments.items() if self._accepts(k)}

    def _accepts(self, argument: str) -> bool:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._takes.values())
        return takes_any or argument in self._takes

    def update(self, value: Any) -> None:
        if value is None:
            short = " or ".join(_SHORT_NAMES[self._key])
            raise UserError(f"model.{self._key} is empty.\nName {short}, or leave the key out.")
        given = dict(value) if isinstance(value, dict) else {"class_path": value}
        if "class_path" in given:
            self._choose(str(given.pop("class_path")))
        given["init_args"] = given.get("init_args") or {}
        given |= _section(given, "init_args")
        del given["init_args"]
        for argument in given:
            if not self._accepts(argument):
                known = [name for name in self._takes if name != "params"]
                hint = suggestion(argument, known) or f"It takes {', '.join(known)}."
                raise UserError(
                    f"{self._path} has no setting model.{self._key}.{argument}.\n{hint}"
                )
        self._arguments |= given

    def spec(self) -> dict[str, Any]:
        return {"class_path": self._path, "init_args": self._arguments}
