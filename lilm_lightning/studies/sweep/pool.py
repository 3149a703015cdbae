"""Keeping so many jobs going, wherever they run."""

import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.trial_dir import SETTLED
from lilm_lightning.studies.sweep.variants import Placement

_SECONDS_BETWEEN_REPORTS = 60


class Handle(Protocol):
    def ending(self) -> str | None:
        """None while the job goes on. Then, how it ended."""

    def stop(self) -> None:
        """Have the run save and end."""


class Runner(Placement, Protocol):
    jobs: int
    seconds_between_polls: float
    #: Whether jobs go on when the sweep is stopped.
    is_detached: bool

    def start(self, job: Job) -> Handle: ...


@dataclass
class Task:
    job: Job
    #: Asked while the job runs.
    should_prune: Callable[[], bool] = lambda: False
    on_end: Callable[[], None] = lambda: None


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Pool:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._active: list[tuple[Task, Handle]] = []
        self._reported_at = time.monotonic()

    def run(self, tasks: Iterable[Task]) -> None:
        """Takes the next task only when there is room, so a search can learn from the last."""
        try:
            for task in tasks:
                if task.job.trial_dir.state() in SETTLED:
                    task.on_end()
                    continue
                tell(f"{task.job.title}: {'resuming' if task.job.trial_dir.run() else 'starting'}")
                self._active.append((task, self._runner.start(task.job)))
                self._wait_until_fewer_than(self._runner.jobs)
            self._wait_until_fewer_than(1)
        except BaseException:
            self._wind_down()
            raise

    def _wait_until_fewer_than(self, count: int) -> None:
        while len(self._active) >= count:
            time.sleep(self._runner.seconds_between_polls)
            for task, handle in list(self._active):
                if (ending := handle.ending()) is not None:
                    self._active.remove((task, handle))
                    _conclude(task.job, ending)
                    task.on_end()
                elif task.should_prune():
                    task.job.trial_dir.mark_pruned()
                    handle.stop()
            if time.monotonic() > self._reported_at + _SECONDS_BETWEEN_REPORTS:
                self._reported_at = time.monotonic()
                for task, _ in self._active:
                    _report_progress(task.job)

    def _wind_down(self) -> None:
        if self._runner.is_detached:
            tell("The submitted jobs go on. The same command finds them again.")
            return
        for _, handle in self._active:
            handle.stop()
        if self._active:
            tell("Waiting for the runs to save.")
        while any(handle.ending() is None for _, handle in self._active):
            time.sleep(self._runner.seconds_between_polls)


def _report_progress(job: Job) -> None:
    if losses := job.trial_dir.curve("train/loss"):
        step, steps = max(losses), job.settings["trainer"]["max_steps"]
        tell(f"{job.title}: step {step}/{steps}, loss {losses[step]:.3f}")


def _conclude(job: Job, ending: str) -> None:
    trial_dir = job.trial_dir
    if trial_dir.state() not in SETTLED and not trial_dir.problem():
        has_other_data = trial_dir.run() is None and RunFolder.find(trial_dir.path) is not None
        trial_dir.note_problem("Its data changed during the sweep." if has_other_data else ending)
    state = trial_dir.state()
    if state == "finished":
        losses = trial_dir.curve("val/loss")
        tell(f"{job.title}: finished" + (f", val/loss {losses[max(losses)]:.4f}" if losses else ""))
    elif state == "pruned":
        tell(f"{job.title}: pruned")
    else:
        tell(f"{job.title}: {state}. {trial_dir.problem()} See {trial_dir.log}")
