"""The rules for choosing a variant's tuned settings, by a grid or by a search."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from lilm_lightning.studies.sweep.labels import shown
from lilm_lightning.studies.sweep.study import Range, Settings, Space, combinations

# A best value this close to the end of its range, as a share of the range, may not be the best.
_EDGE = 0.05


def tuning_metric(space: Space) -> str:
    return "val/bits_per_byte" if "data.tokenizer" in space else "val/loss"


def choices_to_check(space: Space, *, is_search: bool) -> list[Settings]:
    """A grid's combinations, or each listed value and range end of a search, one at a time."""
    if not is_search:
        return combinations(space)
    ends = {key: [v.low, v.high] if isinstance(v, Range) else v for key, v in space.items()}
    first = {key: values[0] for key, values in ends.items()}
    return [first, *(first | {key: v} for key, values in ends.items() for v in values[1:])]


def best_choice(scores: Iterable[tuple[float | None, Settings]]) -> Settings | None:
    scored = [(s, choice) for s, choice in scores if s is not None and math.isfinite(s)]
    return min(scored, key=lambda pair: pair[0])[1] if scored else None


def edge_warnings(space: Space, best: Settings) -> list[str]:
    return [
        f"the best {key}, {shown(key, best[key])}, is at the edge of the values tried. Widen them."
        for key, values in space.items()
        if _is_at_edge(best[key], values)
    ]


def _is_at_edge(value: Any, values: list[Any] | Range) -> bool:
    if value == 0:  # As far as a dropout or a decay can go.
        return False
    if isinstance(values, Range):
        scale: Callable[[float], float] = math.log if values.log else float
        share = (scale(value) - scale(values.low)) / (scale(values.high) - scale(values.low))
        return not _EDGE < share < 1 - _EDGE
    are_numbers = all(type(other) in (int, float) for other in values)
    return are_numbers and len(values) > 1 and value in (min(values), max(values))
