"""Tuning with Optuna. The run folders are the record, and its study is rebuilt from them."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lilm_lightning.errors import UserError
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.pool import Task, log_progress
from lilm_lightning.studies.sweep.study import Range, Search, Settings, Space
from lilm_lightning.studies.sweep.tuning import Tuner
from lilm_lightning.studies.sweep.variants import ChangedDuringSweep

try:
    import optuna
    from optuna.distributions import (
        BaseDistribution,
        CategoricalDistribution,
        FloatDistribution,
        IntDistribution,
    )
    from optuna.trial import TrialState
except ModuleNotFoundError as error:
    raise UserError("A search needs Optuna.\nInstall it with: pip install optuna") from error

_TRIALS_BEFORE_PRUNING = 3
# Progress is counted in thousandths of a run, so that runs of different lengths line up.
_WHOLE_RUN = 1000
_PROGRESS_BEFORE_PRUNING = 250
# A small space of lists runs out of new combinations.
_MOST_IDLE_DRAWS = 100


class Searcher(Tuner):
    def __init__(self, space: Space, job_for: Callable[[Settings], Job], search: Search) -> None:
        super().__init__(space, job_for)
        self._search = search
        self._distributions = {key: _distribution(values) for key, values in space.items()}

    def choices_to_check(self) -> list[Settings]:
        """Every listed value and both ends of every range, one setting at a time."""
        ends = {k: [v.low, v.high] if isinstance(v, Range) else v for k, v in self.space.items()}
        first = {key: values[0] for key, values in ends.items()}
        return [first, *(first | {key: v} for key, values in ends.items() for v in values[1:])]

    def can_reuse(self, choice: Settings) -> bool:
        return set(choice) == set(self.space) and all(
            _holds(values, choice[key]) for key, values in self.space.items()
        )

    def tasks(self) -> Iterator[Task]:
        study = self._new_study()
        tried: list[Settings] = []
        idle_draws = 0
        while len(tried) < max(self._search.trials, len(self.earlier_choices)):
            if len(tried) < len(self.earlier_choices):
                study.enqueue_trial(self._encoded(self.earlier_choices[len(tried)]))
            trial = study.ask(self._distributions)
            choice = (self.earlier_choices[len(tried) :] or [self._decoded(trial.params)])[0]
            if job := None if choice in tried else self._job_if_possible(choice):
                tried.append(choice)
                idle_draws = 0
                reporter = _TrialReporter(trial, job, self.metric)
                prune = reporter.should_prune if self._search.prune else lambda: False
                on_end = partial(self._report_result, study, reporter)
                yield Task(job, prune, on_end, holds_slot_while_waiting=True)
                continue
            # Pruned trials rank last, which steers the sampler elsewhere.
            study.tell(trial, state=TrialState.PRUNED)
            if (idle_draws := idle_draws + 1) > _MOST_IDLE_DRAWS:
                log_progress(f"The search finds no new values after {len(tried)} trials.")
                return

    def _new_study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        return optuna.create_study(
            # Another seed for a search that goes on, or it would draw its first trials again.
            sampler=optuna.samplers.TPESampler(
                seed=len(self.earlier_choices), n_startup_trials=min(10, self._search.trials // 2)
            ),
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _PROGRESS_BEFORE_PRUNING),
        )

    def _job_if_possible(self, choice: Settings) -> Job | None:
        try:
            return self._add_trial(choice)
        except ChangedDuringSweep:
            raise
        except UserError as problem:
            log_progress(f"Skipping an impossible trial. {str(problem).splitlines()[0]}")
            return None

    def _report_result(self, study: optuna.Study, reporter: "_TrialReporter") -> None:
        reporter.report()
        if (score := reporter.trial_dir.score(self.metric)) is not None:
            study.tell(reporter.trial, score)
        else:
            has_crashed = reporter.trial_dir.state() == "crashed"
            study.tell(reporter.trial, state=TrialState.FAIL if has_crashed else TrialState.PRUNED)

    def _encoded(self, choice: Settings) -> Settings:
        return {
            k: v if isinstance(self.space[k], Range) else json.dumps(v) for k, v in choice.items()
        }

    def _decoded(self, params: Settings) -> Settings:
        return {key: _decoded(values, params[key]) for key, values in self.space.items()}


class _TrialReporter:
    """Passes a run's validations on to its trial."""

    def __init__(self, trial: optuna.Trial, job: Job, metric: str) -> None:
        self.trial = trial
        self.trial_dir = job.trial_dir
        self._metric = metric
        self._steps = job.steps
        self._progress = 0

    def report(self) -> bool:
        """Report the validations since the last call, and say whether there were any."""
        before = self._progress
        for step, value in self.trial_dir.curve(self._metric).items():
            if (progress := step * _WHOLE_RUN // self._steps) > self._progress:
                self.trial.report(value, progress)
                self._progress = progress
        return self._progress > before

    def should_prune(self) -> bool:
        return self.report() and self._progress < _WHOLE_RUN and self.trial.should_prune()


def _distribution(values: list[Any] | Range) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution([json.dumps(value) for value in values])
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _holds(values: list[Any] | Range, value: Any) -> bool:
    if isinstance(values, Range):
        return type(value) in (int, float) and values.low <= value <= values.high
    return json.dumps(value) in map(json.dumps, values)


def _decoded(values: list[Any] | Range, drawn: Any) -> Any:
    if not isinstance(values, Range):
        return json.loads(drawn)
    if isinstance(drawn, int):
        return drawn
    # Few digits, for people to copy, yet enough to tell apart a narrow range such as a beta's.
    digits = 3 if values.high - values.low > abs(values.high) / 5 else 6
    return min(max(float(f"{drawn:.{digits}g}"), values.low), values.high)
