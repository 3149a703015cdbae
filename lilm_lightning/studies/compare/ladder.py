"""What a variant's rungs show together: whether its gain lasts, and what the next would give."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from lilm_lightning.studies.compare import scaling
from lilm_lightning.studies.compare.comparison import Comparison, Row
from lilm_lightning.studies.compare.scaling import Extrapolation, Forecast, Trend
from lilm_lightning.studies.compare.statistics import Interval

_LOSSES = ("loss", "bits_per_byte")
_LEAST_GROWTH = 1.1


@dataclass
class Series:
    """One variant, up the ladder."""

    name: str
    #: Its row at each rung, with the baseline's.
    pairs: list[tuple[Row, Row]]
    #: None for the baseline.
    trend: Trend | None = None
    trend_text: str = ""
    #: The extrapolations of its score, and of its difference from the baseline.
    score: Extrapolation | None = None
    gap: Extrapolation | None = None
    why_no_extrapolation: str = ""

    @property
    def scored(self) -> list[tuple[Row, Row]]:
        """The rungs that have enough seeds to tell their noise."""
        return [(row, baseline) for row, baseline in self.pairs if len(gaps(row, baseline)) > 1]

    @property
    def failure(self) -> str:
        """A sentence on failed runs, if any. They may be just those that would have done badly."""
        for row in (row for pair in self.pairs for row in pair):
            trials = row.variant.trials
            is_untunable = trials and all(trial.state == "diverged" for trial in trials)
            if is_untunable or any(run.is_failure for run in row.missing):
                return f"runs of {row.variant.title} failed."
        return ""


def gaps(row: Row, baseline: Row) -> dict[int, float]:
    return {
        s: score - baseline.scores[s] for s, score in row.scores.items() if s in baseline.scores
    }


def all_series(comparison: Comparison) -> list[Series]:
    """Each variant's series, with the baseline's first."""
    by_name: dict[str, Series] = {}
    for rows in comparison.rungs.values():
        for row in rows:
            name = row.variant.name
            by_name.setdefault(name, Series(name, [])).pairs.append((row, rows[0]))
    for number, series in enumerate(by_name.values()):
        if number:
            _judge(series, comparison, variants=len(by_name) - 1)
        if comparison.metric.endswith(_LOSSES):
            series.why_no_extrapolation = series.failure or _extrapolate(series, comparison)
    return list(by_name.values())


def _judge(series: Series, comparison: Comparison, variants: int) -> None:
    scored, sign = series.scored, 1 if comparison.higher_is_better else -1
    if series.failure or len(scored) < 2:
        series.trend = Trend("cannot be told")
        series.trend_text = series.failure or "that takes two rungs with two seeds each."
        return
    gains = [{seed: sign * gap for seed, gap in gaps(*pair).items()} for pair in scored]
    errors = [row.difference.example_errors if row.difference else () for row, _ in scored]
    trend = series.trend = scaling.trend(gains, variants, errors)
    ends = [(fmean(gains[n].values()), scored[n][0].variant.rung) for n in (0, -1)]
    text = "it " + " and ".join(
        f"{'loses' if gain < 0 else 'gains'} {abs(gain):.4f} at {rung}" for gain, rung in ends
    )
    if trend.change is not None and trend.interval:
        change = f"{abs(trend.change):.4f} ± {trend.interval[1] - trend.change:.4f}"
        text += f", a change of {change} for the {'worse' if trend.change < 0 else 'better'}"
    series.trend_text = f"{text}."


def _extrapolate(series: Series, comparison: Comparison) -> str:
    """Fill in the series' extrapolations, or return the reason why there are none."""
    if len(scored := series.scored) < 3:
        return "that takes three rungs with two seeds each, so that one can be left out."
    own, base = ([pair[side].flops or 0 for pair in scored] for side in (0, 1))
    if any(not 0 < a * _LEAST_GROWTH < b for flops in (own, base) for a, b in pairwise(flops)):
        return "its FLOPs do not grow from rung to rung."
    target = comparison.target_flops or base[-1] ** 2 / base[-2]
    # No farther beyond the ladder than the ladder is long.
    if not base[-1] < target <= (farthest := base[-1] ** 2 / base[0]):
        return f"its rungs reach from above {base[-1]:.2e} to {farthest:.2e} FLOPs."
    target *= own[-1] / base[-1]
    series.score = scaling.extrapolate(own, [[*row.scores.values()] for row, _ in scored], target)
    if series.trend:
        differences = [[*gaps(*pair).values()] for pair in scored]
        series.gap = scaling.extrapolate(own, differences, target, is_gap=True)
    return ""


def _range(interval: Interval, sign: str) -> str:
    return " to ".join(f"{end:{sign}.4f}" for end in interval)


def _extrapolation_lines(series: Series, metric: str) -> list[str]:
    """Give the forecasts in one line, and a line for each that failed its check."""
    forecasts, failures, flops = [], [], 0.0
    for what, found, sign in ((metric, series.score, ""), ("difference", series.gap, "+")):
        if found and (ahead := found.ahead):
            forecasts.append(f"{what} {ahead.median:{sign}.4f} ({_range(ahead.interval, sign)})")
            flops = ahead.flops
        elif found:
            failures.append(
                f"{what} is not extrapolated, as its check failed: the smaller rungs put "
                f"{series.scored[-1][0].variant.rung} at {_range(found.check.interval, sign)}, "
                f"but it gave {found.measured:{sign}.4f}."
            )
    return [f"{', '.join(forecasts)} at {flops:.2e} FLOPs."] * bool(forecasts) + failures


def _repetition(series: Series) -> str:
    """A warning if the extrapolated run would repeat its text, which would stall its loss."""
    if not (ahead := series.score and series.score.ahead):
        return ""
    below, top = (row for row, _ in series.scored[-2:])
    assert below.flops and top.flops
    rungs_on = math.log(ahead.flops / top.flops) / math.log(top.flops / below.flops)
    before, epochs = (row.variant.runs[0].facts.epochs for row in (below, top))
    then = {name: n * (n / (before.get(name) or n)) ** rungs_on for name, n in epochs.items() if n}
    growing = [name for name in then if then[name] > max(1, epochs[name] * _LEAST_GROWTH)]
    if not (name := max(growing, key=then.__getitem__, default="")):
        return ""
    return (
        f"that may not hold: {top.variant.rung} reads {name} {epochs[name]:.2g} times, and the "
        f"larger run would read it {then[name]:.2g} times. Give it more text."
    )


def sections(comparison: Comparison) -> dict[str, list[tuple[str, str]]]:
    found = all_series(comparison)
    return {
        "As the size grows": [
            (s.name, f"{s.trend.verdict}: {s.trend_text}") for s in found if s.trend
        ],
        "Extrapolation, with 95% intervals that assume nothing stalls the loss above the ladder": [
            *((s.name, line) for s in found for line in _extrapolation_lines(s, comparison.metric)),
            *[(s.name, line) for s in found if (line := _repetition(s))][:1],
        ],
        "Notes": [
            (s.name, f"not extrapolated: {s.why_no_extrapolation}")
            for s in found
            if s.why_no_extrapolation
        ],
    }


def _fields(name: str, value: float | None, interval: Interval | None) -> dict[str, Any]:
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _forecast_fields(name: str, found: Forecast | None) -> dict[str, Any]:
    return _fields(name, found.median, found.interval) if found else _fields(name, None, None)


def records(comparison: Comparison) -> dict[str, dict[str, Any]]:
    """For each variant, flat fields for JSON and CSV."""
    found = {}
    for series in all_series(comparison):
        trend = series.trend
        record: dict[str, Any] = {"trend": trend.verdict if trend else "baseline"}
        change, interval = (trend.change, trend.interval) if trend else (None, None)
        record |= _fields("gain_change", change, interval)
        aheads = [each.ahead for each in (series.score, series.gap) if each and each.ahead]
        record["extrapolated_flops"] = aheads[0].flops if aheads else None
        for name, each in (("mean", series.score), ("difference", series.gap)):
            record |= _forecast_fields(f"extrapolated_{name}", each.ahead if each else None)
            record |= _forecast_fields(f"left_out_{name}", each.check if each else None)
        found[series.name] = record
    return found
