"""The rules for choosing a variant's tuned settings, by a grid or by a search."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lilm_lightning.runs.scores import higher_is_better, logged_names
from lilm_lightning.studies.sweep.labels import shown
from lilm_lightning.studies.sweep.study import Range, Settings, Space, combinations
from lilm_lightning.studies.sweep.trial_dir import TrialDir

# A best value this close to the end of its range, as a share of the range, may not be the best.
_EDGE = 0.05


def loss_metric(space: Space) -> str:
    """Give the loss that ranks trials, unless the study names a metric."""
    return "val/bits_per_byte" if "data.tokenizer" in space else "val/loss"


def sign_to_minimize(metric: str, trials: Iterable[TrialDir]) -> int:
    """Give -1 if more of a metric is better, or else 1. A scorer or a task tells the trials."""
    runs = [run for trial in trials if (run := trial.run())]
    name = next(
        (name for run in runs for name in logged_names(run, metric) if name != metric), metric
    )
    return -1 if higher_is_better(name, runs) else 1


def choices_to_check(space: Space, *, is_search: bool) -> list[Settings]:
    """A grid's combinations, or each listed value and range end of a search, one at a time."""
    if not is_search:
        return combinations(space)
    ends = {key: [v.low, v.high] if isinstance(v, Range) else v for key, v in space.items()}
    first = {key: values[0] for key, values in ends.items()}
    return [first, *(first | {key: v} for key, values in ends.items() for v in values[1:])]


def best_choice(
    trials: Sequence[tuple[TrialDir, Settings]], metric: str, loss: str
) -> Settings | None:
    """Give the choice of the best finished trial. Accuracies often tie, and then `loss` decides."""
    sign = sign_to_minimize(metric, (trial for trial, _ in trials))
    ranked = [
        (sign * score, trial.score(loss) or 0, choice)
        for trial, choice in trials
        if (score := trial.score(metric)) is not None and math.isfinite(score)
    ]
    return min(ranked, key=lambda entry: entry[:2])[2] if ranked else None


def edge_warnings(space: Space, best: Settings) -> list[str]:
    return [
        f"the best {key}, {shown(key, best[key])}, is at the edge of the values tried. Widen them."
        for key, values in space.items()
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
