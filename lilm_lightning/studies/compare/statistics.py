"""Means and differences over seeds, with their uncertainty.

Where the examples add an error of their own, each error gets its own t margin, and the margins add
in squares. That is Banerjee's rule. Welch's, which pools the degrees of freedom, errs too often
when three seeds meet a thousand questions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special  # scipy.stats has the same distributions, and takes longer to import.

#: The chance that equal variants get any winner, if the noise of seeds is normal. It is under
#: the 5% that we promise, because with few seeds and other noise a t-test errs a little more.
FALSE_WINNERS = 0.04
POWER = 0.8
MOST_SEEDS = 1000
_SMALLEST_P = 1e-30

Interval = tuple[float, float]
#: A score for each seed.
Scores = Mapping[int, float]


class Error(NamedTuple):
    """A standard error, with the degrees of freedom of its estimate."""

    size: float
    freedom: float


@dataclass(frozen=True)
class Difference:
    """A variant's score less the baseline's."""

    mean: float
    #: The number of seeds that both have, or 0 if the test is unpaired.
    pairs: int
    #: Holds together with those of the other comparisons. None if the noise is unknown.
    interval: Interval | None = None
    #: Corrected for the number of comparisons.
    p_value: float | None = None
    seeds_needed: int | None = None
    #: What the draw of the examples adds to the interval.
    example_errors: Sequence[Error] = ()
    #: Whether a side has one run, whose own noise from seed to seed is unknown.
    is_single: bool = False

    @property
    def sign(self) -> int:
        """1 or -1 if the interval lies on one side of 0, or else 0."""
        low, high = self.interval or (0, 0)
        return (low > 0) - (high < 0)


def mean_interval(
    values: Sequence[float], level: float = 0.95, example_errors: Sequence[Error] = ()
) -> Interval | None:
    errors = [*example_errors, *([_standard_error([values])] if len(values) > 1 else [])]
    if not errors:
        return None
    mean, margin = float(np.mean(values)), _margin(errors, 1 - level)
    return mean - margin, mean + margin


def difference(
    baseline: Scores, variant: Scores, comparisons: int, example_errors: Sequence[Error] = ()
) -> Difference:
    """A t-test paired by seed, or Welch's without shared seeds, with Bonferroni's correction.

    Bonferroni's, because it also gives intervals, and those always agree with the verdict.
    """
    level = FALSE_WINNERS / comparisons
    shared = sorted(set(baseline) & set(variant))
    ours, theirs = list(variant.values()), list(baseline.values())
    # Rounding leaves equal scores with a spread that is not quite 0.
    rounding = 1e-12 * max(map(abs, ours + theirs))
    if len(shared) > 1 or (shared and min(len(ours), len(theirs)) == 1):
        gaps = [variant[seed] - baseline[seed] for seed in shared]
        mean, pairs, seeds = float(np.mean(gaps)), len(gaps), len(gaps)
    else:
        mean, pairs = float(np.mean(ours) - np.mean(theirs)), 0
        seeds = min(len(ours), len(theirs))
    if seeds == 1:
        # One side's seeds, if it has several, still tell the size of the noise.
        spread = math.sqrt(2) * max(_spread(ours), _spread(theirs))
        seed_error = Error(spread, max(len(ours), len(theirs)) - 1)
    else:
        spread = _spread(gaps) if pairs else math.hypot(_spread(ours), _spread(theirs))
        seed_error = _standard_error([gaps] if pairs else [ours, theirs])
    # Coarse scores, such as an accuracy, can tie by chance. That is no proof of no noise.
    errors = [error for error in (seed_error, *example_errors) if error.size > rounding]
    interval = p_value = needed = None
    if errors and (seeds > 1 or example_errors):
        margin = _margin(errors, level)
        interval = mean - margin, mean + margin
        p_value = min(1.0, comparisons * _p_value(mean, errors))
    # No number of seeds makes up for too few examples.
    if errors and not example_errors and (interval is None or interval[0] <= 0 <= interval[1]):
        needed = _seeds_needed(mean, spread, level, seeds)
    return Difference(mean, pairs, interval, p_value, needed, example_errors, seeds == 1)


def _margin(errors: Sequence[Error], miss: float) -> float:
    """Half the width of an interval that misses the truth with at most this chance."""
    return math.hypot(*(size * special.stdtrit(freedom, miss / 2) for size, freedom in errors))


def _p_value(mean: float, errors: Sequence[Error]) -> float:
    """The chance of a miss at which the interval just reaches 0."""
    low = max(2 * float(special.stdtr(freedom, -abs(mean) / size)) for size, freedom in errors)
    if len(errors) == 1:
        return low
    low, high = max(low, _SMALLEST_P), 1.0
    while high > low * (1 + 1e-9):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if _margin(errors, middle) > abs(mean) else (low, middle)
    return high


def _standard_error(samples: Sequence[Sequence[float]]) -> Error:
    """The standard error of a mean, or of two means' difference, and Welch's degrees of freedom."""
    variances = [_spread(sample) ** 2 / len(sample) for sample in samples]
    shares = [variance / sum(variances) if any(variances) else 1 for variance in variances]
    freedom = 1 / sum(share**2 / (len(s) - 1) for share, s in zip(shares, samples, strict=True))
    return Error(math.sqrt(sum(variances)), freedom)


def _spread(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def _seeds_needed(gap: float, spread: float, level: float, present: int) -> int | None:
    """The seeds that would show a true gap of this size four times in five."""
    if gap == 0:
        return None
    low, high = present, max(present, MOST_SEEDS) + 1
    while high - low > 1:
        seeds = (low + high) // 2
        threshold = -special.stdtrit(seeds - 1, level / 2)
        power = 1 - special.nctdtr(seeds - 1, abs(gap) / spread * math.sqrt(seeds), threshold)
        low, high = (seeds, high) if power < POWER else (low, seeds)
    return high if high <= MOST_SEEDS else None
