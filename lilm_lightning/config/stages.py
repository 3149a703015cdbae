"""The `stages` key: each stage's settings, checked, over those of the one before."""

import copy
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.identity import is_under
from lilm_lightning.config.merging import given_keys, merge
from lilm_lightning.config.stage_sources import mixed, without_stages
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig
from lilm_lightning.model.network import RECONFIGURABLE

Settings = dict[str, Any]

STAGE_KEYS = (
    *("data.train", "data.batch_size", "data.micro_batch_size", "data.seq_len"),
    *("model.optimizer.lr", "model.schedule"),
    *(f"model.config.{name}" for name in RECONFIGURABLE),
)
_RATE, _SCHEDULE = "model.optimizer.lr", "model.schedule"


def resolve(
    base: Settings, stages: Settings, parse: Callable[[Settings], Settings]
) -> tuple[Settings, list[Settings]]:
    """The stages as a record keeps them, and the whole settings of each."""
    recorded: Settings = {}
    wholes: list[Settings] = []
    for name, given in stages.items():
        changes = {key: value for key, value in given.items() if key != "steps"}
        keys = _checked_keys(name, given.get("steps"), changes)
        below = copy.deepcopy(wholes[-1] if wholes else base)
        try:
            earlier, changes = without_stages(changes, recorded)
            if _SCHEDULE in keys:
                _reset_schedule(below, changes, keeps_warmup=not wholes)
            wholes.append(parse(merge([below, changes])))
        except UserError as error:
            raise UserError(f"In stages.{name}: {error}") from error
        recorded[name] = {"steps": given["steps"], **{key: _value(wholes[-1], key) for key in keys}}
        if earlier:
            # By name, so that it follows that stage's text when a later command moves it.
            recorded[name]["data.train"] = [*earlier, *recorded[name]["data.train"]]
    return recorded, wholes


def refuse_overruled(
    stages: Settings, layers: list[Settings], flags: Settings, trainer: Settings
) -> None:
    """What lies under the stages gives way to them. What is said on top must not be ignored."""
    last = max(
        n for n, layer in enumerate(layers) if any(is_under(str(k), ["stages"]) for k in layer)
    )
    above = given_keys(layers[last + 1 :]) | flags
    name, first = next(iter(stages.items()))
    if key := next((key for key in flags if key in first and key != "steps"), None):
        raise UserError(f"stages.{name} goes over --{key}.\nGive --stages.{name}.{key}.")
    steps = sum(stage["steps"] for stage in stages.values())
    for key, agreeing in (("max_steps", steps), ("max_epochs", None)):
        if f"trainer.{key}" in above and trainer[key] not in (agreeing, -1):
            raise UserError(
                f"The stages set the run's length.\nDrop trainer.{key}, and change their steps."
            )


def _checked_keys(name: str, steps: Any, changes: Settings) -> list[str]:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise UserError(f"A stage is named {name!r}.\nUse only A-Z, a-z, 0-9, '_' and '-'.")
    given = flatten(changes)
    for key, value in given.items():
        if value is None and key in STAGE_KEYS and key != "data.micro_batch_size":
            raise UserError(f"stages.{name}.{key} is empty.\nGive a value, or leave the key out.")
        if not is_under(key, STAGE_KEYS):
            keys = ("steps", *STAGE_KEYS)
            hint = suggestion(key, keys) if "." not in key or len(key) < 16 else ""
            raise UserError(
                f"stages.{name} cannot change {key}. {hint}\nA stage takes {', '.join(keys)}."
            )
    if type(steps) is not int or steps < 1:
        raise UserError(f"stages.{name}.steps is {steps!r}.\nGive a whole number of at least 1.")
    return [key for key in STAGE_KEYS if any(is_under(found, [key]) for found in given)]


def _reset_schedule(below: Settings, changes: Settings, *, keeps_warmup: bool) -> None:
    """Another class starts from its own defaults, and only the first stage inherits a warm-up."""
    schedule = below["model"]["schedule"]
    arguments = schedule.setdefault("init_args", {})
    named = merge([changes if _SCHEDULE in flatten(changes) else below])["model"]["schedule"]
    if named["class_path"] != schedule["class_path"]:
        arguments = {key: value for key, value in arguments.items() if key == "warmup_steps"}
    if not keeps_warmup:
        arguments.pop("warmup_steps", None)
    schedule["init_args"] = arguments


def _value(settings: Any, key: str) -> Any:
    for part in key.replace(".lr", ".init_args.lr").split("."):
        settings = settings[part]
    return settings


def timeline_stages(recorded: Settings, wholes: list[Settings]) -> list[Stage]:
    stages: list[Stage] = []
    for (name, given), settings in zip(recorded.items(), wholes, strict=True):
        try:
            stages.append(_stage(name, stages, given, settings, wholes[0]))
        except (UserError, ValueError) as error:
            raise UserError(f"In stages.{name}: {error}") from error
    return stages


def _stage(
    name: str, before: list[Stage], given: Settings, settings: Settings, first: Settings
) -> Stage:
    data, config = LilmDataModule(**settings["data"]), settings["model"]["config"]
    start = (before[-1].end or 0) if before else 0
    if before and "data.train" not in given:
        train, pools = before[-1].train, before[-1].pools
    else:
        train, pools = mixed(given.get("data.train"), data.sources("train"), before)
    if not train:
        raise UserError("data.train is not set. Give it a file, folder, URL or data set.")
    LilmConfig(**config | {"vocab_size": 1})
    schedule = ratio = None
    if start and _SCHEDULE in given:
        spec = given[_SCHEDULE]
        schedule = pkgutil.resolve_name(spec["class_path"])(**spec.get("init_args", {}))
    if start and _RATE in given:
        if not (_value(first, _RATE) and 0 <= (given[_RATE] or 0) < float("inf")):
            raise UserError(f"{_RATE} must be at least 0 here, and above 0 in the first stage.")
        ratio = (given[_RATE] or 0) / _value(first, _RATE)
    lengths = data.seq_len, data.batch_size, data.micro_batch_size
    model = {key: config[key] for key in RECONFIGURABLE}
    end = start + given["steps"]
    return Stage(name, start, end, train, *lengths, model, ratio, schedule, pools)
