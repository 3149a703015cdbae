"""The plots of a comparison: curves over training, a ladder's scores, and the tuning trials."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from lilm_lightning.escaping import printable
from lilm_lightning.studies.compare.comparison import Comparison, Row
from lilm_lightning.studies.compare.ladder import all_series
from lilm_lightning.studies.compare.results import Run, VariantRuns
from lilm_lightning.studies.compare.scaling import Extrapolation
from lilm_lightning.studies.compare.statistics import Interval

Array = NDArray[np.float64]
#: FLOPs, a mean and its interval.
Point = tuple[float, float, Interval | None]

_MARKERS = "osD^v"
_COLUMNS = 3
_MOST_POINTS = 200
# Loss falls so steeply at first that the rest would look flat.
_START_OFF_THE_SCALE = 0.1
_MOST_TICKS = 8
# A rate that is far too high would flatten the rest. This much above a line's best stays in view.
_IN_VIEW = 0.25


def _curves_by_cost(runs: Sequence[Run], metric: str, cost: str) -> tuple[Array, Array]:
    """The cost so far at the steps that all runs have logged, and each run's values at them."""
    curves = [run.curves.get(key, {}) for run in runs for key in (cost, metric)]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if not steps:
        return np.empty(0), np.empty((len(runs), 0))
    points = np.array([[curve[step] for step in steps] for curve in curves])
    blocks = np.array_split(points, min(len(steps), _MOST_POINTS), axis=1)
    points = np.stack([block.mean(axis=1) for block in blocks], axis=1)
    return points[0], points[1::2]


def draw_curves(rows: Sequence[Row], metric: str, image_format: str) -> bytes | None:
    """Plot a metric against tokens and against FLOPs. None if no run has it as a curve."""
    figure = _figure(len(rows))
    by_tokens, by_flops = figure.subplots(1, 2, sharey=True)
    lines, in_view = {}, []
    for number, row in enumerate(rows):
        for axes, cost in ((by_tokens, "train/tokens"), (by_flops, "train/flops")):
            x, values = _curves_by_cost(row.variant.runs, metric, cost)
            if not len(x):
                continue
            in_view.append(values[:, x >= _START_OFF_THE_SCALE * x[-1]].ravel())
            color, marker = _color(number), _marker(number) if len(x) < 20 else None
            (line,) = axes.plot(x, values.mean(0), color=color, marker=marker, markersize=4)
            axes.fill_between(x, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
            lines[row.variant.name] = line
    finite = [value for values in in_view for value in values if np.isfinite(value)]
    if not finite:
        return None
    margin = (max(finite) - min(finite)) / 20 or 0.1
    by_tokens.set_ylim(min(finite) - margin, max(finite) + margin)
    by_tokens.set_ylabel(metric, parse_math=False)
    for axes, unit in ((by_tokens, "tokens"), (by_flops, "FLOPs")):
        axes.set_xlabel(unit)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    _add_legend(figure, lines)
    return _encode(figure, image_format)


def draw_ladder(comparison: Comparison, image_format: str) -> bytes | None:
    """Plot the final scores and their differences against FLOPs. None if there is no score."""
    found = all_series(comparison)
    figure = _figure(len(found))
    scores, *gaps = figure.subplots(1, min(len(found), 2), sharex=True, squeeze=False)[0]
    lines = {}
    for number, series in enumerate(found):
        rows = [(row.flops, row) for row, _ in series.pairs if row.flops]
        means = [(x, row.mean, row.interval) for x, row in rows if row.mean is not None]
        if means:
            lines[series.name] = _draw_series(scores, means, series.score, number)
        if differences := [(x, gap.mean, gap.interval) for x, r in rows if (gap := r.difference)]:
            _draw_series(gaps[0], differences, series.gap, number)
    if not lines:
        return None
    scores.set_ylabel(printable(comparison.metric), parse_math=False)
    for axes in gaps:
        axes.axhline(0, color="C0", lw=1)
        axes.set_ylabel(printable(f"difference from {found[0].name}"), parse_math=False)
    for axes in (scores, *gaps):
        axes.set(xscale="log", xlabel="FLOPs")
        axes.grid(alpha=0.3)
    _add_legend(figure, lines)
    return _encode(figure, image_format)


def _draw_series(
    axes: Axes, points: Sequence[Point], beyond: Extrapolation | None, number: int
) -> Artist:
    color = _color(number)
    style: dict[str, Any] = {"color": color, "marker": _marker(number), "markersize": 5}
    x, y, _ = zip(*points, strict=True)
    (line,) = axes.plot(x, y, **style)
    if ahead := beyond.ahead if beyond else None:
        ends = [x[-1], ahead.flops], [y[-1], ahead.median]
        axes.plot(*ends, ls=":", markevery=[1], markerfacecolor="white", zorder=3, **style)
        points = [*points, (ahead.flops, ahead.median, ahead.interval)]
    for flops, _, interval in points:
        if interval:
            axes.plot([flops, flops], interval, color=color, marker="_", lw=1, alpha=0.7)
    return line


def draw_tuning(comparison: Comparison, image_format: str) -> bytes | None:
    """Plot the trials' scores against each tuned number. None if no such trial has finished.

    There is a line for each variant. In a ladder, a variant has panels of its own, with a line for
    each rung.
    """
    panels: dict[tuple[str, str], list[VariantRuns]] = {}
    for variant in (row.variant for row in comparison.rows):
        for key in variant.trials[0].choice if variant.trials else ():
            if any(map(math.isfinite, _profile(variant, key).values())):
                panels.setdefault((key, variant.name if variant.rung else ""), []).append(variant)
    if not panels:
        return None
    names = list(dict.fromkeys(row.variant.rung or row.variant.name for row in comparison.rows))
    shades = matplotlib.colormaps["viridis"](np.linspace(0.8, 0, len(names)))
    columns, height = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(10, 0.6 + 3.6 * height), layout="constrained")
    grid = figure.subplots(height, columns, sharey=True, squeeze=False).ravel()
    lines: dict[str, Artist] = {}
    in_view = []
    for axes, ((key, title), variants) in zip(grid, panels.items(), strict=False):
        for variant in variants:
            number = names.index(name := variant.rung or variant.name)
            color = shades[number] if variant.rung else _color(number)
            lines[name], scores = _draw_profile(axes, variant, key, color)
            is_loss = variant.tuning_sign > 0
            top = min(scores) + abs(min(scores)) * _IN_VIEW if is_loss else math.inf
            in_view += [min(score, top) for score in scores]
        values = sorted({value for variant in variants for value in _profile(variant, key)})
        axes.set_xscale("log" if 0 < 4 * values[0] <= values[-1] else "linear")
        if len(values) <= _MOST_TICKS:
            axes.set_xticks(values, [f"{value:.3g}" for value in values])
            axes.set_xticks([], minor=True)
        axes.set_title(printable(title), parse_math=False)
        axes.set_xlabel(printable(key), parse_math=False)
        axes.grid(alpha=0.3)
    for axes in grid[len(panels) :]:
        axes.remove()
    for axes in grid[::columns]:
        axes.set_ylabel(printable(variants[0].tuning_metric), parse_math=False)
    margin = (max(in_view) - min(in_view)) / 15 or 0.1
    grid[0].set_ylim(min(in_view) - margin, max(in_view) + margin)
    _add_legend(figure, {name: lines[name] for name in names if name in lines})
    return _encode(figure, image_format)


def _profile(variant: VariantRuns, key: str) -> dict[float, float]:
    """For each value, the best score over the other tuned settings. Infinite if all diverged."""
    best: dict[float, float] = {}
    for trial in variant.trials:
        has_ended = trial.score is not None or trial.state == "diverged"
        if has_ended and type(trial.choice.get(key)) in (int, float):
            score = math.nan if trial.score is None else variant.tuning_sign * trial.score
            score = math.inf if math.isnan(score) else score
            best[trial.choice[key]] = min(score, best.get(trial.choice[key], math.inf))
    return {value: variant.tuning_sign * best[value] for value in sorted(best)}


def _draw_profile(
    axes: Axes, variant: VariantRuns, key: str, color: Any
) -> tuple[Artist, list[float]]:
    profile = _profile(variant, key)
    finite = {value: score for value, score in profile.items() if math.isfinite(score)}
    (line,) = axes.plot([*finite], [*finite.values()], color=color, marker="o", markersize=4)
    for trial in variant.trials:
        if trial.is_chosen and (value := trial.choice[key]) in finite:
            axes.plot(value, finite[value], color=color, marker="*", markersize=14)
    for value in sorted(profile.keys() - finite.keys()):
        axes.plot(value, 0.97, color=color, marker="x", transform=axes.get_xaxis_transform())
    return line, [*finite.values()]


def _figure(lines: int) -> Figure:
    """A figure with room for a legend of so many lines."""
    return Figure(figsize=(10, 4.2 + 0.2 * (lines // 4)), layout="constrained")


def _color(number: int) -> str:
    return f"C{number % 10}"


def _marker(number: int) -> str:
    return _MARKERS[(number + number // 10) % len(_MARKERS)]


def _add_legend(figure: Figure, lines: Mapping[str, Artist]) -> None:
    names = [printable(name) for name in lines]
    legend = figure.legend(
        [*lines.values()], names, loc="outside upper center", ncols=4, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _encode(figure: Figure, image_format: str) -> bytes:
    image = io.BytesIO()
    # The same bytes for the same results. Text stays text, so a browser's fonts draw any script.
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lilm"})
    with style, warnings.catch_warnings():
        if image_format == "svg":
            warnings.filterwarnings("ignore", message="Glyph .* missing")
        # By this mark, a corpus folder that holds the image knows to skip it.
        mark = "Software" if image_format == "png" else "Creator"
        metadata: dict[str, str | None] = {mark: "lilm-lightning compare"}
        if image_format == "svg":
            metadata["Date"] = None
        figure.savefig(image, format=image_format, metadata=metadata, dpi=110)
    return image.getvalue()
