"""A tokenized source: flat files of token ids read as one stream, and an index of its documents.

Every read is checked, so no id outside the vocabulary gets past, and neither does a file that was
rewritten during the run. A fingerprint hashes the ids alone, however they are stored.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from lilm_lightning.atomic import replacing
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.token_cache import digest, local_stamp, progress_bar
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer
from lilm_lightning.errors import UserError

_BLOCK_TOKENS = 1 << 20
#: One row for each chunk: its number of tokens, then the size, offset and document of its `Chunk`.
Index = NDArray[np.int64]
TOKENS, SIZE, OFFSET, DOCUMENT = range(4)
#: For each document hash, the offsets between which its copies are held out.
Held = dict[int, tuple[int, int]]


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
        """Read ids. The file is open only for a moment, since a corpus may have thousands."""
        ids = np.empty(count, self.dtype)
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.header_bytes + start * ids.itemsize)
                if file.readinto(ids.view(np.uint8).data) < ids.nbytes:
                    raise OSError("it ends too soon")
                if self.stamp and local_stamp(Path(self.path).stat()) != self.stamp:
                    raise OSError("it was written to, or touched")
        except OSError as error:
            raise UserError(
                f"{self.path} has changed while in use ({error}). Run the command again: "
                "it goes on from the last checkpoint if the tokens are as they were."
            ) from None
        return ids


def check_ids(ids: Ids, vocab_size: int, place: str, first_position: int = 0) -> None:
    if ids.max() >= vocab_size or (ids.dtype.kind != "u" and ids.min() < 0):
        index = int(np.flatnonzero((ids >= vocab_size) | (ids < 0))[0])
        raise UserError(
            f"{place}, position {first_position + index}: token id {ids[index]} is outside the "
            f"vocabulary of {vocab_size}. Set data.tokenizer to the one that made these tokens."
        )


def overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the parts of [start, stop) between `edges`, as (interval, offset, size)."""
    while start < stop:
        index = bisect_right(edges, start) - 1
        count = min(stop, edges[index + 1]) - start
        yield index, start - edges[index], count
        start += count


class TokenStream:
    """Token files, read end to end."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self.files = files
        self.vocab_size = vocab_size
        self.has_labels = any(file.has_mask for file in files)
        self._edges = [0, *accumulate(file.tokens for file in files)]

    def __len__(self) -> int:
        return self._edges[-1]

    def read(self, start: int, stop: int) -> Ids:
        return np.concatenate(list(self.blocks(start, stop)), dtype=np.int64)

    def loss_mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Return whether each token is a target."""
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
        """Hash the ids (or those in `ranges`) and their loss mask."""
        state = xxh3_128(str(len(self)).encode())
        with progress_bar("Checking tokens", None if ranges else len(self), " tokens") as progress:
            for start, stop in ranges or [(0, len(self))]:
                for block in self.blocks(start, stop):
                    state.update(block.astype("<u4").data)
                    progress.update(len(block))
        for start in range(0, len(self) if self.has_labels else 0, _BLOCK_TOKENS):
            state.update(self.loss_mask(start, min(len(self), start + _BLOCK_TOKENS)).tobytes())
        return state.hexdigest()


def save_index(path: Path, index: Index) -> None:
    with replacing(path) as file:
        file.write(index.astype("<i8").tobytes())


def has_rows(path: Path, rows: int) -> bool:
    """Say whether the index at `path` is there, and not cut short."""
    return path.is_file() and path.stat().st_size == rows * 32


def load_index(path: Path) -> Index:
    return np.fromfile(path, "<i8").reshape(-1, 4)


def sizes_before(ids: Ids, size: int, tokenizer: Tokenizer) -> NDArray[np.int64]:
    """Count the bytes of a chunk that precede each of its tokens, and its end.

    The tokens' own lengths are scaled to the chunk's true size. That changes nothing unless the
    tokenizer normalises or drops text, and then the total is still exact.
    """
    lengths = np.concatenate([[0], tokenizer.token_bytes[ids].cumsum()])
    before: NDArray[np.int64] = lengths * size // max(1, lengths[-1])
    before[-1] = size
    return before


class Corpus:
    """Opens the record that preparation leaves. Paths in it are relative to `root`.

    The record has `files` (TokenFile fields), `indexes` (path, rows, tokens, size), `documents`,
    `is_text` (whether sizes are bytes, not tokens), `fingerprint` and, for text, `lost_bytes`
    and `is_altered`. Conversations have `is_templated`, their `kind`, and sizes in bytes.
    """

    #: The source and the role that it was prepared from.
    origin: tuple[Source, str]

    def __init__(
        self, record: dict[str, Any], root: Path, tokenizer: Tokenizer, inputs: Iterable[str] = ()
    ) -> None:
        self.tokenizer = tokenizer
        self.documents: int | None = record["documents"]
        self.is_text: bool = record["is_text"]
        self.fingerprint: str = record["fingerprint"]
        #: The files that it was prepared from, by `DataFile.identity`.
        self.inputs = frozenset(inputs)
        #: Names this entry of the cache, where the fingerprint names the tokens.
        self.key = digest(record["indexes"])
        files = [TokenFile(str(root / path), *rest) for path, *rest in record["files"]]
        self.stream = TokenStream(files, tokenizer.vocab_size)
        #: Whether only some tokens are targets. `stream.loss_mask` tells which.
        self.has_labels = self.stream.has_labels
        #: Whether it was read as messages. Sizes are then their bytes, whatever the tokenizer.
        self.is_templated: bool = record.get("is_templated", False)
        #: Whether each row of the index is a sequence of a conversation, after an end of text.
        self.is_conversations = self.is_templated or self.has_labels
        #: `pairs` or `prompts`, where it holds those.
        self.kind: str | None = record.get("kind")
        self._indexes = [(root / path, rows) for path, rows, _, _ in record["indexes"]]
        self.chunks: int = sum(rows for _, rows in self._indexes)
        self.hash_files = [path.with_suffix(".hashes") for path, _ in self._indexes]
        totals = np.cumsum([[0, 0], *(entry[2:] for entry in record["indexes"])], axis=0)
        self._token_edges, self._size_edges = totals.T.tolist()
        #: The part of its text that the tokenizer drops or turns into its unknown token.
        self.lost_share: float = min(1, record.get("lost_bytes", 0) / max(1, self.size))
        #: Whether the tokens give the text back, without which bits per byte would be too low.
        self.is_faithful = not (self.lost_share or record.get("is_altered"))
        self._loaded: tuple[int, Index] | None = None

    @property
    def size(self) -> int:
        return int(self._size_edges[-1])

    def is_whole(self) -> bool:
        has_tokens = all(file.is_whole() for file in self.stream.files)
        return has_tokens and all(has_rows(*entry) for entry in self._indexes)

    def indexes(self) -> Iterator[Index]:
        return (load_index(path) for path, _ in self._indexes)

    def indexes_with_starts(self) -> Iterator[tuple[Index, NDArray[np.int64]]]:
        """Yield each part of the index, with the position of each of its chunks in the stream."""
        for index, first in zip(self.indexes(), self._token_edges, strict=False):
            yield index, first + index[:, TOKENS].cumsum() - index[:, TOKENS]

    def bytes_before(self, position: int) -> int:
        """Return the UTF-8 length of the text that the first `position` tokens stand for."""
        if position >= len(self.stream):
            return self.size
        number = bisect_right(self._token_edges, position) - 1
        loaded = self._loaded  # Another thread that reads ahead may replace it.
        if loaded is None or loaded[0] != number:
            first = [self._token_edges[number], self._size_edges[number]]
            rows = load_index(self._indexes[number][0])[:, [TOKENS, SIZE]]
            totals = np.ascontiguousarray(np.vstack([first, rows]).cumsum(axis=0).T)
            loaded = self._loaded = number, totals
        starts, sizes = loaded[1]
        row = int(starts.searchsorted(position, side="right")) - 1
        start, before = int(starts[row]), int(sizes[row])
        if position == start:
            return before
        ids = self.stream.read(start, int(starts[row + 1]))
        inside = sizes_before(ids, int(sizes[row + 1]) - before, self.tokenizer)
        return before + int(inside[position - start])
