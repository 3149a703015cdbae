"""Tuning with Optuna. The run folders are the record, and its study is rebuilt from them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lilm_lightning.config.layers import names_a_source
from lilm_lightning.errors import UserError
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.pool import Task
from lilm_lightning.studies.sweep.progress import log_progress
from lilm_lightning.studies.sweep.study import Range, Search, Settings, Space, flat_key
from lilm_lightning.studies.sweep.tuning import sign_to_minimize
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


class Searcher:
    """Draws one variant's trials. `job_for` gives the job that trains a choice of values."""

    def __init__(
        self, space: Space, search: Search, metric: str, job_for: Callable[[Settings], Job]
    ) -> None:
        self._space, self._search, self._metric, self._job_for = space, search, metric, job_for
        self._distributions = {key: _distribution(values) for key, values in space.items()}

    def can_draw(self, choice: Settings) -> bool:
        return set(choice) == set(self._space) and all(
            _holds(values, choice[key]) for key, values in self._space.items()
        )

    def tasks(self, earlier: list[Settings]) -> Iterator[Task]:
        """A task for each trial, beginning with the choices of `earlier` sweeps."""
        # Another seed for a search that goes on, or it would draw its first trials again.
        study = self._new_study(seed=len(earlier))
        tried: list[Settings] = []
        idle_draws = 0
        while len(tried) < max(self._search.trials, len(earlier)):
            is_earlier = len(tried) < len(earlier)
            if is_earlier:
                study.enqueue_trial(self._encoded(earlier[len(tried)]))
            trial = study.ask(self._distributions)
            choice = earlier[len(tried)] if is_earlier else self._decoded(trial.params)
            if choice not in tried and (job := self._job_if_possible(choice)):
                tried.append(choice)
                idle_draws = 0
                reporter = _TrialReporter(study, trial, job, self._metric)
                prune = reporter.should_prune if self._search.prune else lambda: False
                yield Task(job, prune, reporter.report_end, holds_slot_while_waiting=True)
                continue
            # Pruned trials rank last, which steers the sampler elsewhere.
            study.tell(trial, state=TrialState.PRUNED)
            idle_draws += 1
            if idle_draws > _MOST_IDLE_DRAWS:
                log_progress(f"The search finds no new values after {len(tried)} trials.")
                return

    def _new_study(self, seed: int) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        return optuna.create_study(
            sampler=optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=min(10, self._search.trials // 2)
            ),
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _PROGRESS_BEFORE_PRUNING),
        )

    def _job_if_possible(self, choice: Settings) -> Job | None:
        try:
            return self._job_for(choice)
        except ChangedDuringSweep:
            raise
        except UserError as problem:
            log_progress(f"Skipping an impossible trial. {str(problem).splitlines()[0]}")
            return None

    def _encoded(self, choice: Settings) -> Settings:
        return {
            k: v if isinstance(self._space[k], Range) else json.dumps(v) for k, v in choice.items()
        }

    def _decoded(self, params: Settings) -> Settings:
        return {key: _decoded(values, params[key]) for key, values in self._space.items()}


@dataclass
class _TrialReporter:
    """Passes a run's validations and its result on to Optuna, which minimizes."""

    study: optuna.Study
    trial: optuna.Trial
    job: Job
    metric: str
    progress: int = 0

    def _signed(self, value: float) -> float:
        # Optuna's study is made before any run has heard from a scorer which way is better.
        return sign_to_minimize(self.metric, [self.job.trial_dir]) * value

    def report(self) -> bool:
        """Report the validations since the last call, and say whether there were any."""
        before = self.progress
        for step, value in self.job.trial_dir.curve(self.metric).items():
            if (progress := step * _WHOLE_RUN // self.job.steps) > self.progress:
                self.trial.report(self._signed(value), progress)
                self.progress = progress
        return self.progress > before

    def should_prune(self) -> bool:
        return self.report() and self.progress < _WHOLE_RUN and self.trial.should_prune()

    def report_end(self) -> None:
        self.report()
        if (score := self.job.trial_dir.score(self.metric)) is not None:
            self.study.tell(self.trial, self._signed(score))
        else:
            has_crashed = self.job.trial_dir.state() == "crashed"
            self.study.tell(self.trial, state=TrialState.FAIL if has_crashed else TrialState.PRUNED)


def with_fractions(space: Space, resolved: Settings) -> Space:
    """Make a range such as 0 to 1 one of fractions, if its setting is a float in `resolved`."""
    typed = dict(space)
    for key, values in space.items():
        # Lightning takes an int or a float for the clipping, and a list of sources is not flat.
        is_float = (
            isinstance(resolved.get(flat_key(key)), float)
            or key == "trainer.gradient_clip_val"
            or (names_a_source(key) and key.endswith(".weight"))
        )
        if isinstance(values, Range) and is_float:
            typed[key] = Range(float(values.low), float(values.high), values.log)
    return typed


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
