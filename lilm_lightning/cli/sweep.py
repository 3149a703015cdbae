import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.cli import compare
from lilm_lightning.config.command_line import flag_value
from lilm_lightning.config.yaml_file import read_yaml
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.run_folder import Status
from lilm_lightning.studies.sweep.study_file import read_study


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning sweep",
        usage="%(prog)s --config STUDY [--config OVERLAY] [options] [--SETTING VALUE ...]",
        description="Run what a study still lacks, then compare its variants. Overlays and the "
        "settings of `lightning fit` go over the study's base, and under its variants.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-c", "--config", type=Path, action="append", required=True, help="The study first.")
    add("--jobs", type=int, metavar="N", help="Runs at a time, sharing the GPUs or cores.")
    add(
        "--slurm",
        nargs="*",
        metavar="KEY=VALUE",
        help="Submit each run as a job, with submitit's options: partition=gpu timeout_min=240.",
    )
    add("--check", action="store_true", help="Check the variants, prepare their data, and stop.")
    return parser


def _flag_layers(flags: list[str]) -> list[dict[str, Any]]:
    layers, words = [], iter(flags)
    for word in words:
        key, has_value, text = word.partition("=")
        if not key.startswith("--") or not (has_value or (text := next(words, ""))):
            raise UserError(f"Cannot make sense of {word}.\nGive a setting as --KEY VALUE.")
        if key in ("--name", "--seed_everything"):
            raise UserError(f"{key} does not apply to a sweep.\nEdit the study's name or seeds.")
        key = key.removeprefix("--")
        layers.append({key: flag_value(key, text)})
    return layers


def run(arguments: list[str]) -> int:
    options, flags = _parser().parse_known_args(arguments)
    if options.jobs is not None and options.jobs < 1:
        raise UserError(f"--jobs is {options.jobs}. Give at least 1.")
    path, *overlays = options.config
    study = read_study(path)
    study.layers += [*map(read_yaml, overlays), *_flag_layers(flags)]

    from lilm_lightning.studies.sweep.pool import Interrupted, Runner
    from lilm_lightning.studies.sweep.sweeper import Sweep

    runner: Runner
    if options.slurm is None:
        from lilm_lightning.studies.sweep.local import LocalRunner

        runner = LocalRunner(options.jobs or 1)
    else:
        from lilm_lightning.studies.sweep.slurm import SlurmRunner

        runner = SlurmRunner(options.slurm, options.jobs, is_search=study.search is not None)
    sweep = Sweep(study, runner)
    print(*sweep.overview(), sep="\n", file=sys.stdout if options.check else sys.stderr)
    if options.check:
        return 0
    sweep.parent.open(yaml.safe_dump(redact(read_yaml(path)), sort_keys=False, allow_unicode=True))
    status: Status = "FAILED"
    try:
        sweep.run()
        compare.run([str(sweep.folder.path)])
        status = "FAILED" if sweep.has_crashes() else "FINISHED"
    except Interrupted as stop:
        status = "KILLED"
        command = redact(shlex.join(["lightning", "sweep", *arguments]))
        print(f"Stopped by {stop.signal.name}. Go on with: {command}", file=sys.stderr)
        return 128 + stop.signal
    finally:
        for line in sweep.parent.close(status):
            print(line, file=sys.stderr)
    if status == "FAILED":
        raise UserError(
            "Some runs failed; see the notes.\nThe same command tries crashed ones again."
        )
    return 0
