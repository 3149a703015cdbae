"""How much a score owes to the draw of its examples: questions, conversations or blocks of text.

A metric is a ratio of two totals over examples. The delta method turns each example into one value
whose mean is that ratio, so the standard error is that of a mean. Seeds answer the same examples,
so their values are averaged first, and more seeds do not shrink what they share.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from lilm_lightning.runs.scores import Examples
from lilm_lightning.studies.compare.statistics import Error

Array = NDArray[np.float64]

# Thirty right answers of thirty show no spread, though the next may be wrong. So the spread of
# right-or-wrong scores counts these too, after Agresti and Coull, and Bonett and Price.
_IMAGINED_SCORES = (0, 0, 1, 1)
_IMAGINED_DIFFERENCES = (-1, 1)
_FEWEST_STRETCHES = _BLOCKS_IN_A_STRETCH = 8


class Scored:
    """What a variant's runs have kept of one metric: each one's examples and stated error."""

    def __init__(self, examples: Sequence[Examples | None], stated: Sequence[float | None]) -> None:
        self._stated = [error for error in stated if error is not None and math.isfinite(error)]
        found = [each for each in examples if each and sum(each.counts) > 0]
        # A run without examples, as from an earlier release, cannot be averaged with the others.
        is_whole = len(found) == len(examples) and len({len(each.sums) for each in found}) == 1
        self._sums = np.array([each.sums for each in found if is_whole], ndmin=2)
        self._counts = np.array([each.counts for each in found if is_whole], ndmin=2)

    def error(self) -> Error | None:
        """The error of the variant's mean. None if its runs have kept nothing that tells it."""
        if (used := self._used()).sum() > 1:
            imagined = _IMAGINED_SCORES if self._is_right_or_wrong() else ()
            return _error_of_mean(self._values(used), imagined)
        return Error(fmean(self._stated), math.inf) if self._stated else None

    def errors_of_difference(self, other: "Scored") -> list[Error]:
        """The error paired by example, or else both variants' own. Empty if it is unknown."""
        ours, theirs = self._used(), other._used()
        if len(ours) == len(theirs) and min(ours.sum(), theirs.sum()) > 1:
            is_coarse = self._is_right_or_wrong() and other._is_right_or_wrong()
            gaps = self._values(ours | theirs) - other._values(ours | theirs)
            return [_error_of_mean(gaps, _IMAGINED_DIFFERENCES if is_coarse else ())]
        one, two = self.error(), other.error()
        return [one, two] if one and two else []

    def _used(self) -> NDArray[np.bool_]:
        """Which examples count. An empty one would only overstate the degrees of freedom."""
        return np.asarray(self._counts.any(axis=0))

    def _is_right_or_wrong(self) -> bool:
        return bool(np.isin([self._sums, self._counts], (0, 1)).all())

    def _values(self, used: NDArray[np.bool_]) -> Array:
        sums, counts = self._sums[:, used], self._counts[:, used]
        ratios = sums.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
        values = ratios + (sums - ratios * counts) / counts.mean(axis=1, keepdims=True)
        return np.asarray(values.mean(axis=0))


def as_stretches(blocks: Examples) -> Examples:
    """Join neighbouring blocks of a text, which share documents and so are not independent."""
    pairs = np.array([pair for pair in zip(blocks.sums, blocks.counts, strict=True) if pair[1]])
    if len(pairs) <= _FEWEST_STRETCHES:
        return blocks
    parts = np.array_split(pairs, max(_FEWEST_STRETCHES, len(pairs) // _BLOCKS_IN_A_STRETCH))
    sums, counts = np.transpose([part.sum(axis=0) for part in parts]).tolist()
    return Examples(sums, counts)


def as_perplexity(loss: Examples, perplexity: float) -> Examples:
    """Give examples of a perplexity from those of its loss, along the exponential's tangent."""
    shift = 1 - math.log(perplexity)
    pairs = zip(loss.sums, loss.counts, strict=True)
    return Examples([perplexity * (nats + shift * count) for nats, count in pairs], loss.counts)


def _error_of_mean(values: Array, imagined: Sequence[float]) -> Error:
    spread = float(np.std([*values, *imagined], ddof=1))
    return Error(spread / math.sqrt(len(values)), len(values) - 1)
