"""A comparison as one HTML file that needs nothing else."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lilm_lightning.atomic import write_text
from lilm_lightning.studies.compare import fairness, plot, tables
from lilm_lightning.studies.compare.comparison import Comparison


def plotted_metric(comparison: Comparison) -> str:
    """A benchmark's score has no curve, so the loss stands in, if it ranks the runs fairly."""
    if comparison.metric.startswith(("val/", "train/")):
        return comparison.metric
    return fairness.default_metric(comparison.runs)


def as_html(comparison: Comparison) -> str:
    metrics = [plotted_metric(comparison), "train/loss"]
    images = {
        metric: base64.b64encode(image).decode()
        for metric in metrics
        if fairness.can_rank(comparison.runs, metric)
        and (image := plot.draw(comparison.rows, metric, "svg"))
    }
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
