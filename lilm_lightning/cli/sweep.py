import os
import shlex
from pathlib import Path

import yaml

from lilm_lightning.cli import compare
from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.arguments import CommandLine
from lilm_lightning.config.yaml_file import read_yaml
from lilm_lightning.errors import Stopped, UserError
from lilm_lightning.escaping import printable
from lilm_lightning.redaction import redact


def command(
    *settings: str,
    config: list[Path],
    jobs: int | None = None,
    slurm: list[str] | None = None,
    check: bool = False,
    command_line: list[str],
) -> int:
    """Run what a study still lacks, then compare its variants.

    Args:
        settings: Those of `lightning fit`. They go over the study's base, and under its variants.
        config: The study, and then any overlays, such as a hardware file.
        jobs: How many runs go at a time, sharing the GPUs or cores.
        slurm: Submit each run as a job, with submitit's options: partition=gpu timeout_min=240.
        check: Check the variants, prepare their data, print what they will cost, and stop.
    """
    if jobs is not None and jobs < 1:
        raise UserError(f"--jobs is {jobs}. Give at least 1.")

    with heavy_imports():
        from lilm_lightning.runs.provenance import software_tags
        from lilm_lightning.runs.recipe import keep_if_changed
        from lilm_lightning.runs.run_folder import RunFolder
        from lilm_lightning.studies.sweep.local import LocalRunner
        from lilm_lightning.studies.sweep.parent_run import parent_run
        from lilm_lightning.studies.sweep.pool import Runner
        from lilm_lightning.studies.sweep.progress import log_progress
        from lilm_lightning.studies.sweep.study_file import read_study, without_secrets
        from lilm_lightning.studies.sweep.study_recipe import study_recipe
        from lilm_lightning.studies.sweep.sweeper import Sweep
        from lilm_lightning.training.signals import StopSignals, outliving_readers

    path, *overlays = config
    study, content = read_study(path), read_yaml(path)
    shown = yaml.safe_dump(without_secrets(content), sort_keys=False, allow_unicode=True)
    line = CommandLine([*(f"--config={overlay}" for overlay in overlays), *settings])
    if ignored := line.flags.keys() & {"name", "seed_everything"}:
        raise UserError(f"--{min(ignored)} is not for a sweep.\nEdit the study's name or seeds.")
    study.layers += line.layers

    runner: Runner
    if slurm is None:
        runner = LocalRunner(jobs or 1)
    else:
        from lilm_lightning.studies.sweep.slurm import SlurmRunner

        runner = SlurmRunner(slurm, jobs, is_search=study.search is not None)
    sweep = Sweep(study, runner)
    if check:
        print(*map(printable, sweep.overview()), sep="\n")
        return 0
    recipe = study_recipe(study, path, content, line, sweep.code)
    signals = StopSignals()
    # The runs matter more than a terminal or a reader that has gone away.
    with outliving_readers(), signals.handled(), signals.on_second_ctrl_c(lambda: os._exit(130)):
        log_progress(*sweep.overview())
        try:
            with parent_run(sweep.folder, shown, use_mlflow=sweep.use_mlflow) as parent_id:
                keep_if_changed(RunFolder(sweep.folder.path / parent_id), recipe, software_tags())
                sweep.run(parent_id)
                compare.command([str(sweep.folder.path)])
                if sweep.has_crashes():
                    raise UserError(
                        "Some runs failed; see the notes.\n"
                        "The same command tries crashed ones again."
                    )
        except Stopped as stop:
            again = redact(shlex.join(["lightning", "sweep", *command_line]))
            log_progress(f"Stopped by {stop.signal.name}. Go on with: {again}")
            return 128 + stop.signal
    return 0
