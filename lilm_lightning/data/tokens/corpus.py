"""A prepared source: its tokens, and an index that ties them to the documents of its text."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lilm_lightning.atomic import replacing
from lilm_lightning.data.token_cache import digest
from lilm_lightning.data.tokens.stream import TokenFile, TokenStream
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer

#: One row for each chunk: its number of tokens, then the size, offset and document of its `Chunk`.
Index = NDArray[np.int64]
TOKENS, SIZE, OFFSET, DOCUMENT = range(4)
#: For each document hash, the offsets between which its copies are held out.
Held = dict[int, tuple[int, int]]


def save_index(path: Path, index: Index) -> None:
    with replacing(path) as file:
        file.write(index.astype("<i8").tobytes())


def has_rows(path: Path, rows: int) -> bool:
    """Whether the index at `path` is there, and not cut short."""
    return path.is_file() and path.stat().st_size == rows * 32


def load_index(path: Path) -> Index:
    return np.fromfile(path, "<i8").reshape(-1, 4)


def sizes_before(ids: Ids, size: int, tokenizer: Tokenizer) -> NDArray[np.int64]:
    """The bytes of a chunk that precede each of its tokens, and its end.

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
    and `is_altered`. Conversations have `is_templated`, and sizes in bytes.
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
        self.stream = TokenStream(
            files, tokenizer.vocab_size, self.fingerprint, self.documents is None
        )
        #: Whether only some tokens are targets. `stream.scored` tells which.
        self.has_labels = self.stream.has_labels
        #: Whether it was read as messages. Sizes are then their bytes, whatever the tokenizer.
        self.is_templated: bool = record.get("is_templated", False)
        #: Whether each row of the index is one conversation, after an end of text to set it apart.
        self.is_conversations = self.is_templated or self.has_labels
        self._indexes = [(root / path, rows) for path, rows, _, _ in record["indexes"]]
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
