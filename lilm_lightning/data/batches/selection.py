"""The part of a corpus that one split reads."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_128

from lilm_lightning.data.token_cache import digest
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET, Corpus
from lilm_lightning.data.tokens.stream import overlaps
from lilm_lightning.data.tokens.tokenizer import Ids

#: Where a selection has an end-of-text token that its corpus does not.
INSERTED_EOT = (-1, 0)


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
