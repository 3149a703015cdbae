"""Running jobs on a SLURM cluster, through submitit."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.config.checking import check_trainer_for_elsewhere, stated_devices
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.trial_dir import SETTLED

try:
    import submitit
    from submitit.core.utils import FailedJobError
except ModuleNotFoundError as error:
    raise UserError("--slurm needs submitit.\nInstall it with: pip install submitit") from error

# A job saves and goes back into the queue so many seconds before its time is up.
_DEFAULTS = {"timeout_min": 240, "slurm_signal_delay_s": 300, "stderr_to_stdout": True}
_SHARED_OPTIONS = ("timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")
_SLURM_OPTIONS = (
    *("partition", "account", "qos", "constraint", "gres", "exclude", "nodelist", "exclusive"),
    *("comment", "setup", "srun_args", "signal_delay_s", "additional_parameters"),
)
_SECONDS_BETWEEN_SQUEUES = 10
# A search that starts all its trials at once learns nothing from them.
_TRIALS_AT_ONCE = 4


class Queue:
    """The user's jobs that have not ended. Unlike sacct, squeue needs no accounting database."""

    def __init__(self) -> None:
        self.ids: set[str] = set()
        self._read_at: float | None = None

    def __contains__(self, job_id: str) -> bool:
        if self._read_at is None or time.monotonic() > self._read_at + _SECONDS_BETWEEN_SQUEUES:
            command = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
            answer = subprocess.run(command, capture_output=True, text=True)
            # While the controller does not answer, the jobs count as going on.
            if answer.returncode == 0:
                self.ids = set(answer.stdout.split())
            self._read_at = time.monotonic()
        return job_id in self.ids


@dataclass
class SubmittedRun:
    job: submitit.Job[None]
    queue: Queue | None

    def ending(self) -> str | None:
        if self.job.job_id in self.queue if self.queue is not None else not self.job.done():
            return None
        self.job.paths.submitted_pickle.unlink(missing_ok=True)
        return f"Job {self.job.job_id} ended early. Its own log is in {self.job.paths.folder}."

    def stop(self) -> None:
        self.job.cancel(check=False)


class SlurmRunner:
    is_detached = True

    def __init__(self, options: list[str], jobs: int | None, *, is_search: bool) -> None:
        self.jobs = jobs or (_TRIALS_AT_ONCE if is_search else sys.maxsize)
        self._options = _DEFAULTS | _parsed(options)
        # `cluster=local` goes through submitit's stand-in for a cluster.
        self._cluster = str(self._options.pop("cluster", "slurm"))
        self._queue = Queue() if self._cluster == "slurm" else None
        self.seconds_between_polls = 2 if self._cluster == "slurm" else 0.2
        if self._cluster == "slurm" and not shutil.which("sbatch"):
            raise UserError("There is no sbatch here.\nRun the sweep on the cluster's login node.")

    def devices_for(self, experiment: Experiment) -> int:
        check_trainer_for_elsewhere(experiment)
        gpus = self._options.get("gpus_per_node")
        return stated_devices(experiment.config.trainer.devices) or gpus or 1

    def start(self, job: Job) -> SubmittedRun:
        folder, note = job.trial_dir.path / "submitit", job.trial_dir.path / "slurm-job"
        if self._queue is not None and note.exists() and (old := note.read_text()) in self._queue:
            return SubmittedRun(submitit.SlurmJob(folder, old), self._queue)
        with explain_write_errors(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the whole settings.
            job.trial_dir.log.unlink(missing_ok=True)
        layout = {
            "name": job.trial_dir.path.name,
            "nodes": job.nodes,
            "tasks_per_node": job.devices,
        }
        wants_gpus = job.settings["trainer"].get("accelerator") in ("cuda", "gpu")
        if wants_gpus and "slurm_gres" not in self._options:
            layout["gpus_per_node"] = job.devices
        executor = submitit.AutoExecutor(folder, cluster=self._cluster)
        executor.update_parameters(**layout | self._options)
        try:
            submitted = executor.submit(_work, job, Path.cwd())
        except FailedJobError as error:
            reason = str(error).strip().splitlines()[-1]
            raise UserError(f"SLURM refused a job: {reason}\nCheck --slurm's options.") from error
        if self._queue is not None:
            self._queue.ids.add(submitted.job_id)
            write_text(note, submitted.job_id)
        return SubmittedRun(submitted, self._queue)


def _parsed(words: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    known = (*_SHARED_OPTIONS, *_SLURM_OPTIONS, "cluster")
    for word in words:
        key, has_value, text = word.partition("=")
        if key not in known or not has_value:
            hint = suggestion(key, known) if key not in known else ""
            raise UserError(f"--slurm cannot use {word}.\n{hint or _usage(known)}")
        value: Any = text
        if key in _SHARED_OPTIONS or key == "signal_delay_s":
            if not text.isdigit():
                raise UserError(f"--slurm {key} is {text!r}.\nGive a whole number.")
            value = int(text)
        elif key in ("setup", "srun_args"):
            value = [*options.get(f"slurm_{key}", []), text]
        elif key in ("exclusive", "additional_parameters"):
            try:
                value = yaml.safe_load(text)
            except yaml.YAMLError as error:
                raise UserError(f"--slurm {key} is not valid YAML: {text}") from error
        elif key == "cluster" and text not in ("slurm", "local"):
            raise UserError(f"--slurm cluster is {text!r}.\nUse slurm or local.")
        options[f"slurm_{key}" if key in _SLURM_OPTIONS else key] = value
    return options


def _usage(known: tuple[str, ...]) -> str:
    return f"Give KEY=VALUE, with a key among {', '.join(known)}."


def _work(job: Job, folder: Path) -> None:
    os.chdir(folder)
    # submitit would leave at once at its warning signal. The run saves first, then requeues.
    signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGUSR1))
    if submitit.JobEnvironment().global_rank == 0:
        sys.exit(job.lead())
    sys.exit(0 if job.trial_dir.state() in SETTLED else job.train())
