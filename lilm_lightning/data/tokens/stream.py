"""Flat files of token ids, read as one sequence through memory maps."""

import mmap
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from lilm_lightning.data.tokens.chunks import check_ids
from lilm_lightning.data.tokens.progress import progress_bar
from lilm_lightning.data.tokens.tokenizer import Ids
from lilm_lightning.errors import UserError

_BLOCK_TOKENS = 1 << 20
_WINDOW_TOKENS = 1 << 16


class TokenFile(NamedTuple):
    path: str
    dtype: str
    header_bytes: int
    tokens: int
    #: What messages call it, if it is a copy.
    shown: str = ""
    #: Whether a file beside it has a byte for each token, which is 0 unless that is a target.
    has_mask: bool = False

    @property
    def mask(self) -> "TokenFile":
        return TokenFile(str(Path(self.path).with_suffix(".mask")), "?", 0, self.tokens)

    def is_whole(self) -> bool:
        path, needed = Path(self.path), self.tokens * np.dtype(self.dtype).itemsize
        whole = path.is_file() and path.stat().st_size >= self.header_bytes + needed
        return whole and (not self.has_mask or self.mask.is_whole())

    def read(self, start: int, count: int) -> Ids:
        """Maps only these tokens, for a moment.

        A lasting map would hold a file descriptor, and every page that it ever touched would
        count as the memory of the process.
        """
        width = np.dtype(self.dtype).itemsize
        first = self.header_bytes + start * width
        skip = first % mmap.ALLOCATIONGRANULARITY
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                length, offset = skip + count * width, first - skip
                pages = mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset)
            finally:
                os.close(descriptor)
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.path} was removed or cut short while in use ({error}). "
                "Run the command again."
            ) from None
        with pages:
            if count <= _WINDOW_TOKENS and hasattr(mmap, "MADV_RANDOM"):
                # One disk read of just this window, and not of the megabytes around it.
                pages.madvise(mmap.MADV_RANDOM)
                pages.madvise(mmap.MADV_WILLNEED)
            return np.frombuffer(pages[skip:], self.dtype)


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
        self.has_labels = any(file.has_mask for file in files)
        self._edges = [0, *accumulate(file.tokens for file in files)]

    def __len__(self) -> int:
        return self._edges[-1]

    def read(self, start: int, stop: int) -> Ids:
        return np.concatenate(list(self.blocks(start, stop)), dtype=np.int64)

    def scored(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Whether each token is a target."""
        mask, at = np.ones(stop - start, bool), 0
        for index, offset, count in overlaps(self._edges, start, stop):
            if self.files[index].has_mask:
                mask[at : at + count] = self.files[index].mask.read(offset, count)
            at += count
        return mask

    def blocks(self, start: int, stop: int) -> Iterator[Ids]:
        for index, offset, count in overlaps(self._edges, start, stop):
            file = self.files[index]
            for at in range(offset, offset + count, _BLOCK_TOKENS):
                ids = file.read(at, min(_BLOCK_TOKENS, offset + count - at))
                check_ids(ids, self.vocab_size, file.shown or file.path, at)
                yield ids

    def fingerprint(self, ranges: Sequence[tuple[int, int]] | None = None) -> str:
        """A hash of the ids and their labels (or of those in `ranges`), however they are stored."""
        state = xxh3_128(str(len(self)).encode())
        with progress_bar("Checking tokens", None if ranges else len(self), " tokens") as progress:
            for start, stop in ranges or [(0, len(self))]:
                for block in self.blocks(start, stop):
                    state.update(block.astype("<u4").data)
                    progress.update(len(block))
        for start in range(0, len(self) if self.has_labels else 0, _BLOCK_TOKENS):
            state.update(self.scored(start, min(len(self), start + _BLOCK_TOKENS)).tobytes())
        return state.hexdigest()
