import re
import sys
from pathlib import Path
from typing import Literal

from lilm_lightning.atomic import replacing
from lilm_lightning.errors import UserError


def command(
    names: list[str],
    *,
    format: Literal["table", "json", "csv", "markdown"] = "table",
    metric: str | None = None,
    better: Literal["lower", "higher"] | None = None,
    baseline: str | None = None,
    report: Path | None = None,
    plot: Path | None = None,
) -> None:
    """Judge variants against a baseline, and write an HTML report.

    Runs that differ only in their seed count as one variant.

    Args:
        names: A study, or names and folders of runs.
        format: How to print the comparison.
        metric: By default val/loss, or val/bits_per_byte where tokenizers differ.
        better: For a metric whose name does not say.
        baseline: The variant to compare the others with. By default, the first.
        report: Write the HTML report to this file too.
        plot: Write the curves to this .png, .svg or .pdf file.
    """
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot is {plot}.\nGive a .png, .svg or .pdf file.")
    if report and report.suffix not in (".html", ".htm"):
        raise UserError(f"--report is {report}.\nGive an .html file.")

    from lilm_lightning.studies.compare import comparison, results, tables
    from lilm_lightning.studies.compare.plot import draw
    from lilm_lightning.studies.compare.report import plotted_metric, write_report
    from lilm_lightning.studies.sweep.parent_run import send_artifacts

    study = results.find_study(names[0]) if len(names) == 1 else None
    compared = comparison.compare(
        study.name if study else ", ".join(names),
        results.variants_of_study(study) if study else results.variants_of_runs(names),
        metric,
        baseline,
        better == "higher" if better else None,
    )
    print(tables.FORMATS[format](compared), end="", flush=True)

    if plot:
        if (image := draw(compared.rows, plotted_metric(compared), plot.suffix[1:])) is None:
            raise UserError("The runs have no curves to plot.\nLeave out --plot.")
        with replacing(plot) as file:
            file.write(image)
    if report:
        write_report(compared, report)
    lines, path = [], report or results.RUNS / "comparison.html"
    try:
        if study and (parent := study.parent_run()):
            # Another question gets a file of its own, beside the study's main report.
            question = "-".join(filter(None, ["report", metric, baseline, better]))
            path = parent.artifacts / f"{re.sub(r'[^A-Za-z0-9_-]+', '-', question)[:100]}.html"
            if write_report(compared, path):
                lines = send_artifacts(study)
        elif not report:
            write_report(compared, path)
    except UserError as error:  # Someone else's runs can still be read.
        print(f"{error}\nUse --report FILE to write it elsewhere.", file=sys.stderr)
    else:
        print(f"\nReport: {report or path}", *lines, sep="\n", file=sys.stderr)
