"""A comparison as one HTML file that needs nothing else."""

import base64
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lilm_lightning.atomic import explain_write_errors, replacing
from lilm_lightning.studies.compare import fairness, formats, notes, plots, tables
from lilm_lightning.studies.compare.comparison import Comparison
from lilm_lightning.studies.sweep.labels import label
from lilm_lightning.studies.sweep.study import at_rung


def plotted_metric(comparison: Comparison) -> str:
    """The metric to plot over training: the loss, if the compared one has no curve."""
    metric = comparison.metric
    has_curve = any(len(run.curves.get(metric, {})) > 1 for run in comparison.runs)
    if metric.startswith(("val/", "train/")) or (metric.startswith("eval/") and has_curve):
        return metric
    return fairness.default_metric(comparison.runs)


def main_plot(comparison: Comparison, image_format: str) -> bytes | None:
    if comparison.is_ladder:
        return plots.draw_ladder(comparison, image_format)
    return plots.draw_curves(comparison.rows, plotted_metric(comparison), image_format)


def _images(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, bytes | None, str]]:
    """The report's images, each with its heading and its caption."""
    comparison = comparisons[0]
    if comparison.is_ladder:
        caption = "Bars are the intervals given above. Hollow points are extrapolated."
        yield f"{comparison.metric} against FLOPs", main_plot(comparison, "svg"), caption
    caption = "A line is the mean of the seeds, and its band runs from the lowest to the highest."
    metrics = [*map(plotted_metric, comparisons), *["train/loss"] * (not comparison.is_ladder)]
    for metric, (rung, rows) in product(dict.fromkeys(metrics), comparison.rungs.items()):
        if fairness.can_rank(comparison.runs, metric):
            yield (
                at_rung(f"{metric} during training", rung),
                plots.draw_curves(rows, metric, "svg"),
                caption,
            )
    caption = "A star marks the chosen value, and a cross one whose trials diverged."
    yield "Tuning trials", plots.draw_tuning(comparison, "svg"), caption


def as_html(comparisons: Sequence[Comparison]) -> str:
    images = [
        (heading, base64.b64encode(image).decode(), caption)
        for heading, image, caption in _images(comparisons)
        if image
    ]
    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    return pages.get_template("report.html").render(
        comparisons=comparisons,
        columns=tables.columns(comparisons),
        legend=notes.legend(comparisons),
        sections=notes.sections(comparisons),
        seeds=sorted({seed for c in comparisons for row in c.rows for seed in row.scores}),
        images=images,
        label=label,
    )


def write_report(comparisons: Sequence[Comparison], path: Path) -> bool:
    """Write the report, and say whether the file has changed."""
    return _update(path, as_html(comparisons).encode())


def write_main_report(comparisons: Sequence[Comparison], artifacts: Path) -> bool:
    """Write a study's report, and the verdict and plot of its MLflow page. Say if any changed."""
    changes = [
        write_report(comparisons, artifacts / "report.html"),
        _update(artifacts / "verdict.md", formats.as_markdown(comparisons).encode()),
        _update(artifacts / "plot.png", main_plot(comparisons[0], "png")),
    ]
    return any(changes)


def _update(path: Path, content: bytes | None) -> bool:
    """Give a file this content, or delete it for None, and say whether that changed anything."""
    if content == (path.read_bytes() if path.is_file() else None):
        return False
    if content is None:
        with explain_write_errors(path):
            path.unlink()
    else:
        with replacing(path) as file:
            file.write(content)
    return True
