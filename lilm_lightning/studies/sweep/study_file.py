"""Reading and checking a study's YAML file.

Named variants, the grid and the ladder multiply into one flat list of `Variant`s. A key that two of
them set, or that is both set and tuned, is refused.
"""

import itertools
import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.yaml_file import read_yaml, suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.studies.sweep.labels import label, numbered, shown
from lilm_lightning.studies.sweep.study import (
    TUNING_SEED,
    Range,
    Rung,
    Search,
    Settings,
    Space,
    Study,
    Variant,
    at_rung,
    combinations,
    flat_key,
)

_KEYS = (
    *("name", "base", "settings", "seeds", "variants", "grid", "ladder"),
    *("equal", "tune", "search"),
)
_SEARCH_KEYS = ("trials", "space", "prune")
_LADDER_FORMS = "Give sizes, as in `ladder: [2, 4, 8]`, or for each rung a name and its settings."


def read_study(path: Path) -> Study:
    content = read_yaml(path)
    try:
        if {"model", "data", "trainer"} & set(content) and "base" not in content:
            raise UserError(
                "this is an experiment, not a study.\nName it as the `base` of a study."
            )
        _require_known(content, _KEYS, "a study")
        if ignored := {"name", "seed_everything"} & set(_mapping(content, "settings")):
            raise UserError(
                f"the study sets {ignored.pop()} for each run.\nRemove it from settings."
            )
        search, space = _search(content)
        bases = _bases(content.get("base"), path.parent)
        return Study(
            study_name(path, content),
            [*bases, _mapping(content, "settings")],
            _seeds(content.get("seeds")),
            _ladder(content, space, is_search=search is not None),
            _equal(content.get("equal")),
            search,
            len(bases),
        )
    except UserError as error:
        raise UserError(f"In {path}: {error}") from error


def study_name(path: Path, content: Settings) -> str:
    name = path.stem if content.get("name") is None else content["name"]
    is_plain = isinstance(name, str | int) and not isinstance(name, bool)
    if not is_plain or not str(name).strip(". ") or any(c in str(name) for c in "/\\\0"):
        raise UserError(f"name is {name!r}, but it names a folder.\nUse text without slashes.")
    return str(name)


def without_secrets(study: Settings) -> Settings:
    """A secret is known by its place in an experiment, which in a study lies deeper."""
    parts = {key: redact(part) for key, part in study.items()}
    for key in parts.keys() & {"variants", "ladder"}:
        if isinstance(named := study[key], dict):
            parts[key] = {name: redact(own) for name, own in named.items()}
        elif isinstance(named, list):
            parts[key] = list(map(redact, named))
    return dict(redact(parts))


def _require_known(content: Settings, known: Iterable[str], what: str) -> None:
    for key in content:
        if key not in known:
            hint = suggestion(str(key), known) or f"Its keys are {', '.join(known)}."
            raise UserError(f"{what} has no key {key}.\n{hint}")


def _require_name(name: Any, kind: str) -> None:
    if isinstance(name, bool) or name is None or not str(name).strip():
        raise UserError(
            f"YAML reads a {kind}'s name as {json.dumps(name)}.\n"
            "Put names such as on, off, yes, no and null in quotes."
        )


def _mapping(content: Settings, key: Any) -> Settings:
    value = content.get(key)
    if value is not None and not isinstance(value, dict):
        raise UserError(f"{key} is {value!r}.\nIt must hold lines of the form `key: value`.")
    return value or {}


def _bases(value: Any, folder: Path) -> list[Settings]:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UserError("base must name files.\nPut settings for all variants under `settings`.")
    return [read_yaml(folder / Path(name).expanduser()) for name in names]


def _seeds(value: Any) -> list[int]:
    if not isinstance(value, list) or not value:
        raise UserError(
            f"seeds is {shown('seeds', value)}.\nGive a list, such as `seeds: [1, 2, 3]`."
        )
    for seed in value:
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise UserError(f"the seed {seed!r} is not a whole number from 0 to {2**32 - 1}.")
        if value.count(seed) > 1:
            raise UserError(f"the seed {seed} appears twice.\nA repeat is no new evidence.")
        if seed == TUNING_SEED:
            raise UserError(f"the seed {seed} is kept for tuning.\nUse another.")
    return value


def _equal(value: Any) -> Literal["tokens", "flops"] | None:
    if value is None:
        return None
    if str(value).lower() not in ("tokens", "flops"):
        raise UserError(f"equal is {value!r}.\nUse tokens or flops.")
    return "tokens" if value.lower() == "tokens" else "flops"


def _choices(key: str, values: Any) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise UserError(f"{key} is {values!r}.\nGive a list of the values to try.")
    for value in values:
        if values.count(value) > 1:
            raise UserError(f"{key} has the value {shown(key, value)} twice.")
    return [_number(value) if _is_exponent(value) else value for value in values]


def _is_exponent(value: Any) -> bool:
    """Whether it is a number such as 1e-3, which YAML 1.1 reads as text."""
    return isinstance(value, str) and "e" in value.lower() and math.isfinite(_number(value))


def _number(value: Any) -> float:
    try:
        return value if type(value) is int else float(str(value))
    except ValueError:
        return math.nan


def _range(key: str, value: Settings) -> Range:
    _require_known(value, ("low", "high", "log"), f"the range of {key}")
    low, high, log = _number(value.get("low")), _number(value.get("high")), value.get("log", False)
    if not isinstance(log, bool) or not (0 if log else -math.inf) < low < high < math.inf:
        raise UserError(
            f"the range of {key} is {shown(key, value)}.\n"
            "Give numbers with low below high, and above 0 if `log: true`."
        )
    return Range(low, high, log)


def _space(given: Settings, *, has_ranges: bool) -> Space:
    return {
        str(key): _range(key, v) if has_ranges and isinstance(v, dict) else _choices(key, v)
        for key, v in given.items()
    }


def _search(content: Settings) -> tuple[Search | None, Space]:
    if not (given := _mapping(content, "search")):
        return None, _space(_mapping(content, "tune"), has_ranges=False)
    if content.get("tune"):
        raise UserError("tune and search both choose settings.\nMove tune's lists to search.space.")
    _require_known(given, _SEARCH_KEYS, "search")
    trials, prune = given.get("trials"), given.get("prune", True)
    if type(trials) is not int or trials < 1:
        raise UserError(
            f"search.trials is {shown('trials', trials)}.\nGive the number of runs to try."
        )
    if not isinstance(prune, bool):
        raise UserError(f"search.prune is {prune!r}.\nUse true or false.")
    if not (space := _mapping(given, "space")):
        raise UserError("search has no space.\nGive it settings, each with a list or a range.")
    return Search(trials, prune), _space(space, has_ranges=True)


def _named_variants(content: Settings, space: Space, is_search: bool) -> list[Variant]:
    named, variants = _mapping(content, "variants"), []
    for name in named:
        _require_name(name, "variant")
        overrides = dict(_mapping(named, name))
        own = _space(_mapping(overrides, "tune"), has_ranges=is_search)
        overrides.pop("tune", None)
        for key in own:
            if _sets(overrides, key):
                raise UserError(f"the variant {name} both sets and tunes {key}.\nDrop one.")
        shared = {key: values for key, values in space.items() if not _sets(overrides, key)}
        variants.append(Variant(str(name), overrides, shared | own))
    return variants


def _rungs(ladder: Any) -> list[Rung]:
    if ladder is None:
        return [Rung()]
    if not isinstance(ladder, list | dict) or not ladder:
        raise UserError(f"ladder is {ladder!r}.\n{_LADDER_FORMS}")
    rungs = list(map(_rung, ladder.values() if isinstance(ladder, dict) else ladder))
    for rung, name in zip(rungs, ladder, strict=True):
        if isinstance(ladder, list):
            is_size = list(rung.settings) == ["size"]
            name = f"size {rung.settings['size']}" if is_size else label(rung.settings) or "base"
        _require_name(name, "rung")
        if str(name) in (other.name for other in rungs):
            raise UserError(f"the ladder has {name} twice.")
        rung.name = str(name)
    if rungs[0].tune is None:
        raise UserError(
            f"`tune: false` takes the values of an earlier rung, and {rungs[0].name} is the first."
            "\nPut the smallest rung first, and let it tune."
        )
    return rungs


def _rung(value: Any) -> Rung:
    if type(value) is int:
        return Rung(settings={"size": value})
    if value is not None and not isinstance(value, dict):
        raise UserError(f"a rung is {value!r}.\n{_LADDER_FORMS}")
    settings = dict(value or {})
    tune = settings.pop("tune", None)
    if not isinstance(tune, dict | bool | None):
        raise UserError(f"a rung's tune is {tune!r}.\nGive settings with their values, or false.")
    return Rung("", settings, tune if isinstance(tune, dict) else None if tune is False else {})


def _ladder(content: Settings, space: Space, *, is_search: bool) -> list[Variant]:
    """Every variant at every rung."""
    rungs = _rungs(content.get("ladder"))
    is_tuned = bool(space) or any(rung.tune for rung in rungs)
    variants: list[Variant] = []
    tuned: list[Variant] = []
    for rung in rungs:
        if rung.tune is not None:
            shared = {key: values for key, values in space.items() if not _sets(rung.settings, key)}
            shared |= _space(rung.tune, has_ranges=is_search)
            found = _variants(content, shared, is_search=is_search, is_tuned=is_tuned)
            found = tuned = [replace(variant, rung=rung) for variant in found]
        else:
            found = [replace(v, rung=rung, tuned_at=v.rung.name if v.space else "") for v in tuned]
        for variant, key in itertools.product(found, flatten(rung.settings)):
            if _sets(variant.overrides | dict.fromkeys(variant.space), key):
                raise UserError(
                    f"the rung {rung.name} sets {key}, which the variant {variant.name} also sets "
                    "or tunes.\nDrop one."
                )
        variants += [replace(v, name=at_rung(v.name, rung.name)) for v in found]
    names = [variant.name for variant in variants]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"two variants are named {name}.\nRename one.")
    return variants


def _variants(content: Settings, space: Space, *, is_search: bool, is_tuned: bool) -> list[Variant]:
    variants = _named_variants(content, space, is_search)
    if grid := _space(_mapping(content, "grid"), has_ranges=False):
        rows = variants or [Variant("", {}, space)]
        for key, row in itertools.product(grid, rows):
            if _sets(row.overrides, key) or key in row.space:
                raise UserError(f"{key} is in the grid, and is also set or tuned.\nDrop one.")
        points = combinations(grid)
        # Values that differ only in what may be a secret have one label.
        labels = numbered([label(point) for point in points])
        variants = [
            Variant(f"{row.name}, {text}".removeprefix(", "), row.overrides | point, row.space)
            for row in rows
            for point, text in zip(points, labels, strict=True)
        ]
    if not (variants or is_tuned or content.get("ladder")):
        raise UserError("there is nothing to run.\nGive variants, grid, ladder, tune or search.")
    return variants or [Variant("base", {}), *[Variant("tuned", {}, space)] * is_tuned]


def _sets(overrides: Settings, key: str) -> bool:
    return flat_key(key) in flatten(overrides)
