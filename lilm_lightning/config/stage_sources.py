"""`{stage: NAME, weight: W}` among a stage's sources, which stands for those of an earlier one."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lilm_lightning.data.batches.timeline import Pool, Stage
from lilm_lightning.data.read.source import Source, named_sources
from lilm_lightning.errors import UserError

Settings = dict[str, Any]


def without_stages(changes: Settings, earlier: Collection[str]) -> tuple[list[Settings], Settings]:
    """The entries that name a stage, checked, and the changes as the parser can take them."""
    data = changes.get("data")
    entries = _entries(data.get("train")) if isinstance(data, dict) else []
    named = list(filter(_names_stage, entries))
    if not named:
        return [], changes
    for entry in named:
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
    return named, changes | {"data": changes["data"] | {"train": own}}


def mixed(
    setting: Any, own: dict[str, Source], before: Sequence[Stage]
) -> tuple[dict[str, Source], tuple[Pool, ...]]:
    """A stage's sources, and its `pools`. The earlier ones come first, and so keep their names."""
    sources: list[Source] = []
    pools: list[Pool] = []
    for entry in filter(_names_stage, _entries(setting)):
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
    """Gives its place. One that is there already gains weight, as a copy would repeat its text."""
    for place, source in enumerate(sources):
        if source.weight and new.weight and replace(source, weight=new.weight) == new:
            sources[place] = replace(source, weight=source.weight + new.weight)
            return place
    sources.append(new)
    return len(sources) - 1


def _entries(setting: Any) -> list[Any]:
    return setting if isinstance(setting, list) else [setting]


def _names_stage(entry: Any) -> bool:
    return isinstance(entry, dict) and "stage" in entry
