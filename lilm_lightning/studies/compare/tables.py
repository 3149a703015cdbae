"""A comparison's table, as columns of text that a format then lays out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lilm_lightning.studies.compare.comparison import Comparison, Row
from lilm_lightning.studies.compare.statistics import Interval

UNKNOWN = "-"


@dataclass(frozen=True)
class Column:
    header: str
    cells: list[str]
    kind: Literal["name", "count", "speed", "score", "difference", "verdict"]
    #: For the three columns of a metric.
    comparison: Comparison | None = None

    @property
    def is_text(self) -> bool:
        return self.kind in ("name", "verdict")


def columns(comparisons: Sequence[Comparison]) -> list[Column]:
    """Give the names, the costs, and for each metric its score, difference and verdict."""
    first = comparisons[0]
    rows = first.rows
    names = [Column("variant", [row.variant.name for row in rows], "name")]
    if first.is_ladder:
        names.insert(0, Column("rung", [row.variant.rung for row in rows], "name"))
    costs = [
        Column("parameters", [_short(row.parameters) for row in rows], "count"),
        Column("tokens", [_short(row.tokens) for row in rows], "count"),
        Column("FLOPs", [f"{row.flops:.2e}" if row.flops else UNKNOWN for row in rows], "count"),
    ]
    if len(comparisons) == 1:
        speeds = [_short(row.average("perf/tokens_per_second")) for row in rows]
        costs.append(Column("tokens/s", speeds, "speed"))
    else:  # The metrics need the room.
        costs = [column for column in costs if len(set(column.cells)) > 1]
    scores = [column for comparison in comparisons for column in _metric_columns(comparison)]
    return [*names, Column("seeds", list(map(_seeds, rows)), "count"), *costs, *scores]


def lines(table: Sequence[Column]) -> list[list[str]]:
    """Give the header, and then each row."""
    return [list(line) for line in zip(*([c.header, *c.cells] for c in table), strict=True)]


def _metric_columns(comparison: Comparison) -> list[Column]:
    rows = comparison.rows
    means = [_estimate(row.mean, row.interval) for row in rows]
    gaps = [_estimate(g.mean, g.interval, "+") if (g := r.difference) else UNKNOWN for r in rows]
    return [
        Column(comparison.metric, means, "score", comparison),
        Column("difference", gaps, "difference", comparison),
        Column("verdict", [row.verdict for row in rows], "verdict", comparison),
    ]


def _seeds(row: Row) -> str:
    scored = len(row.scores)
    return f"{scored} of {scored + len(row.missing)}" if row.missing else str(scored)


def _short(number: float | None) -> str:
    """A number as three digits and a suffix, such as 262M."""
    if number is None:
        return UNKNOWN
    number = float(f"{number:.3g}")
    power = min(4, int(math.log10(max(number, 1)) // 3))
    return f"{number / 1000**power:g}{['', 'k', 'M', 'B', 'T'][power]}"


def _estimate(value: float | None, interval: Interval | None, sign: str = "") -> str:
    if value is None:
        return UNKNOWN
    form = ",.0f" if abs(value) >= 1000 else ".4f"
    margin = f" ± {(interval[1] - interval[0]) / 2:{form}}" if interval else ""
    return f"{value:{sign}{form}}{margin}"
