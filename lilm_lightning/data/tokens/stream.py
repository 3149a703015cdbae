"""Flat files of token ids, read as one sequence."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from lilm_lightning.data.read.files import local_stamp
from lilm_lightning.data.tokens.chunks import check_ids
from lilm_lightning.data.tokens.progress import progress_bar
from lilm_lightning.data.tokens.tokenizer import Ids
from lilm_lightning.errors import UserError

_BLOCK_TOKENS = 1 << 20
_SAMPLES, _SAMPLE_TOKENS = 256, 4096


class TokenFile(NamedTuple):
    path: str
    dtype: str
    header_bytes: int
    tokens: int
    #: What messages call it, if it is a copy.
    shown: str = ""
    #: Whether a file beside it has a byte for each token, which is 0 unless that is a target.
    has_mask: bool = False
    #: The `local_stamp` of a file of the user's, which anything may write to during a run.
    stamp: str = ""

    @property
    def mask(self) -> "TokenFile":
        return TokenFile(str(Path(self.path).with_suffix(".mask")), "?", 0, self.tokens)

    def is_whole(self) -> bool:
        path, needed = Path(self.path), self.tokens * np.dtype(self.dtype).itemsize
        whole = path.is_file() and path.stat().st_size >= self.header_bytes + needed
        return whole and (not self.has_mask or self.mask.is_whole())

    def read(self, start: int, count: int) -> Ids:
        """Opens the file for a moment, so that thousands of shards need no more descriptors."""
        ids = np.empty(count, self.dtype)
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.header_bytes + start * ids.itemsize)
                if file.readinto(ids.view(np.uint8).data) < ids.nbytes:
                    raise OSError("it ends too soon")
        except OSError as error:
            raise UserError(
                f"{self.path} was removed or cut short while in use ({error}). "
                "Run the command again."
            ) from None
        return ids

    def current_stamp(self) -> str:
        try:
            return self.stamp and local_stamp(Path(self.path).stat())
        except OSError:
            return ""


def overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The parts of [start, stop) in the intervals between `edges`, as (interval, offset, size)."""
    while start < stop:
        index = bisect_right(edges, start) - 1
        count = min(stop, edges[index + 1]) - start
        yield index, start - edges[index], count
        start += count


class TokenStream:
    """Files end to end. Every read is checked, so no id outside the vocabulary gets past."""

    def __init__(
        self, files: Sequence[TokenFile], vocab_size: int, expected: str = "", sampled: bool = False
    ) -> None:
        """`expected` is the fingerprint that it must keep, which covers a sample if `sampled`."""
        self.files = files
        self._expected, self._sampled = expected, sampled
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
                if file.current_stamp() != file.stamp:
                    self._require_same_tokens(file)
                    file = self.files[index]
                check_ids(ids, self.vocab_size, file.shown or file.path, at)
                yield ids

    def _require_same_tokens(self, changed: TokenFile) -> None:
        """`touch` and `chmod` move a stamp too, and are no reason to end a run."""
        files = [file._replace(stamp=file.current_stamp()) for file in self.files]
        # A sample can miss an edit, so there the size and the modification time must also hold.
        was_written = any(
            old.stamp.split()[:2] != new.stamp.split()[:2]
            for old, new in zip(self.files, files, strict=True)
        )
        if self._expected and not (self._sampled and was_written):
            with suppress(UserError):
                now = TokenStream(files, self.vocab_size, sampled=self._sampled)
                if now.fingerprint() == self._expected:
                    self.files = files
                    return
        raise UserError(
            f"{changed.path} has changed while in use. To go on from the last checkpoint, put "
            "back its tokens. Write new tokens to a file of another name."
        )

    def fingerprint(self, ranges: Sequence[tuple[int, int]] | None = None) -> str:
        """A hash of the ids (or of those in `ranges`) and their labels, however they are stored."""
        if self._sampled and not ranges:
            starts = [(len(self) - _SAMPLE_TOKENS) * n // (_SAMPLES - 1) for n in range(_SAMPLES)]
            ranges = [(start, start + _SAMPLE_TOKENS) for start in starts]
        state = xxh3_128(str(len(self)).encode())
        with progress_bar("Checking tokens", None if ranges else len(self), " tokens") as progress:
            for start, stop in ranges or [(0, len(self))]:
                for block in self.blocks(start, stop):
                    state.update(block.astype("<u4").data)
                    progress.update(len(block))
        for start in range(0, len(self) if self.has_labels else 0, _BLOCK_TOKENS):
            state.update(self.scored(start, min(len(self), start + _BLOCK_TOKENS)).tobytes())
        return state.hexdigest()
