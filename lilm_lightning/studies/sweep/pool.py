"""The scheduler of a study's jobs, whether they run here or under SLURM.

A job that shares a trunk with an earlier one waits until that has saved the trunk's last step, or
has ended without it. As a job waits only for earlier ones, the first can always run.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from lilm_lightning.errors import Stopped
from lilm_lightning.start.request import Request
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.progress import log_progress
from lilm_lightning.studies.sweep.study import Settings
from lilm_lightning.studies.sweep.trial_dir import FAILED, FINAL_STATES
from lilm_lightning.studies.sweep.trunks import is_ready

_SECONDS_BETWEEN_REPORTS = 60


class Handle(Protocol):
    def poll(self) -> str | None:
        """A sentence on how the job ended, or None while it runs."""

    def stop(self) -> None:
        """Have the run save and end."""


class Runner(Protocol):
    """Where jobs run: on this machine, or under SLURM."""

    jobs: int
    seconds_between_polls: float
    #: Whether jobs go on when the sweep is stopped.
    is_detached: bool

    def admit(self, request: Request, settings: Settings) -> int:
        """Check that the runner can train these settings, and give a run's devices on each node."""

    def start(self, job: Job) -> Handle: ...

    def queue_behind(self, job: Job, leader: Job) -> None:
        """Have `job` start without the sweep once `leader` has ended, where that can be done."""


@dataclass(eq=False)
class Task:
    job: Job
    #: Asked while the job runs.
    should_prune: Callable[[], bool] = lambda: False
    on_end: Callable[[], None] = lambda: None
    #: A search must not draw all its trials, with nothing learnt, while they wait for a trunk.
    holds_slot_while_waiting: bool = False
    handle: Handle | None = None
    #: The task that trains its trunk.
    leader: "Task | None" = None


class Pool:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._unfinished: list[Task] = []
        self._reported_at = time.monotonic()

    def run(self, tasks: Iterable[Task]) -> None:
        """Run all tasks. The next is drawn only when there is room, so that a search can learn."""
        upcoming = iter(tasks)
        try:
            self._fill(upcoming)
            while self._unfinished:
                time.sleep(self._runner.seconds_between_polls)
                self._poll()
                self._fill(upcoming)
        except BaseException as error:
            self._shut_down(is_interrupted=isinstance(error, Stopped))
            raise

    def _active(self) -> list[tuple[Task, Handle]]:
        return [(task, task.handle) for task in self._unfinished if task.handle]

    def _fill(self, upcoming: Iterator[Task]) -> None:
        def slots_taken() -> int:
            return sum(bool(t.handle) or t.holds_slot_while_waiting for t in self._unfinished)

        for task in list(self._unfinished):
            if not task.handle and len(self._active()) < self._runner.jobs:
                self._start_unless_waiting(task)
        while slots_taken() < self._runner.jobs and (new := next(upcoming, None)):
            self._unfinished.append(new)
            self._start_unless_waiting(new)

    def _start_unless_waiting(self, task: Task) -> None:
        job, leader = task.job, task.leader
        if leader and leader in self._unfinished:
            run = leader.job.trial_dir.run()
            if not (run and is_ready(run, job.trunks.shared_with(leader.job.trunks))):
                return
        if job.trial_dir.state() in FINAL_STATES:
            self._unfinished.remove(task)
            task.on_end()
            return
        step, ckpt_path = job.resume_from()
        earlier = self._unfinished[: self._unfinished.index(task)]
        shared = {other: job.trunks.shared_with(other.job.trunks) for other in earlier}
        if max(shared.values(), default=0) > step:
            task.leader = max(shared, key=lambda other: shared[other])
            return
        log_progress(f"{job.title}: " + (f"resuming at step {step}" if ckpt_path else "starting"))
        task.handle = self._runner.start(job)

    def _poll(self) -> None:
        for task, handle in self._active():
            if (exit_reason := handle.poll()) is not None:
                self._unfinished.remove(task)
                _record_end(task.job, exit_reason)
                task.on_end()
            elif task.should_prune():
                task.job.trial_dir.mark_pruned()
                handle.stop()
        if time.monotonic() > self._reported_at + _SECONDS_BETWEEN_REPORTS:
            self._reported_at = time.monotonic()
            for task, _ in self._active():
                _report_progress(task.job)

    def _shut_down(self, *, is_interrupted: bool) -> None:
        if self._runner.is_detached:
            for task in self._unfinished:
                if is_interrupted and task.leader and not task.handle:
                    self._runner.queue_behind(task.job, task.leader.job)
            log_progress("The submitted jobs go on. The same command finds them again.")
            return
        for _, handle in self._active():
            handle.stop()
        if self._active():
            log_progress("Waiting for the runs to save.")
        while any(handle.poll() is None for _, handle in self._active()):
            time.sleep(self._runner.seconds_between_polls)


def _report_progress(job: Job) -> None:
    if losses := job.trial_dir.curve("train/loss"):
        step = max(losses)
        log_progress(f"{job.title}: step {step}/{job.steps}, loss {losses[step]:.3f}")


def _record_end(job: Job, exit_reason: str) -> None:
    trial_dir = job.trial_dir
    if trial_dir.state() not in FINAL_STATES and not trial_dir.failure():
        trial_dir.record_failure(exit_reason)
    line = f"{job.title}: {trial_dir.state()}"
    metric = (run.facts().ranked_by if (run := trial_dir.run()) else None) or "val/loss"
    if (score := trial_dir.score(metric)) is not None:
        line += f", {metric} {score:.4f}"
    elif trial_dir.state() in FAILED:
        line += f". {trial_dir.problem()} See {trial_dir.log}"
    log_progress(line)
