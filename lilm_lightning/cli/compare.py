import math
import re
import sys
from pathlib import Path
from typing import Literal

from lilm_lightning.atomic import replacing
from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.yaml_file import listed_names
from lilm_lightning.errors import UserError


def command(
    names: list[str] | None = None,
    *,
    format: Literal["table", "json", "csv", "markdown", "latex"] = "table",
    metric: list[str] | None = None,
    better: list[str] | None = None,
    baseline: str | None = None,
    report: Path | None = None,
    plot: Path | None = None,
    tuning_plot: Path | None = None,
    flops: float | None = None,
) -> None:
    """Judge variants against a baseline, and write an HTML report.

    Runs that differ only in their seed count as one variant.

    Args:
        names: A study, or names and folders of runs.
        format: How to print the comparison.
        metric: One or several. By default the study's, or else the val or test loss, or the bits
            per byte where tokenizers differ.
        better: lower or higher for each metric, if a name does not say.
        baseline: The variant to compare the others with. By default, the first.
        report: Write the HTML report to this file too.
        plot: Write the curves, or a ladder's loss against FLOPs, to this .png, .svg or .pdf file.
        tuning_plot: Write the trials' loss against each tuned setting to such a file.
        flops: Extrapolate a ladder to where the baseline takes so many. By default, one rung on.
    """
    for flag, image_path in (("plot", plot), ("tuning_plot", tuning_plot)):
        if image_path and image_path.suffix not in (".png", ".svg", ".pdf"):
            raise UserError(f"--{flag} is {image_path}.\nGive a .png, .svg or .pdf file.")
    if flops is not None and not 0 < flops < math.inf:
        raise UserError(f"--flops is {flops:g}.\nGive a number above 0, as in 1e18.")
    if report and report.suffix not in (".html", ".htm"):
        raise UserError(f"--report is {report}.\nGive an .html file.")
    # In `compare --metric val/loss width`, the flag has taken the names too.
    if not names and better and not set(listed_names(better)) <= {"lower", "higher"}:
        better, names = better[:1], better[1:]
    if not names and metric:
        metric, names = metric[:1], metric[1:]
    if not names:
        raise UserError("There is nothing to compare.\nName a study or runs, before any flag.")
    metrics = list(dict.fromkeys(listed_names(metric or [])))
    directions = listed_names(better or [])
    if metric is not None and not metrics:
        raise UserError("--metric is empty.\nGive names, as in --metric val/loss,val/exact_match.")
    if unknown := set(directions) - {"lower", "higher"}:
        raise UserError(f"--better is {min(unknown)}.\nGive lower or higher for each metric.")

    with heavy_imports():
        from lilm_lightning.checkpoints.finding import RUNS
        from lilm_lightning.studies.compare import comparison, formats, results

    study = results.find_study(names[0]) if len(names) == 1 else None
    compared = comparison.compare(
        study.name if study else ", ".join(names),
        results.variants_of_study(study) if study else results.variants_of_runs(names),
        metrics or (study.index().metrics if study else []),
        baseline,
        [word == "higher" for word in directions],
        flops,
    )
    if flops and not compared[0].is_ladder:
        raise UserError("--flops extrapolates a study that has a ladder.\nLeave it out.")
    print(formats.FORMATS[format](compared), end="", flush=True)

    with heavy_imports():  # The table has not waited for matplotlib.
        from lilm_lightning.studies.compare.plots import draw_tuning
        from lilm_lightning.studies.compare.report import main_plot, write_main_report, write_report
        from lilm_lightning.studies.sweep.parent_run import send_artifacts

    for flag, image_path, draw, what in (
        ("plot", plot, main_plot, "curves"),
        ("tuning_plot", tuning_plot, draw_tuning, "finished trials of a numeric setting"),
    ):
        if image_path:
            if (image := draw(compared[0], image_path.suffix[1:])) is None:
                raise UserError(f"The runs have no {what} to plot.\nLeave out --{flag}.")
            with replacing(image_path) as file:
                file.write(image)
    if report:
        write_report(compared, report)
    lines, path = [], report or RUNS / "comparison.html"
    try:
        if study and (parent := study.parent_run()):
            # Another question gets a file of its own, beside the study's main report.
            target = f"{flops:g}" if flops else None
            question = "-".join(filter(None, ["report", *metrics, baseline, *directions, target]))
            path = parent.artifacts / f"{re.sub(r'[^A-Za-z0-9_-]+', '-', question)[:100]}.html"
            if question == "report":
                has_changed = write_main_report(compared, parent.artifacts)
            else:
                has_changed = write_report(compared, path)
            if has_changed:
                lines = send_artifacts(study)
        elif not report:
            write_report(compared, path)
    except UserError as error:  # Someone else's runs can still be read.
        print(f"{error}\nUse --report FILE to write it elsewhere.", file=sys.stderr)
    else:
        print(f"\nReport: {report or path}", *lines, sep="\n", file=sys.stderr)
