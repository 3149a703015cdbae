"""A metric against tokens and against FLOPs, with a band over the seeds."""

import io
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from lilm_lightning.escaping import printable
from lilm_lightning.studies.compare.comparison import Row
from lilm_lightning.studies.compare.results import Run

Array = NDArray[np.float64]

_MOST_POINTS = 200
_MARKERS = "osD^v"
# Loss falls so steeply at first that the rest would look flat.
_START_OFF_THE_SCALE = 0.1


def band(runs: Sequence[Run], metric: str, cost: str) -> tuple[Array, Array]:
    """The cost so far at the steps that all runs have logged, and each run's values at them."""
    curves = [run.curves.get(key, {}) for run in runs for key in (cost, metric)]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if not steps:
        return np.empty(0), np.empty((len(runs), 0))
    points = np.array([[curve[step] for step in steps] for curve in curves])
    blocks = np.array_split(points, min(len(steps), _MOST_POINTS), axis=1)
    points = np.stack([block.mean(axis=1) for block in blocks], axis=1)
    return points[0], points[1::2]


def draw(rows: Sequence[Row], metric: str, image_format: str) -> bytes | None:
    """None if no run has the metric as a curve."""
    figure = Figure(figsize=(10, 4.2 + 0.2 * (len(rows) // 4)), layout="constrained")
    by_tokens, by_flops = figure.subplots(1, 2, sharey=True)
    lines, in_view = {}, []
    for number, row in enumerate(rows):
        for axes, cost in ((by_tokens, "train/tokens"), (by_flops, "train/flops")):
            x, values = band(row.variant.runs, metric, cost)
            if not len(x):
                continue
            in_view.append(values[:, x >= _START_OFF_THE_SCALE * x[-1]].ravel())
            color = f"C{number % 10}"
            marker = _MARKERS[(number + number // 10) % len(_MARKERS)] if len(x) < 20 else None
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
    add_legend(figure, lines)
    return encoded(figure, image_format)


def add_legend(figure: Figure, lines: Mapping[str, Artist]) -> None:
    names = [printable(name) for name in lines]
    legend = figure.legend(
        [*lines.values()], names, loc="outside upper center", ncols=4, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def encoded(figure: Figure, image_format: str) -> bytes:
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
