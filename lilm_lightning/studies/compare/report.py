"""A comparison as one HTML file that needs nothing else."""

import base64
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lilm_lightning.atomic import write_text
from lilm_lightning.studies.compare import fairness, ladder_plots, plot, tables
from lilm_lightning.studies.compare.comparison import Comparison
from lilm_lightning.studies.sweep.rungs import at_rung


def plotted_metric(comparison: Comparison) -> str:
    """A benchmark's score has no curve, so the loss stands in, if it ranks the runs fairly."""
    if comparison.metric.startswith(("val/", "train/")):
        return comparison.metric
    return fairness.default_metric(comparison.runs)


def main_plot(comparison: Comparison, image_format: str) -> bytes | None:
    if comparison.is_ladder:
        return ladder_plots.draw_ladder(comparison, image_format)
    return plot.draw(comparison.rows, plotted_metric(comparison), image_format)


def _images(comparison: Comparison) -> Iterator[tuple[str, bytes | None, str]]:
    """Each with its heading and its caption."""
    if comparison.is_ladder:
        caption = "Bars are the intervals given above. Hollow points are extrapolated."
        yield f"{comparison.metric} against FLOPs", main_plot(comparison, "svg"), caption
    caption = "A line is the mean of the seeds, and its band runs from the lowest to the highest."
    metrics = [plotted_metric(comparison), *["train/loss"] * (not comparison.is_ladder)]
    for metric, (rung, rows) in product(dict.fromkeys(metrics), comparison.rungs.items()):
        if fairness.can_rank(comparison.runs, metric):
            yield (
                at_rung(f"{metric} during training", rung),
                plot.draw(rows, metric, "svg"),
                caption,
            )
    caption = "A star marks the chosen value, and a cross one whose trials diverged."
    yield "Tuning trials", ladder_plots.draw_tuning(comparison, "svg"), caption


def as_html(comparison: Comparison) -> str:
    images = [
        (heading, base64.b64encode(image).decode(), caption)
        for heading, image, caption in _images(comparison)
        if image
    ]
    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    return pages.get_template("report.html").render(
        comparison=comparison,
        table=tables.summary_table(comparison),
        legend=tables.legend(comparison),
        sections=tables.sections(comparison),
        seeds=sorted({seed for row in comparison.rows for seed in row.scores}),
        images=images,
    )


def write_report(comparison: Comparison, path: Path) -> bool:
    """Whether the file has changed."""
    page = as_html(comparison)
    if path.is_file() and path.read_bytes() == page.encode():
        return False
    write_text(path, page)
    return True
