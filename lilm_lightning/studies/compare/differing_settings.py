"""The settings in which the variants of a comparison differ."""

import json
import re
from collections.abc import Sequence

from lilm_lightning.config.layers import CLASS_KEYS, SOURCE_KEYS, sources_by_name
from lilm_lightning.config.settings import decides_result, default, outside_stage
from lilm_lightning.studies.compare.results import Run
from lilm_lightning.studies.sweep.study import Settings

_BOOKKEEPING = ("name", "seed_everything", "ckpt_path", "trainer.default_root_dir")
_ARGUMENTS = ("model.optimizer.", "model.schedule.")
_STAGE_STEPS = re.compile(r"stages\.[^.]+\.steps")


def differing_settings(variants: Sequence[Sequence[Run]]) -> list[Settings]:
    """Give each variant, from its runs, its values of the settings in which any two differ."""
    # What differs between a variant's own seeds, such as the devices, is not the variant.
    hidden = set(_BOOKKEEPING) | {
        key
        for runs in variants
        for key, value in runs[0].settings.items()
        if any(run.settings.get(key) != value for run in runs)
    }
    settings = [_without_repeats(_in_use(runs[0])) for runs in variants]
    keys = dict.fromkeys(key for own in settings for key in own if key not in hidden)
    differing = [key for key in keys if _differs(key, settings)]
    found = [{key: own[key] for key in differing if key in own} for own in settings]
    for key in differing:
        if outside_stage(key) in SOURCE_KEYS:
            _split_by_source(key, found)
    return found


def _split_by_source(key: str, settings: Sequence[Settings]) -> None:
    """Replace lists of the same sources by the options that differ, as KEY.NAME.OPTION."""
    lists = [own.get(key) or [] for own in settings]
    if not all(isinstance(entries, list) for entries in lists):
        return
    named = list(map(sources_by_name, lists))
    if any(list(other) != list(named[0]) for other in named):
        return
    for own in settings:
        own.pop(key, None)
    for name in named[0]:
        sources = [each[name] for each in named]
        for option in dict.fromkeys(option for source in sources for option in source):
            if any(source.get(option) != sources[0].get(option) for source in sources):
                for own, source in zip(settings, sources, strict=True):
                    own[f"{key}.{name}.{option}"] = source.get(option)


def _differs(key: str, settings: Sequence[Settings]) -> bool:
    values = [own[key] for own in settings if key in own]
    # That only one optimizer or schedule has an argument follows from its class, which is shown.
    is_argument = outside_stage(key).startswith(_ARGUMENTS) and not key.endswith(".lr")
    is_missing = len(values) < len(settings) and decides_result(key) and not is_argument
    if is_missing and (default(key) or any(values)):
        values.append(default(key))  # The option may be newer than a run.
    return len(set(map(json.dumps, values))) > 1


def _in_use(run: Run) -> Settings:
    """A run's settings, without the default optimizer and so on of a run that only scored."""
    if run.facts.command not in ("test", "validate"):
        return run.settings
    return {key: value for key, value in run.settings.items() if not key.startswith(CLASS_KEYS)}


def _without_repeats(settings: Settings) -> Settings:
    """Drop what a record has twice: the first stage's settings, and the sum of the steps."""
    stages = [key.removesuffix("steps") for key in settings if _STAGE_STEPS.fullmatch(key)]
    if not stages:
        return settings
    repeats = [key for key in settings if key.startswith(stages[0]) and key != f"{stages[0]}steps"]
    return {k: v for k, v in settings.items() if k not in (*repeats, "trainer.max_steps")}
