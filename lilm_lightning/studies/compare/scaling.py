"""What scores at several sizes say of a larger one, with the uncertainty of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy  # It imports its parts on first use, and only a ladder needs these.
from numpy.typing import NDArray
from scipy import special

from lilm_lightning.studies.compare.statistics import (
    FALSE_WINNERS,
    Error,
    Interval,
    Scores,
    mean_interval,
)

Array = NDArray[np.float64]

#: A gain holds if the largest rung surely keeps this share of what it is at each smaller one.
KEPT = 0.5
# Of FLOPs, in `floor + scale * FLOPs ** -exponent`. Published ones lie near 0.05 without a floor
# and near 0.15 with one. Small models bend more.
_EXPONENTS = np.linspace(-0.04, 0.5, 19)
# Where a loss is the sum of several such laws, its exponent falls: by this share for each e-fold.
_DRIFTS = np.array([0, 0.06, 0.15])
# How far a rung may lie off the curve for other reasons than its seeds, such as a rounded shape or
# a coarse grid of rates, as a share of the change between the last two rungs.
_MISFITS = np.geomspace(0.01, 0.08, 6)
# No law holds over all sizes, so each rung further down may lie this many times as far off.
_REMOTENESS = 2.0
_NOISE_QUANTILES = np.linspace(0, 1, 15)[1::2]


@dataclass(frozen=True)
class Trend:
    verdict: Literal["holds", "shrinks", "cannot be told", "no gain"]
    #: The gain at the largest rung less that at the smallest.
    change: float | None = None
    interval: Interval | None = None


def trend(
    gains: Sequence[Scores], variants: int, example_errors: Sequence[Sequence[Error]] = ()
) -> Trend:
    """Test whether a variant's gain holds or shrinks as the size grows.

    `gains` has, from the smallest rung, how far each seed is ahead of the baseline's. Each test is
    on one number for each seed. So it does not matter that small models are noisier, or that a
    seed's luck repeats from rung to rung. `example_errors` has those of each rung's gain.
    """
    top, level = gains[-1], 1 - FALSE_WINNERS / variants

    def over(rung: int, share: float) -> list[float]:
        return [top[seed] - share * gains[rung][seed] for seed in top if seed in gains[rung]]

    def interval(rung: int, share: float) -> Interval | None:
        """That of the largest rung's gain, less a share of another rung's."""
        values, errors = over(rung, share), []
        if example_errors:
            errors = [Error(share * size, freedom) for size, freedom in example_errors[rung]]
            errors += example_errors[-1]
        # Coarse scores can tie by chance, which is no proof of no noise.
        has_noise = len(values) > 1 and (np.ptp(values) > 1e-12 or any(e.size for e in errors))
        return mean_interval(values, level, errors) if has_noise else None

    def sign(rung: int, share: float) -> int:
        low, high = interval(rung, share) or (0, 0)
        return (low > 0) - (high < 0)

    if not (changes := over(0, 1)):
        return Trend("cannot be told")
    found = float(np.mean(changes)), interval(0, 1)
    means, at_top = [np.mean([*gain.values()]) for gain in gains], sign(-1, 0)
    if sign(0, 1) < 0 < means[0]:
        return Trend("shrinks", *found)
    if at_top > 0 and all(sign(rung, KEPT) > 0 for rung in range(len(gains) - 1)):
        return Trend("holds", *found)
    return Trend("no gain" if at_top < 0 and max(means) <= 0 else "cannot be told", *found)


@dataclass(frozen=True)
class Forecast:
    flops: float
    median: float
    #: The 95% interval of the mean that the seeds would give.
    interval: Interval


def forecast(
    flops: Sequence[float],
    scores: Sequence[Sequence[float]],
    target: float,
    *,
    is_gap: bool = False,
) -> Forecast:
    """Predict the score at `target` FLOPs from ascending rungs, with two or more seeds each.

    A few rungs cannot fix the curve's shape, the noise or the misfit, and a fit that took its
    best guesses for certain would be far too sure. So every combination on a grid counts by how
    well it explains the rungs. For each, the curve is linear in its other two parameters, and
    its prediction is normal.
    """
    means, rungs = np.array([np.mean(rung) for rung in scores]), len(scores)
    freedom = sum(len(rung) - 1 for rung in scores)
    squares = sum(np.var(rung) * len(rung) for rung in scores)
    noises = squares / scipy.stats.chi2.ppf(_NOISE_QUANTILES, freedom) / min(map(len, scores))
    # A gap between two variants can be level, and still lie off its line.
    step = max(abs(means[-1] - means[-2]), np.abs(means).max() if is_gap else 0, 1e-9)
    # The axes are the curve, the noise, the misfit, and the rungs with the target at the end.
    remoteness = _REMOTENESS ** np.array([*range(rungs - 1, -1, -1), 0])
    variances = noises[:, None, None] + (step * _MISFITS[:, None] * remoteness) ** 2
    curves = _curves(np.log(np.array([*flops, target]) / flops[-1]))[:, None, None]
    trust = 1 / variances[..., :-1]

    def total(values: Any) -> Any:
        return (trust * values).sum(-1, keepdims=True)

    level = total(means) / total(1)
    curves = curves - total(curves[..., :-1]) / total(1)
    known, wanted = curves[..., :-1], curves[..., -1:]
    spread = total(known**2)
    slopes = total(known * means) / spread
    residual = total((means - level - slopes * known) ** 2)
    volume = np.log(trust).sum(-1, keepdims=True) - np.log(spread * total(1))
    weights = special.softmax((volume - residual) / 2)
    centres = level + slopes * wanted
    widths = np.sqrt(variances[..., -1:] + 1 / total(1) + wanted**2 / spread)

    def quantile(share: float) -> float:
        def excess(value: float) -> float:
            return float((weights * special.ndtr((value - centres) / widths)).sum()) - share

        reach = 4 * widths.max()
        return float(scipy.optimize.brentq(excess, centres.min() - reach, centres.max() + reach))

    return Forecast(target, quantile(0.5), (quantile(0.025), quantile(0.975)))


def _curves(logs: Array) -> Array:
    """A row for each exponent and drift. `logs` are of FLOPs, and 0 at the last rung."""
    fine = np.union1d(np.linspace(logs[0], logs[-1], 64), logs)
    drifting = _EXPONENTS[:, None, None] * np.exp(-_DRIFTS[:, None] * fine)
    exponents = drifting.clip(_EXPONENTS[0], 1).reshape(-1, len(fine))
    integrate = scipy.integrate.cumulative_trapezoid
    slopes = np.exp(-integrate(exponents, fine, initial=0))
    curves: Array = integrate(slopes, fine, initial=0)[:, fine.searchsorted(logs)]
    return curves / curves[:, [-2]]  # One scale for all, so that none is favoured.


@dataclass(frozen=True)
class Extrapolation:
    #: The forecast of the largest rung from the others, and what that rung really gave.
    check: Forecast
    measured: float
    #: None if the check has failed.
    ahead: Forecast | None


def extrapolate(
    flops: Sequence[float],
    scores: Sequence[Sequence[float]],
    target: float,
    *,
    is_gap: bool = False,
) -> Extrapolation:
    """Forecast `target`, if the smaller rungs predict the largest. It takes three rungs."""
    check = forecast(flops[:-1], scores[:-1], flops[-1], is_gap=is_gap)
    measured = math.fsum(scores[-1]) / len(scores[-1])
    passes = check.interval[0] <= measured <= check.interval[1]
    ahead = forecast(flops, scores, target, is_gap=is_gap) if passes else None
    return Extrapolation(check, measured, ahead)
