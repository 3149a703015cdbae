"""Pack items of many lengths into rows of one size.

It works on the count of each length, so millions of items take little longer than thousands.
Checkpoints count their place in these rows: the same lengths must give the same rows for good.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

#: The lengths that one search tries. More would not fill a row any better.
_MOST_CANDIDATES = 256
#: A search ends once all but this part of the row is filled.
_SLACK = 1 / 1024
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def assign_rows(lengths: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Return each item's row, counted from 0. Every length is from 1 to `size`."""
    counts = np.bincount(lengths)
    # Scattered, or neighbours in a sorted file would share their rows.
    scattered = np.arange(len(lengths), dtype=np.uint64) * _GOLDEN_RATIO
    by_length, taken = np.lexsort((scattered, lengths)), (counts.cumsum() - counts).tolist()
    rows, first = np.empty(len(lengths), np.int64), 0
    for pattern, repeats in _patterns(counts.tolist(), size):
        for length, copies in pattern.items():
            items = by_length[taken[length] : taken[length] + copies * repeats]
            rows[items] = first + np.arange(len(items)) % repeats
            taken[length] += len(items)
        first += repeats
    return rows


def _patterns(counts: list[int], size: int) -> Iterator[tuple[Counter[int], int]]:
    """Yield the lengths of a row, and how many rows are like it. The longest item opens each."""
    lengths = [length for length, count in enumerate(counts) if count]

    def take(length: int, number: int) -> None:
        counts[length] -= number
        if number and not counts[length]:
            del lengths[bisect_right(lengths, length) - 1]

    slack = int(size * _SLACK)
    while lengths:
        pattern, room, chosen = Counter[int](), size, [lengths[-1]]
        while chosen:
            for length in chosen:
                take(length, 1)
            pattern.update(chosen)
            room -= sum(chosen)
            fitting = bisect_right(lengths, room)
            step = -(-fitting // _MOST_CANDIDATES)
            chosen = _fullest(lengths[fitting - 1 :: -step], counts, room, slack) if fitting else []
        more = min(counts[length] // copies for length, copies in pattern.items())
        for length, copies in pattern.items():
            take(length, copies * more)
        yield pattern, 1 + more


def _fullest(candidates: list[int], counts: list[int], room: int, slack: int) -> list[int]:
    """Choose the items whose sum is closest to `room`, long ones first, as short ones fit later."""
    # Bit n of `sums` says that some of the items so far add up to n.
    sums, within, before = 1, (2 << room) - 1, []
    for length in (n for n in candidates for _ in range(min(counts[n], room // n))):
        before.append((length, sums))
        sums |= sums << length & within
        if sums.bit_length() > room - slack:
            break
    total, chosen = sums.bit_length() - 1, []
    for length, sums in reversed(before):
        if not sums >> total & 1:
            chosen.append(length)
            total -= length
    return chosen
