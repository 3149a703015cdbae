"""A prepared source: its tokens, and an index that ties them to the documents of its text."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from lilm_lightning.data.cache import digest, replacing
from lilm_lightning.data.store import TokenFile, TokenStream, overlaps
from lilm_lightning.data.tokenizer import Ids, Tokenizer

#: One row for each piece: its number of tokens, then the last three fields of `Piece`.
Index = NDArray[np.int64]
TOKENS, SIZE, OFFSET, DOCUMENT = range(4)

#: Where a selection has an end-of-text token that its corpus does not.
INSERTED_EOT = (-1, 0)


def save_index(path: Path, index: Index) -> None:
    with replacing(path) as file:
        file.write(index.astype("<i8").tobytes())


def has_rows(path: Path, rows: int) -> bool:
    """Whether the index at `path` is there, and not cut short."""
    return path.is_file() and path.stat().st_size == rows * 32


def load_index(path: Path) -> Index:
    return np.fromfile(path, "<i8").reshape(-1, 4)


def sizes_before(ids: Ids, size: int, tokenizer: Tokenizer) -> NDArray[np.int64]:
    """The bytes of a piece that precede each of its tokens, and its end.

    The tokens' own lengths are scaled to the piece's true size. That changes nothing unless the
    tokenizer normalises or drops text, and then the total is still exact.
    """
    lengths = np.concatenate([[0], tokenizer.token_bytes[ids].cumsum()])
    before: NDArray[np.int64] = lengths * size // max(1, lengths[-1])
    before[-1] = size
    return before


class Corpus:
    """Opens the record that preparation leaves. Paths in it are relative to `root`.

    The record has `files` (TokenFile fields), `indexes` (path, rows, tokens, size), `documents`,
    `is_text` (whether sizes are bytes, not tokens) and `fingerprint`.
    """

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
        self._indexes = [(root / path, rows) for path, rows, _, _ in record["indexes"]]
        totals = np.cumsum([[0, 0], *(entry[2:] for entry in record["indexes"])], axis=0)
        self._token_edges, self._size_edges = totals.T.tolist()
        self._loaded: tuple[int, Index] | None = None

    @property
    def size(self) -> int:
        return int(self._size_edges[-1])

    def is_whole(self) -> bool:
        has_tokens = all(file.is_whole() for file in self.stream.files)
        return has_tokens and all(has_rows(*entry) for entry in self._indexes)

    def indexes(self) -> Iterator[Index]:
        return (load_index(path) for path, _ in self._indexes)

    def bytes_before(self, position: int) -> int:
        """The UTF-8 length of the text that the first `position` tokens stand for."""
        if position >= len(self.stream):
            return self.size
        number = bisect_right(self._token_edges, position) - 1
        if self._loaded is None or self._loaded[0] != number:
            first = [self._token_edges[number], self._size_edges[number]]
            rows = load_index(self._indexes[number][0])[:, [TOKENS, SIZE]]
            self._loaded = number, np.ascontiguousarray(np.vstack([first, rows]).cumsum(axis=0).T)
        starts, sizes = self._loaded[1]
        row = int(starts.searchsorted(position, side="right")) - 1
        start, before = int(starts[row]), int(sizes[row])
        if position == start:
            return before
        ids = self.stream.read(start, int(starts[row + 1]))
        inside = sizes_before(ids, int(sizes[row + 1]) - before, self.tokenizer)
        return before + int(inside[position - start])


class Selection:
    """Ranges of a corpus, end to end: what one source gives to one split."""

    def __init__(
        self,
        corpus: Corpus,
        ranges: list[Any],
        documents: int | None,
        size: int | None,
        held: str = "",
    ) -> None:
        self.corpus = corpus
        self.ranges = ranges
        self._held = held
        self.documents = documents
        self.text_bytes = size if corpus.is_text else None
        self._edges = np.cumsum([0, *(stop - start for start, stop in ranges)]).tolist()

    def __len__(self) -> int:
        return int(self._edges[-1])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.corpus.fingerprint, self.ranges)

    @cached_property
    def text_fingerprint(self) -> str:
        """Of a hold-out or of a whole corpus. Ready-made ids stand for themselves."""
        if not self.corpus.is_text:
            return self.fingerprint
        if self._held:
            return self._held
        state = xxh3_128(str(self.text_bytes).encode())
        for index in self.corpus.indexes():
            state.update(index[index[:, OFFSET] == 0, DOCUMENT].tobytes())
        return state.hexdigest()

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        for number, offset, count in overlaps(self._edges, start, stop):
            first = self.ranges[number][0] + offset
            yield first, first + count

    def read(self, start: int, stop: int) -> Ids:
        stream, eot = self.corpus.stream, self.corpus.tokenizer.eot_id
        parts = [
            np.array([eot]) if part == INSERTED_EOT else stream.read(*part)
            for part in self._parts(start, stop)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def bytes_between(self, start: int, stop: int) -> int | None:
        """The UTF-8 length of the text of these tokens, if it can be known."""
        corpus = self.corpus
        if corpus.is_text:
            parts = (part for part in self._parts(start, stop) if part != INSERTED_EOT)
            return sum(corpus.bytes_before(end) - corpus.bytes_before(at) for at, end in parts)
        if not corpus.tokenizer.byte_level:
            return None
        ids = self.read(start, stop) if start < stop else np.zeros(0, np.int64)
        return int(corpus.tokenizer.token_bytes[ids].sum())
