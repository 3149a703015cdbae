"""Choosing a variant's tuned settings before it is compared."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.labels import shown
from lilm_lightning.studies.sweep.pool import Task
from lilm_lightning.studies.sweep.study import Range, Settings, Space, combinations
from lilm_lightning.studies.sweep.trial_dir import TrialDir

# A best value this close to the end of its range, as a share of the range, may not be the best.
_EDGE = 0.05


class Tuner:
    """Tries every combination of the listed values."""

    def __init__(self, space: Space, job_for: Callable[[Settings], Job]) -> None:
        self.space = space
        self.metric = "val/bits_per_byte" if "data.tokenizer" in space else "val/loss"
        #: The choices of an earlier sweep to take up again.
        self.earlier_choices: list[Settings] = []
        self._job_for = job_for
        self._trials: list[tuple[Settings, TrialDir]] = []

    def choices_to_check(self) -> list[Settings]:
        return combinations(self.space)

    def can_reuse(self, choice: Settings) -> bool:
        return False  # Going through the lists finds them all again.

    def tasks(self) -> Iterator[Task]:
        return (Task(self._add_trial(choice)) for choice in combinations(self.space))

    def _add_trial(self, choice: Settings) -> Job:
        job = self._job_for(choice)
        self._trials.append((choice, job.trial_dir))
        return job

    def best(self) -> Settings | None:
        scores = [(trial_dir.score(self.metric), choice) for choice, trial_dir in self._trials]
        scored = [(s, choice) for s, choice in scores if s is not None and math.isfinite(s)]
        return min(scored, key=lambda pair: pair[0])[1] if scored else None

    def edge_warnings(self, best: Settings) -> list[str]:
        return [
            f"the best {key}, {shown(key, best[key])}, is at the edge of the values tried. "
            "Widen them."
            for key, values in self.space.items()
            if _is_at_edge(best[key], values)
        ]


def _is_at_edge(value: Any, values: list[Any] | Range) -> bool:
    if value == 0:  # As far as a dropout or a decay can go.
        return False
    if isinstance(values, Range):
        scale: Callable[[float], float] = math.log if values.log else float
        share = (scale(value) - scale(values.low)) / (scale(values.high) - scale(values.low))
        return not _EDGE < share < 1 - _EDGE
    are_numbers = all(type(other) in (int, float) for other in values)
    return are_numbers and len(values) > 1 and value in (min(values), max(values))
