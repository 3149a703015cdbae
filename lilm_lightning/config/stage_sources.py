"""`{stage: NAME, weight: W}` among a stage's sources, which stands for those of an earlier one."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lilm_lightning.data.batches.timeline import Stage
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
) -> tuple[dict[str, Source], tuple[range, ...]]:
    """A stage's sources, and its `pools`. The earlier ones come first, and so keep their names."""
    sources: list[Source] = []
    pools: list[range] = []
    for entry in filter(_names_stage, _entries(setting)):
        stage = next(stage for stage in before if stage.name == str(entry["stage"]))
        taken, at = list(stage.train.values()), len(sources)
        is_by_size = len(taken) > 1 and taken[0].weight is None
        for pool in [range(len(taken))] if is_by_size else stage.pools:
            pools.append(range(at + pool.start, at + pool.stop))
        total = sum(source.weight or 1 for source in taken)
        whole = entry.get("weight", 1)
        sources += [replace(s, weight=whole * ((s.weight or 1) / total)) for s in taken]
    return named_sources([*sources, *own.values()], "train") if sources else own, tuple(pools)


def _entries(setting: Any) -> list[Any]:
    return setting if isinstance(setting, list) else [setting]


def _names_stage(entry: Any) -> bool:
    return isinstance(entry, dict) and "stage" in entry
