"""Flat files of token ids, read as one sequence through memory maps."""

import mmap
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from lilm_lightning.data.pieces import check_ids
from lilm_lightning.data.progress import progress_bar
from lilm_lightning.data.tokenizer import Ids
from lilm_lightning.errors import UserError

# Each map holds a file descriptor, and all the streams of a process share this allowance.
_MOST_OPEN = 64
_BLOCK_TOKENS = 1 << 20
_open_maps: dict[tuple[object, int], Ids] = {}


class TokenFile(NamedTuple):
    path: str
    dtype: str
    header_bytes: int
    tokens: int
    #: What messages call it, if it is a copy.
    origin: str = ""

    def is_whole(self) -> bool:
        path, needed = Path(self.path), self.tokens * np.dtype(self.dtype).itemsize
        return path.is_file() and path.stat().st_size >= self.header_bytes + needed


def overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The parts of [start, stop) in the intervals between `edges`, as (interval, offset, size)."""
    while start < stop:
        index = bisect_right(edges, start) - 1
        count = min(stop, edges[index + 1]) - start
        yield index, start - edges[index], count
        start += count


class TokenStream:
    """Files end to end. Every read is checked, so no id outside the vocabulary gets past."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self.files = files
        self.vocab_size = vocab_size
        self._edges = [0, *accumulate(file.tokens for file in files)]
        self._identity = object()

    def __len__(self) -> int:
        return self._edges[-1]

    def read(self, start: int, stop: int) -> Ids:
        parts = [
            self._checked(self._map(index)[offset : offset + count], index, offset)
            for index, offset, count in overlaps(self._edges, start, stop)
        ]
        return np.concatenate(parts, dtype=np.int64) if parts else np.zeros(0, np.int64)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Ids]:
        """The same tokens for one long pass: mapped pages would pile up in the process."""
        for index, offset, count in overlaps(self._edges, start, stop or len(self)):
            file = self.files[index]
            for at in range(offset, offset + count, _BLOCK_TOKENS):
                size = min(_BLOCK_TOKENS, offset + count - at)
                skip = file.header_bytes + at * np.dtype(file.dtype).itemsize
                yield self._checked(
                    np.fromfile(file.path, file.dtype, size, offset=skip), index, at
                )

    def fingerprint(self, ranges: Sequence[tuple[int, int]] | None = None) -> str:
        """A hash of the ids (or of those in `ranges`), however they are stored."""
        state = xxh3_128(str(len(self)).encode())
        with progress_bar("Checking tokens", None if ranges else len(self), " tokens") as progress:
            for start, stop in ranges or [(0, len(self))]:
                for block in self.blocks(start, stop):
                    state.update(block.astype("<u4").data)
                    progress.update(len(block))
        return state.hexdigest()

    def _checked(self, ids: Ids, index: int, offset: int) -> Ids:
        file = self.files[index]
        check_ids(ids, self.vocab_size, file.origin or file.path, offset)
        return ids

    def _map(self, index: int) -> Ids:
        key = self._identity, index
        ids = _open_maps.pop(key, None)
        if ids is None:
            ids = _map_file(self.files[index])
            if len(_open_maps) >= _MOST_OPEN:
                del _open_maps[next(iter(_open_maps))]
        _open_maps[key] = ids
        return ids


def _map_file(file: TokenFile) -> Ids:
    try:
        with Path(file.path).open("rb") as stream:
            pages: Any = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_RANDOM"):
            pages.madvise(mmap.MADV_RANDOM)  # or each window reads megabytes ahead
        return np.frombuffer(pages, file.dtype, file.tokens, file.header_bytes)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{file.path} was removed or cut short while in use ({error}). Run the command again."
        ) from None
