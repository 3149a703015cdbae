"""How often a ladder's trend and extrapolation are right, on simulated ladders.

python benchmarks/ladder_statistics.py
"""

import argparse
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lilm_lightning.studies.compare.scaling import extrapolate, trend

Array = NDArray[np.float64]
Random = np.random.Generator
#: Gives the true losses at some FLOPs, counted from 1 at the first rung.
Law = Callable[[Random, Array], Array]

_GROWTH = 8.0
NOISES: dict[str, Callable[[Random, tuple[int, int]], Array]] = {
    "normal": lambda random, shape: random.normal(size=shape),
    "skewed": lambda random, shape: random.exponential(size=shape) - 1,
    "heavy-tailed": lambda random, shape: random.standard_t(3, shape),
}


def _with_floor(random: Random, flops: Array) -> Array:
    return 1.7 + 2 * flops ** -random.uniform(0.1, 0.4)


def _without_floor(random: Random, flops: Array) -> Array:
    return 4 * flops ** -random.uniform(0.03, 0.1)


def _two_terms(random: Random, flops: Array) -> Array:
    return 1.7 + flops ** -random.uniform(0.05, 0.2) + flops ** -random.uniform(0.3, 0.8)


def _uneven(random: Random, flops: Array) -> Array:
    """Each rung is as good as one with about a tenth more or fewer FLOPs."""
    return _with_floor(random, flops * random.lognormal(0, 0.1, len(flops)))


def _kinked(random: Random, flops: Array) -> Array:
    """Somewhere on the ladder, the exponent changes by up to a half."""
    kink = flops[-2] ** random.uniform()
    return _with_floor(random, flops * np.maximum(flops / kink, 1) ** random.uniform(-0.5, 0.5))


def _stalling(random: Random, flops: Array) -> Array:
    """Nothing improves beyond the ladder, as when the text runs out. No rung can show that."""
    return _with_floor(random, np.minimum(flops, flops[-2]))


LAWS: dict[str, Law] = {
    "power law with a floor": _with_floor,
    "power law without one": _without_floor,
    "sum of two power laws": _two_terms,
    "rungs that lie off the curve": _uneven,
    "power law with a kink": _kinked,
    "loss that stalls above the ladder": _stalling,
}
#: Of the first rung's gain, what is left at the last.
GAINS = {"constant": 1.0, "halving": 0.5, "vanishing": 0.0}


def _noise(random: Random, kind: str, rungs: int, seeds: int) -> Array:
    """About 0.01. Part of a seed's luck repeats, and the first rung has twice the last's noise."""
    luck = NOISES[kind](random, (rungs, seeds)) + NOISES[kind](random, (1, seeds))
    return 0.007 * np.linspace(1.33, 0.67, rungs)[:, None] * luck


def coverage(law: Law, rungs: int, ladders: int, *, is_gap: bool = False) -> tuple[float, ...]:
    """Of the next rung: how often there is an interval, how often it is right, and its width."""
    random, hits, widths = np.random.default_rng(0), [], []
    flops = _GROWTH ** np.arange(rungs + 1)
    for number in range(ladders):
        losses = law(random, flops)
        # The gap to a variant that gains a constant, and makes more or less of its FLOPs.
        truth = (losses - 1.7) * random.uniform(-0.1, 0.1) - 0.02 if is_gap else losses
        scores = truth[:, None] + _noise(random, list(NOISES)[number % 3], rungs + 1, 3)
        found = extrapolate(flops[:-1].tolist(), scores[:-1].tolist(), flops[-1], is_gap=is_gap)
        if found.ahead:
            low, high = found.ahead.interval
            hits.append(low <= scores[-1].mean() <= high)
            widths.append((high - low) / 2)
    return len(hits) / ladders, float(np.mean(hits)), float(np.median(widths))


def verdicts(left: float, noise: str, seeds: int, ladders: int) -> dict[str, float]:
    """The share of each, for a gain of 0.1 at the first of three rungs."""
    random, counts = np.random.default_rng(0), Counter[str]()
    for _ in range(ladders):
        gains = 0.1 * np.linspace(1, left, 3)[:, None] + _noise(random, noise, 3, seeds)
        counts[trend([dict(enumerate(rung)) for rung in gains], variants=1).verdict] += 1
    return {word: counts[word] / ladders for word in ("holds", "shrinks", "cannot be told")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ladders", type=int, default=1000)
    ladders = parser.parse_args().ladders
    for is_gap in (False, True):
        for name, law in LAWS.items():
            for rungs in (3, 5):
                given, right, width = coverage(law, rungs, ladders, is_gap=is_gap)
                what = f"{'difference' if is_gap else 'loss'}, {name}, {rungs} rungs"
                print(f"{what}: given {given:.1%}, right {right:.1%}, ± {width:.3f}")
    for name, left in GAINS.items():
        for noise in NOISES:
            for seeds in (3, 5):
                shares = verdicts(left, noise, seeds, ladders).items()
                text = ", ".join(f"{word} {share:.1%}" for word, share in shares)
                print(f"{name} gain, {noise} noise, {seeds} seeds: {text}")


if __name__ == "__main__":
    main()
