"""Means and differences over seeds, with their uncertainty."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special  # scipy.stats has the same distributions, and takes longer to import.

#: The chance that equal variants get any winner, if the noise of seeds is normal. It is under
#: the 5% that we promise, because with few seeds and other noise a t-test errs a little more.
FALSE_WINNERS = 0.04
POWER = 0.8
MOST_SEEDS = 1000

Interval = tuple[float, float]
#: A score for each seed.
Scores = Mapping[int, float]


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

    @property
    def sign(self) -> int:
        """1 or -1 if the interval lies on one side of 0, or else 0."""
        low, high = self.interval or (0, 0)
        return (low > 0) - (high < 0)


def mean_interval(values: Sequence[float], level: float = 0.95) -> Interval | None:
    if len(values) < 2:
        return None
    margin = (
        special.stdtrit(len(values) - 1, (1 + level) / 2) * _spread(values) / math.sqrt(len(values))
    )
    mean = float(np.mean(values))
    return mean - float(margin), mean + float(margin)


def difference(baseline: Scores, variant: Scores, comparisons: int) -> Difference:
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
        needed = _seeds_needed(mean, spread, level, seeds) if spread > rounding else None
        return Difference(mean, pairs, seeds_needed=needed)
    spread = _spread(gaps) if pairs else math.hypot(_spread(ours), _spread(theirs))
    if spread <= rounding:
        # Coarse scores, such as an accuracy, can tie by chance. That is no proof of no noise.
        return Difference(mean, pairs)
    error, freedom = _standard_error([gaps] if pairs else [ours, theirs])
    margin = -float(special.stdtrit(freedom, level / 2)) * error
    low, high = mean - margin, mean + margin
    p_value = 2 * float(special.stdtr(freedom, -abs(mean) / error))
    needed = _seeds_needed(mean, spread, level, seeds) if low <= 0 <= high else None
    return Difference(mean, pairs, (low, high), min(1.0, p_value * comparisons), needed)


def _standard_error(samples: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The standard error of a mean, or of two means' difference, and Welch's degrees of freedom."""
    variances = [_spread(sample) ** 2 / len(sample) for sample in samples]
    shares = [variance / sum(variances) for variance in variances]
    freedom = 1 / sum(share**2 / (len(s) - 1) for share, s in zip(shares, samples, strict=True))
    return math.sqrt(sum(variances)), freedom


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
