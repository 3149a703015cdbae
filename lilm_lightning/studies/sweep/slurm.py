"""Running a study's jobs on a SLURM cluster, through submitit."""

import json
import os
import re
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
from lilm_lightning.config.yaml_file import load_yaml
from lilm_lightning.data.token_cache import NotTokenized, may_tokenize
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.start.request import Request
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.progress import log_progress
from lilm_lightning.studies.sweep.resources import Resources, read_partition
from lilm_lightning.studies.sweep.trial_dir import FINAL_STATES
from lilm_lightning.training.build import build_data, check_trainer_anywhere, read_request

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
    *("comment", "setup", "srun_args", "signal_delay_s", "additional_parameters", "prepare_args"),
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
    queue: Queue

    def poll(self) -> str | None:
        if self.job.job_id in self.queue:
            return None
        self.job.paths.submitted_pickle.unlink(missing_ok=True)
        return f"Job {self.job.job_id} ended early. Its own log is in {self.job.paths.folder}."

    def stop(self) -> None:
        self.job.cancel(check=False)


class SlurmRunner:
    """Submits each run as a job. A job that an earlier sweep submitted is found by its id."""

    seconds_between_polls = 2.0
    is_detached = True

    def __init__(self, options: list[str], jobs: int | None, *, is_search: bool) -> None:
        self.jobs = jobs or (_TRIALS_AT_ONCE if is_search else sys.maxsize)
        self._options: dict[str, Any] = _DEFAULTS | _parsed(options)
        self._prepare_args = self._options.pop("slurm_prepare_args", [])
        self._queue = Queue()
        if not shutil.which("sbatch"):
            raise UserError("There is no sbatch here.\nRun the sweep on the cluster's login node.")
        partition = read_partition(self._options.get("slurm_partition"))
        self._resources = Resources(self._options, partition)

    def admit(self, request: Request, settings: dict[str, Any]) -> int:
        check_trainer_anywhere(request.settings)
        devices = self._resources.devices(request.settings.trainer)
        if "SLURM_JOB_ID" not in os.environ and not _is_tokenized(settings):  # On a login node.
            self._tokenize_in_a_job(settings)
        return devices

    def _tokenize_in_a_job(self, settings: dict[str, Any]) -> None:
        log_progress("Waiting for a job that tokenizes the data.")
        command = ["srun", *self._resources.flags_to_prepare(), *self._prepare_args]
        # By a pipe, since the settings may hold a secret.
        command += [sys.executable, "-P", "-m", "lilm_lightning", "prepare", "--config=/dev/stdin"]
        text = yaml.safe_dump(settings, sort_keys=False).encode()
        if subprocess.run(command, input=text, stdout=subprocess.DEVNULL).returncode:
            raise UserError(
                "the job that tokenizes its data has failed, for the reason above.\n"
                "If SLURM refused it, give srun other flags: prepare_args=--partition=cpu. If its "
                "node cannot reach the data, run `lightning prepare` here first."
            )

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
            **self._resources.options(job),
            **self._options,
        }
        # The other ranks would wait for a failed one until their collective times out.
        srun_args = ["--kill-on-bad-exit=1", "--wait=0"]
        if cpus := options.get("cpus_per_task"):  # From SLURM 22.05 on, srun must be told too.
            srun_args.append(f"--cpus-per-task={cpus}")
        options["slurm_srun_args"] = [*srun_args, *options.get("slurm_srun_args", [])]
        if after:
            options["slurm_dependency"] = f"afterany:{after}"
        try:
            with _secrets_in_the_environment(job, options) as stored_job:
                executor = submitit.AutoExecutor(folder, cluster="slurm")
                executor.update_parameters(**options)
                submitted = executor.submit(_work, stored_job, Path.cwd())
        except FailedJobError as error:
            reason = str(error).strip().splitlines()[-1]
            raise UserError(f"SLURM refused a job: {reason}\nCheck --slurm's options.") from error
        self._queue.ids.add(submitted.job_id)
        write_text(job.trial_dir.path / _JOB_ID_FILE, submitted.job_id)
        return SubmittedRun(submitted, self._queue)

    def queue_behind(self, job: Job, leader: Job) -> None:
        if job_id := self._queued_id(leader):
            self.start(job, after=job_id)

    def _queued_id(self, job: Job) -> str | None:
        path = job.trial_dir.path / _JOB_ID_FILE
        job_id = path.read_text(errors="replace") if path.exists() else ""
        return job_id if job_id in self._queue else None


def _is_tokenized(settings: dict[str, Any]) -> bool:
    may_tokenize.set(False)
    try:
        build_data(read_request("fit", settings)).prepare("fit")
    except NotTokenized:
        return False
    finally:
        may_tokenize.set(True)
    return True


@contextmanager
def _secrets_in_the_environment(job: Job, options: dict[str, Any]) -> Iterator[Job]:
    """Pass secrets by the environment, since submitit stores the job in the study's folder."""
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
    """The words after `--slurm`, as submitit's options."""
    options: dict[str, Any] = {}
    known = (*_SHARED_OPTIONS, *_SLURM_OPTIONS)
    for word in words:
        key, _, text = word.partition("=")
        name = key if key in _SHARED_OPTIONS else f"slurm_{key}"
        try:
            if key not in known or not text:
                raise ValueError(f"Give KEY=VALUE, with a key among {', '.join(known)}.")
            if key in (*_SHARED_OPTIONS, "signal_delay_s"):
                options[name] = int(text)
            elif key in ("setup", "srun_args", "prepare_args"):
                options.setdefault(name, []).append(text)
            elif key == "additional_parameters":
                options[name] = _other_sbatch_flags(text)
            else:
                options[name] = load_yaml(text) if key == "exclusive" else text
        except (ValueError, yaml.YAMLError) as error:
            raise UserError(f"--slurm cannot use {word}.\n{error}") from error
    return options


def _other_sbatch_flags(text: str) -> dict[str, Any]:
    flags = load_yaml(text)
    if not isinstance(flags, dict):
        raise ValueError("Give it as '{mail-type: END}'.")
    if any(re.fullmatch(r"partition|gres|gpus.*", str(flag)) for flag in flags):
        raise ValueError("Choose GPUs with partition=, gpus_per_node= or gres=.")
    return flags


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
        sys.exit(job.run_first_rank())
    sys.exit(0 if job.trial_dir.state() in FINAL_STATES else job.train())
