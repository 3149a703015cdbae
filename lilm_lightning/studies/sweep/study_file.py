"""Reading and checking a study's YAML file.

Named variants, the grid and the ladder multiply into one flat list of `Variant`s. A key that two of
them set, or that is both set and tuned, is refused.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lilm_lightning.config.yaml_file import flatten, listed_names, read_yaml, suggestion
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
    *("equal", "tune", "search", "metric"),
)


def read_study(path: Path) -> Study:
    content = read_yaml(path)
    try:
        _require_known(content, _KEYS, "a study")
        settings = _mapping(content, "settings")
        if ignored := {"name", "seed_everything"} & set(settings):
            raise UserError(f"the study sets {min(ignored)} for each run.\nRemove it.")
        name = str(content.get("name") or path.stem)
        if not name.strip(". ") or set(name) & set("/\\\0"):
            raise _invalid("name", name, "a folder's name, without slashes")
        equal = content.get("equal")
        if equal not in (None, "tokens", "flops"):
            raise _invalid("equal", equal, "tokens or flops")
        search, space = _search(content)
        bases, seeds = _bases(content.get("base"), path.parent), _seeds(content.get("seeds"))
        variants = _ladder(content, space, is_search=search is not None)
        metrics = _metrics(content.get("metric"))
        return Study(name, [*bases, settings], seeds, variants, equal, search, len(bases), metrics)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from error


def without_secrets(study: Settings) -> Settings:
    """A secret is known by its place in an experiment, which in a study lies deeper."""
    parts = {key: redact(part) for key, part in study.items()}
    for key in ("variants", "ladder"):
        if isinstance(named := study.get(key), dict):
            parts[key] = {name: redact(own) for name, own in named.items()}
    return dict(redact(parts))


def _invalid(key: str, value: Any, wanted: str) -> UserError:
    return UserError(f"{key} is {shown(key, value)}.\nGive {wanted}.")


def _require_known(content: Settings, known: Iterable[str], what: str) -> None:
    for key in content:
        if key not in known:
            hint = suggestion(str(key), known) or f"Its keys are {', '.join(known)}."
            raise UserError(f"{what} has no key {key}.\n{hint}")


def _mapping(content: Settings, key: Any) -> Settings:
    value = content.get(key)
    if value is not None and not isinstance(value, dict):
        raise _invalid(str(key), value, "lines of the form `key: value`")
    return value or {}


def _named(content: Settings, key: str) -> dict[str, Settings]:
    """A copy of the settings of each variant or rung under `key`, by name."""
    named = _mapping(content, key)
    for name in named:
        if name is None or isinstance(name, bool):
            raise _invalid(f"a name in {key}", name, "on, off, yes, no and null in quotes")
    return {str(name): dict(_mapping(named, name)) for name in named}


def _bases(value: Any, folder: Path) -> list[Settings]:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise _invalid("base", value, "files, and put other settings under `settings`")
    return [read_yaml(folder / Path(name).expanduser()) for name in names]


def _metrics(value: Any) -> list[str]:
    words = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        raise _invalid("metric", value, "names, as in [val/exact_match, val/loss]")
    return list(dict.fromkeys(listed_names(words)))


def _seeds(value: Any) -> list[int]:
    seeds = _choices("seeds", value)
    if not all(type(seed) is int and 0 <= seed < 2**32 and seed != TUNING_SEED for seed in seeds):
        raise _invalid("seeds", value, f"whole numbers below 2^32, but not tuning's {TUNING_SEED}")
    return seeds


def _choices(key: str, values: Any) -> list[Any]:
    if not isinstance(values, list) or not values or max(map(values.count, values)) > 1:
        raise _invalid(key, values, "a list in which no value appears twice")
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
        raise _invalid(key, value, "numbers with low below high, and above 0 if `log: true`")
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
    _require_known(given, ("trials", "space", "prune"), "search")
    trials, prune, space = given.get("trials"), given.get("prune", True), _mapping(given, "space")
    if not (type(trials) is int and trials > 0 and isinstance(prune, bool) and space):
        raise _invalid("search", given, "a number of trials, a space, and prune as true or false")
    return Search(trials, prune), _space(space, has_ranges=True)


def _named_variants(content: Settings, space: Space, is_search: bool) -> list[Variant]:
    variants = []
    for name, overrides in _named(content, "variants").items():
        own = _space(_mapping(overrides, "tune"), has_ranges=is_search)
        overrides.pop("tune", None)
        for key in own:
            if _sets(overrides, key):
                raise UserError(f"the variant {name} both sets and tunes {key}.\nDrop one.")
        shared = {key: values for key, values in space.items() if not _sets(overrides, key)}
        variants.append(Variant(name, overrides, shared | own))
    return variants


def _rungs(content: Settings) -> list[Rung]:
    if (ladder := content.get("ladder")) is None:
        return [Rung()]
    if ladder and isinstance(ladder, list) and all(type(size) is int for size in ladder):
        return [Rung(f"size {size}", {"size": size}) for size in ladder]
    if not (ladder and isinstance(ladder, dict)):
        raise _invalid("ladder", ladder, "sizes, as in [2, 4, 8], or names with their settings")
    rungs: list[Rung] = []
    for name, settings in _named(content, "ladder").items():
        tune = None if settings.get("tune") is False else _mapping(settings, "tune")
        settings.pop("tune", None)
        if tune is None and not rungs:
            raise UserError(f"{name} is the first rung, so it must tune.\nRemove `tune: false`.")
        rungs.append(Rung(name, settings, tune))
    return rungs


def _ladder(content: Settings, space: Space, *, is_search: bool) -> list[Variant]:
    """Every variant at every rung."""
    rungs = _rungs(content)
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
