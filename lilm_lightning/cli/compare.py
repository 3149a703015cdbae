import argparse
import re
import sys
from pathlib import Path

from lilm_lightning.atomic import replacing
from lilm_lightning.errors import UserError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning compare",
        description="Judge variants against a baseline, and write an HTML report. Runs that "
        "differ only in their seed count as one variant.",
    )
    add = parser.add_argument
    add("targets", metavar="NAME", nargs="+", help="A study, or names and folders of runs.")
    add("--format", choices=("table", "json", "csv", "markdown"), default="table")
    add("--metric", help="By default val/loss, or val/bits_per_byte where tokenizers differ.")
    add("--better", choices=("lower", "higher"), help="For a metric whose name does not say.")
    add("--baseline", metavar="VARIANT", help="By default, the first.")
    add("--report", type=Path, metavar="FILE", help="Write the HTML report here too.")
    add("--plot", type=Path, metavar="FILE", help="Write the curves to a .png, .svg or .pdf.")
    return parser


def run(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot is {options.plot}.\nGive a .png, .svg or .pdf file.")
    if options.report and options.report.suffix not in (".html", ".htm"):
        raise UserError(f"--report is {options.report}.\nGive an .html file.")

    from lilm_lightning.studies.compare import comparison, plot, report, results, tables
    from lilm_lightning.studies.sweep import parent_run

    study = results.find_study(options.targets[0]) if len(options.targets) == 1 else None
    compared = comparison.compare(
        study.name if study else ", ".join(options.targets),
        results.study_arms(study) if study else results.loose_arms(options.targets),
        options.metric,
        options.baseline,
        options.better == "higher" if options.better else None,
    )
    print(tables.FORMATS[options.format](compared), end="", flush=True)

    if options.plot:
        image = plot.draw(compared.rows, report.plotted_metric(compared), options.plot.suffix[1:])
        if image is None:
            raise UserError("The runs have no curves to plot.\nLeave out --plot.")
        with replacing(options.plot) as file:
            file.write(image)
    if options.report:
        report.write_report(compared, options.report)
    lines, path = [], options.report or results.RUNS / "comparison.html"
    try:
        if study and (parent := study.parent_run()):
            # Another question gets a file of its own, beside the study's main report.
            question = filter(None, ["report", options.metric, options.baseline, options.better])
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", "-".join(question))[:100]
            path = parent.artifacts / f"{name}.html"
            if report.write_report(compared, path):
                lines = parent_run.send_artifacts(study)
        elif not options.report:
            report.write_report(compared, path)
    except UserError as error:  # Someone else's runs can still be read.
        print(f"{error}\nUse --report FILE to write it elsewhere.", file=sys.stderr)
    else:
        print(f"\nReport: {options.report or path}", *lines, sep="\n", file=sys.stderr)
    return 0
