"""Which window each training sequence is: a pure function of the seed and its position."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from xxhash import xxh3_64_intdigest

_ROUNDS = 6


def shuffled(index: int, count: int, key: int) -> int:
    """Item `index` of the permutation of range(count) that `key` picks, in constant memory.

    A Feistel network permutes a power of four, and is applied until it lands inside the range.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            noise = xxh3_64_intdigest((right << 3 | turn).to_bytes(8, "little"), key)
            left, right = right, left ^ (noise & mask)
        index = left << half | right
        if index < count:
            return index


class WindowOrder:
    """An endless sequence of (source, window) pairs.

    The sources are halved again and again, and each pair of halves takes turns in exact
    proportion to its weights. A source is thus never further than log2(sources) sequences from
    its share, and any position is found without going through the earlier ones.
    """

    def __init__(self, windows: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self.windows = windows
        self.seed = seed
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._edges = [0, *accumulate(int(weight * scale) for weight in exact)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        low, high = 0, len(self.windows)
        while high - low > 1:
            middle = (low + high) // 2
            before = self._first_half(position, low, high)
            if self._first_half(position + 1, low, high) > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        epoch, index = divmod(position, self.windows[low])
        key = xxh3_64_intdigest(f"{self.seed} {low} {epoch}".encode())
        return low, shuffled(index, self.windows[low], key)

    def draws(self, sequences: int) -> list[int]:
        """How many of the first `sequences` come from each source."""

        def share(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [count]
            middle, first = (low + high) // 2, self._first_half(count, low, high)
            return share(first, low, middle) + share(count - first, middle, high)

        return share(sequences, 0, len(self.windows))

    def _first_half(self, count: int, low: int, high: int) -> int:
        edges = self._edges
        part, whole = edges[(low + high) // 2] - edges[low], edges[high] - edges[low]
        return (2 * count * part + whole) // (2 * whole)
