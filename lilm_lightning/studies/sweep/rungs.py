"""The `ladder` of a study: the sizes at which every variant is trained."""

import json
from dataclasses import dataclass, field
from typing import Any

from lilm_lightning.errors import UserError
from lilm_lightning.studies.sweep.labels import label

Settings = dict[str, Any]

_FORMS = "Give sizes, as in `ladder: [2, 4, 8]`, or for each rung a name and its settings."


@dataclass
class Rung:
    name: str = ""
    settings: Settings = field(default_factory=dict)
    #: Values to try in place of the study's. None if it takes an earlier rung's choice.
    tune: Settings | None = field(default_factory=dict)


def at_rung(name: str, rung: str) -> str:
    return f"{name} at {rung}" if rung else name


def off_rung(name: str, rung: str) -> str:
    return name.removesuffix(at_rung("", rung))


def read_rungs(ladder: Any) -> list[Rung]:
    if ladder is None:
        return [Rung()]
    if not isinstance(ladder, list | dict) or not ladder:
        raise UserError(f"ladder is {ladder!r}.\n{_FORMS}")
    rungs = list(map(_rung, ladder.values() if isinstance(ladder, dict) else ladder))
    for rung, name in zip(rungs, ladder, strict=True):
        if isinstance(ladder, list):
            is_size = list(rung.settings) == ["size"]
            name = f"size {rung.settings['size']}" if is_size else label(rung.settings) or "base"
        if isinstance(name, bool) or name is None or not str(name).strip():
            raise UserError(
                f"YAML reads a rung's name as {json.dumps(name)}.\nPut a name in quotes."
            )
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
        raise UserError(f"a rung is {value!r}.\n{_FORMS}")
    settings = dict(value or {})
    tune = settings.pop("tune", None)
    if not isinstance(tune, dict | bool | None):
        raise UserError(f"a rung's tune is {tune!r}.\nGive settings with their values, or false.")
    return Rung("", settings, tune if isinstance(tune, dict) else None if tune is False else {})
