"""The `stages` key: each stage's settings go over those of the one before.

`resolve` checks them and gives them as a run records them: each stage's `steps`, and the whole
value of each key that it names. `timeline_stages` turns that record into the data's timeline.
Among a stage's sources, `{stage: NAME, weight: W}` stands for those of an earlier stage.
"""

import copy
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lilm_lightning.config.layers import (
    Layer,
    as_list,
    class_path_of,
    given_keys,
    merge,
    names_a_source,
)
from lilm_lightning.config.settings import ClassSpec, Settings, is_under, keys_with
from lilm_lightning.config.yaml_file import flatten, suggestion
from lilm_lightning.data.batches.timeline import Pool, Stage
from lilm_lightning.data.read.source import Source, named_sources
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, import_class

_TRAIN, _LR = "data.train", "model.optimizer.lr"
_SCHEDULE, _OBJECTIVE = "model.schedule", "model.objective"
_SIZES = ("data.seq_len", "data.batch_size", "data.micro_batch_size")


def resolve(base: Layer, stages: Layer, typed: Callable[[Layer], Layer]) -> tuple[Layer, Layer]:
    """Give the stages as a run records them, and the whole settings of the first.

    `typed` checks a layer's types and fills in its defaults, as it has done for `base`.
    """
    recorded: Layer = {}
    wholes = [{"model": base["model"], "data": base["data"]}]
    train = base["data"]["train"]
    for name, stage in stages.items():
        changes = {key: value for key, value in stage.items() if key != "steps"}
        keys = _checked_keys(name, stage.get("steps"), changes)
        with _blame_stage(name):
            changes = _with_sources_changed_by_name(changes, train)
            references, changes = _split_off_references(changes, recorded)
            below = _without_old_arguments(wholes[-1], changes, is_first=not recorded)
            whole = typed(merge([below, changes]))
        wholes.append({"model": whole["model"], "data": whole["data"]})
        recorded[name] = {"steps": stage["steps"], **{key: _value(whole, key) for key in keys}}
        if references:
            # By name, so that it follows that stage's text when a later command moves it.
            recorded[name][_TRAIN] = [*references, *recorded[name][_TRAIN]]
        train = recorded[name].get(_TRAIN, train)
    return recorded, wholes[1]


def refuse_overruled(stages: Layer, layers: Sequence[Layer], flags: Layer, trainer: Layer) -> None:
    """Refuse a setting that was given on top of the stages, but that they would overrule."""
    flags = given_keys([flags])
    name, first = next(iter(stages.items()))
    for key in flags:
        is_of_its_sources = _TRAIN in first and names_a_source(key) and is_under(key, [_TRAIN])
        if is_of_its_sources or (key in first and key != "steps"):
            raise UserError(f"stages.{name} goes over --{key}.\nGive --stages.{name}.{key}.")
    last = max(
        place
        for place, layer in enumerate(layers)
        if any(is_under(str(key), ["stages"]) for key in layer)
    )
    on_top = given_keys(layers[last + 1 :]) | flags
    steps = sum(stage["steps"] for stage in stages.values())
    for key, agreeing in (("max_steps", steps), ("max_epochs", None)):
        if f"trainer.{key}" in on_top and trainer[key] not in (agreeing, -1):
            raise UserError(
                f"The stages set the run's length.\nDrop trainer.{key}, and change their steps."
            )


def timeline_stages(settings: Settings) -> list[Stage]:
    """Give each stage its steps, its sources and the values that hold in it."""
    first = settings.as_dict()
    current = {key: _value(first, key) for key in keys_with("stage") if key != _LR}
    stages: list[Stage] = []
    for name, given in settings.stages.items():
        current |= given
        with _blame_stage(name):
            stages.append(_stage(name, given, current, first, stages))
    return stages


@contextmanager
def _blame_stage(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, ValueError) as error:
        raise UserError(f"In stages.{name}: {error}") from error


def _checked_keys(name: str, steps: Any, changes: Layer) -> list[str]:
    """List the keys that a stage changes, and refuse those that it may not."""
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise UserError(f"A stage is named {name!r}.\nUse only A-Z, a-z, 0-9, '_' and '-'.")
    allowed, given = keys_with("stage"), flatten(changes)
    for key, value in given.items():
        if value is None and key in allowed and key != "data.micro_batch_size":
            raise UserError(f"stages.{name}.{key} is empty.\nGive a value, or leave the key out.")
        if not is_under(key, allowed):
            keys = ("steps", *allowed)
            hint = "" if "." in key else suggestion(key, keys)
            raise UserError(
                f"stages.{name} cannot change {key}. {hint}\nA stage takes {', '.join(keys)}."
            )
    if type(steps) is not int or steps < 1:
        raise UserError(f"stages.{name}.steps is {steps!r}.\nGive a whole number of at least 1.")
    return [key for key in allowed if any(is_under(found, [key]) for found in given)]


def _without_old_arguments(below: Layer, changes: Layer, *, is_first: bool) -> Layer:
    """Let another class start from its own defaults. Only the first stage inherits a warm-up."""
    below, given = copy.deepcopy(below), flatten(changes)
    for key in (_SCHEDULE, _OBJECTIVE):
        spec = _value(below, key)
        if key in given and class_path_of(key, str(given[key])) != spec["class_path"]:
            arguments = spec.get("init_args", {})
            is_kept = key == _SCHEDULE and "warmup_steps" in arguments
            spec["init_args"] = {"warmup_steps": arguments["warmup_steps"]} if is_kept else {}
    if not is_first and any(is_under(key, [_SCHEDULE]) for key in given):
        _value(below, _SCHEDULE).get("init_args", {}).pop("warmup_steps", None)
    return below


def _value(settings: Any, key: str) -> Any:
    if key == _LR:
        return settings["model"]["optimizer"].get("init_args", {}).get("lr")
    for name in key.split("."):
        settings = settings[name]
    return settings


def _stage(name: str, given: Layer, current: Layer, first: Layer, before: list[Stage]) -> Stage:
    """Make one stage. It names the keys of `given`, and those of `current` hold in it."""
    for key in _SIZES:
        if current[key] is not None and current[key] < 1:
            raise UserError(f"{key} must be a positive whole number, not {current[key]!r}.")
    if before and _TRAIN not in given:
        train, pools = before[-1].train, before[-1].pools
    else:
        train, pools = _mixture(current[_TRAIN], before)
    if not train:
        raise UserError("data.train is not set. Give it a file, folder, URL or data set.")
    model = {
        key.removeprefix("model.config."): value
        for key, value in current.items()
        if key.startswith("model.config.")
    }
    LilmConfig(**first["model"]["config"] | model | {"vocab_size": 1})  # It checks the values.
    # What the first stage names is the experiment's own already.
    changed = given if before else {}
    objective = before[-1].objective if before else None
    start = (before[-1].end or 0) if before else 0
    return Stage(
        name=name,
        start=start,
        end=start + given["steps"],
        train=train,
        seq_len=current["data.seq_len"],
        batch_size=current["data.batch_size"],
        micro_batch_size=current["data.micro_batch_size"],
        model=model,
        lr_ratio=_lr_ratio(changed[_LR], _value(first, _LR)) if _LR in changed else None,
        schedule=_construct(changed[_SCHEDULE]) if _SCHEDULE in changed else None,
        objective=_construct(changed[_OBJECTIVE]) if _OBJECTIVE in changed else objective,
        pools=pools,
    )


def _lr_ratio(lr: float | None, first_lr: float | None) -> float:
    if not first_lr or not 0 <= (lr or 0) < math.inf:
        raise UserError(f"{_LR} must be at least 0 here, and above 0 in the first stage.")
    return (lr or 0) / first_lr


def _construct(spec: ClassSpec) -> Any:
    return import_class(spec["class_path"])(**spec.get("init_args", {}))


def _with_sources_changed_by_name(changes: Layer, train: Any) -> Layer:
    """Apply a stage's `data.train.NAME.OPTION` to `train`, the sources of the stage before."""
    if not any(map(names_a_source, flatten(changes))):
        return changes
    changed = merge([{_TRAIN: train}, {_TRAIN: changes["data"]["train"]}])
    return changes | {"data": changes["data"] | changed["data"]}


def _split_off_references(changes: Layer, earlier: Collection[str]) -> tuple[list[Layer], Layer]:
    """Give the sources that name an earlier stage, checked, and the changes without them."""
    entries = as_list(changes.get("data", {}).get("train"))
    references = list(filter(_names_stage, entries))
    if not references:
        return [], changes
    for entry in references:
        if str(entry["stage"]) not in earlier:
            raise UserError(
                f"data.train takes the sources of {entry['stage']!r}, which is no earlier stage.\n"
                f"Name one ({', '.join(earlier) or 'there is none'}), or give a path in its place."
            )
        if extra := entry.keys() - {"stage", "weight"}:
            raise UserError(f"data.train: `stage` takes a weight, but no {min(extra)}.")
        weight = entry.get("weight", 1 if len(entries) == 1 else None)
        if type(weight) not in (int, float) or not 0 < weight < math.inf:
            raise UserError(f"data.train: give `stage: {entry['stage']}` a weight above 0.")
    own = [entry for entry in entries if not _names_stage(entry)]
    return references, changes | {"data": changes["data"] | {"train": own}}


def _mixture(setting: Any, before: Sequence[Stage]) -> tuple[dict[str, Source], tuple[Pool, ...]]:
    """Give a stage's sources and pools. An earlier stage's come first, and so keep their names."""
    entries = as_list(setting)
    own = named_sources([entry for entry in entries if not _names_stage(entry)], "train")
    sources: list[Source] = []
    pools: list[Pool] = []
    for entry in filter(_names_stage, entries):
        stage = next(stage for stage in before if stage.name == str(entry["stage"]))
        taken = list(stage.train.values())
        scale = entry.get("weight", 1) / sum(source.weight or 1 for source in taken)
        places = [_add(sources, replace(s, weight=scale * (s.weight or 1))) for s in taken]
        is_by_size = len(taken) > 1 and taken[0].weight is None
        for pool in [Pool(tuple(range(len(taken))), len(taken))] if is_by_size else stage.pools:
            pools.append(Pool(tuple(places[n] for n in pool.places), scale * pool.weight))
    if not sources:
        return own, ()
    for source in own.values():
        _add(sources, source)
    return named_sources(sources, "train"), tuple(pools)


def _add(sources: list[Source], new: Source) -> int:
    """Add a source and give its place. One that is there gains weight, as a copy would repeat."""
    for place, source in enumerate(sources):
        if source.weight and new.weight and replace(source, weight=new.weight) == new:
            sources[place] = replace(source, weight=source.weight + new.weight)
            return place
    sources.append(new)
    return len(sources) - 1


def _names_stage(entry: Any) -> bool:
    return isinstance(entry, dict) and "stage" in entry
