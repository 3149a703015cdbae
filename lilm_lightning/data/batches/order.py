"""Which window each training sequence is. Any position is found without the earlier ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Cursor:
    """How far a source has been read, in passes that each visit every window once."""

    windows: int
    #: The source's place in the list where it was first read. It sets the order with the seed.
    place: int
    #: Each seed, after the number of windows that had been drawn when it took over.
    seeds: Sequence[Sequence[int]]
    drawn: int = 0

    def window(self, draw: int) -> int:
        epoch, index = divmod(draw, self.windows)
        for since, seed in reversed(self.seeds):
            if since <= draw:
                # A seed that took over in mid-pass shuffles only what was left of it.
                read = max(0, since - epoch * self.windows)
                key = xxh3_64_intdigest(f"{seed} {self.place} {epoch}".encode())
                index = read + shuffled(index - read, self.windows - read, key)
                if not read:
                    break
        return index

    def advanced(self, count: int) -> "Cursor":
        return replace(self, drawn=self.drawn + count)

    def seeded(self, seed: int) -> "Cursor":
        is_same = seed == self.seeds[-1][1]
        return self if is_same else replace(self, seeds=[*self.seeds, [self.drawn, seed]])


class Mixture:
    """An endless sequence of sources, each with the number of its earlier turns.

    The sources are halved again and again, and each pair of halves takes turns in exact
    proportion to its weights. A source is thus never further than log2(sources) sequences from
    its share.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._count = len(weights)
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._edges = [0, *accumulate(int(weight * scale) for weight in exact)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        low, high = 0, self._count
        while high - low > 1:
            middle = (low + high) // 2
            before = self._first_half(position, low, high)
            if self._first_half(position + 1, low, high) > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        return low, position

    def draws(self, sequences: int) -> list[int]:
        """How many of the first `sequences` come from each source."""

        def share(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [count]
            middle, first = (low + high) // 2, self._first_half(count, low, high)
            return share(first, low, middle) + share(count - first, middle, high)

        return share(sequences, 0, self._count)

    def _first_half(self, count: int, low: int, high: int) -> int:
        edges = self._edges
        part, whole = edges[(low + high) // 2] - edges[low], edges[high] - edges[low]
        return (2 * count * part + whole) // (2 * whole)
