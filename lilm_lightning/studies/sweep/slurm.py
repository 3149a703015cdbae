"""Running jobs on a SLURM cluster, through submitit."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.atomic import write_text
from lilm_lightning.config.checking import check_trainer_for_elsewhere
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.studies.sweep.gpu_request import GpuRequest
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
_JOB_ID_FILE = "slurm-job"
_SETTINGS_VARIABLE = "LILM_JOB_SETTINGS"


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
        self._gpus = GpuRequest(self._options)
        # `cluster=local` goes through submitit's stand-in for a cluster.
        self._cluster = str(self._options.pop("cluster", "slurm"))
        self._queue = Queue() if self._cluster == "slurm" else None
        self.seconds_between_polls = 2 if self._cluster == "slurm" else 0.2
        if self._cluster == "slurm" and not shutil.which("sbatch"):
            raise UserError("There is no sbatch here.\nRun the sweep on the cluster's login node.")

    def devices_for(self, experiment: Experiment) -> int:
        check_trainer_for_elsewhere(experiment)
        return self._gpus.devices(experiment.config.trainer)

    def start(self, job: Job, *, after: str | None = None) -> SubmittedRun:
        folder = job.trial_dir.path / "submitit"
        if job_id := self._queued_id(job):
            return SubmittedRun(submitit.SlurmJob(folder, job_id), self._queue)
        if job.trial_dir.state() != "running":
            job.trial_dir.begin_attempt()
        options: dict[str, Any] = {
            "name": job.trial_dir.path.name,
            "nodes": job.nodes,
            "tasks_per_node": job.devices,
            **self._gpus.options(job.settings.get("trainer", {}).get("accelerator"), job.devices),
            **self._options,
        }
        # The other ranks would wait for a failed one until their collective times out.
        options["slurm_srun_args"] = ["--kill-on-bad-exit=1", *options.get("slurm_srun_args", [])]
        if after:
            options["slurm_dependency"] = f"afterany:{after}"
        try:
            with _secrets_in_the_environment(job, options) as stored_job:
                executor = submitit.AutoExecutor(folder, cluster=self._cluster)
                executor.update_parameters(**options)
                submitted = executor.submit(_work, stored_job, Path.cwd())
        except FailedJobError as error:
            reason = str(error).strip().splitlines()[-1]
            raise UserError(f"SLURM refused a job: {reason}\nCheck --slurm's options.") from error
        if self._queue is not None:
            self._queue.ids.add(submitted.job_id)
            write_text(job.trial_dir.path / _JOB_ID_FILE, submitted.job_id)
        return SubmittedRun(submitted, self._queue)

    def queue_behind(self, job: Job, leader: Job) -> None:
        if job_id := self._queued_id(leader):
            self.start(job, after=job_id)

    def _queued_id(self, job: Job) -> str | None:
        path = job.trial_dir.path / _JOB_ID_FILE
        if self._queue is None or not path.exists():
            return None
        return job_id if (job_id := path.read_text()) in self._queue else None


@contextmanager
def _secrets_in_the_environment(job: Job, options: dict[str, Any]) -> Iterator[Job]:
    """submitit stores the job and its script in the study's folder, and SLURM the environment."""
    hidden = {}
    if redact(job.settings) != job.settings:
        hidden[_SETTINGS_VARIABLE] = json.dumps(job.settings)
        job = replace(job, settings={})
    setup = options["slurm_setup"] = list(options.get("slurm_setup", []))
    for number, line in enumerate(setup):
        if redact(line) != line:
            hidden[f"LILM_JOB_SETUP_{number}"] = line
            setup[number] = f'eval "$LILM_JOB_SETUP_{number}"'
    os.environ.update(hidden)
    try:
        yield job
    finally:
        for name in hidden:
            del os.environ[name]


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
            if key == "additional_parameters" and not isinstance(value, dict):
                raise UserError(f"--slurm {key} is {text!r}.\nGive it as '{{mail-type: END}}'.")
        elif key == "cluster" and text not in ("slurm", "local"):
            raise UserError(f"--slurm cluster is {text!r}.\nUse slurm or local.")
        options[f"slurm_{key}" if key in _SLURM_OPTIONS else key] = value
    return options


def _usage(known: tuple[str, ...]) -> str:
    return f"Give KEY=VALUE, with a key among {', '.join(known)}."


def _work(job: Job, folder: Path) -> None:
    os.chdir(folder)
    if not job.settings:
        if _SETTINGS_VARIABLE not in os.environ:
            job.trial_dir.record_failure(
                "Its settings hold a secret, so it needs sbatch's --export=ALL, the default."
            )
            sys.exit(1)
        job.settings = json.loads(os.environ.pop(_SETTINGS_VARIABLE))
    if submitit.JobEnvironment().global_rank == 0:
        sys.exit(job.lead())
    sys.exit(0 if job.trial_dir.state() in SETTLED else job.train())
