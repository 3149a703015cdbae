"""Documents as a stream of small chunks, so that memory does not follow their size."""

import re
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lilm_lightning.data.read.columns import Record
from lilm_lightning.data.read.files import READ_CHARS, DataFile
from lilm_lightning.data.read.records import READERS
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer
from lilm_lightning.errors import UserError

CHUNK_CHARS = 1 << 14
_ROWS_AHEAD = 256
# Tokenizers split text before the space between two words, so a cut there changes no token.
_CUTS = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\w)"))


class Chunk(NamedTuple):
    content: str | Ids
    #: UTF-8 bytes of text, or a count of tokens with the end-of-text before them.
    size: int
    #: The size of what comes before it in its document.
    offset: int
    #: A hash of the document's first chunk, which copies of a document share.
    document: int
    #: For labelled ids, whether each is a target.
    scored: NDArray[np.bool_] | None = None


def hash_ids(ids: Ids) -> int:
    return xxh3_64_intdigest(ids[:CHUNK_CHARS].astype("<u4").tobytes()) >> 1


def read_chunks(
    files: Iterable[DataFile], source: Source, tokenizer: Tokenizer
) -> Generator[Chunk, None, None]:
    """The chunks of every document that is not blank. `tokenizer` checks ready-made ids."""
    for file in files:
        if file.format == "text":
            # Editors differ in how many line breaks they leave around a text.
            blocks = chain(_without_outer_newlines(_text_blocks(file, source)), ["\n"])
            yield from _split(blocks, source.separator)
            continue
        for place, value, scored in _without_idle_labels(READERS[file.format](file, source)):
            if isinstance(value, str):
                try:
                    yield from _split([value], source.separator)
                except UnicodeEncodeError as error:
                    raise UserError(
                        f"{place}: {error.object[error.start]!a} is half of a "
                        "character (a lone surrogate). Mend or remove that record."
                    ) from None
            elif value is not None and value != []:
                yield from _id_chunks(value, scored, tokenizer, place)


def _without_idle_labels(records: Iterator[Record]) -> Iterator[Record]:
    """Packed text often has labels that only copy its ids, and is then the same as without them."""

    def hides(record: Record) -> bool:
        return record.scored is not None and not all(record.scored)

    labelled = False
    for record in records:
        if record.scored is None or labelled:
            yield record
            continue
        ahead = [record, *islice(records, _ROWS_AHEAD)]
        labelled = any(map(hides, ahead))
        yield from ahead if labelled else (row._replace(scored=None) for row in ahead)


def _text_blocks(file: DataFile, source: Source) -> Iterator[str]:
    with file.open_text(source.encoding) as text:
        while block := text.read(READ_CHARS):
            # UTF-16 and many binary files are valid UTF-8, and would train as nonsense.
            if source.encoding is None and "\0" in block:
                raise UserError(
                    f"{file} holds NUL bytes, so it may be UTF-16 or no text at all. Name the "
                    "source's `encoding` (utf-8 keeps them), or leave the file out with a glob."
                )
            yield block


def _split(blocks: Iterable[str], separator: str | None) -> Iterator[Chunk]:
    if separator is None:
        yield from _document(blocks)
        return
    for _, parts in groupby(_numbered_parts(blocks, separator), key=lambda part: part[0]):
        yield from _document(_without_outer_newlines(text for _, text in parts))


def _numbered_parts(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Stretches of text between separators, each with the number of its document."""
    number, rest = 0, ""
    for block in blocks:
        *ended, rest = (rest + block).split(separator)
        for text in ended:
            yield number, text
            number += 1
        # The last characters may be the start of a separator.
        safe = max(0, len(rest) - len(separator))
        yield number, rest[:safe]
        rest = rest[safe:]
    yield number, rest


def _without_outer_newlines(blocks: Iterable[str]) -> Iterator[str]:
    started, held = False, ""
    for block in blocks:
        block = block if started else block.lstrip("\n")
        if body := block.rstrip("\n"):
            yield held + body
            started, held = True, ""
        held += block[len(body) :]


def _document(blocks: Iterable[str]) -> Iterator[Chunk]:
    offset = document = 0
    for text, is_last in _cut(blocks):
        if is_last and not offset and not text.strip():
            return
        encoded = text.encode()
        if not offset:
            # Stripped, so that a copy saved with another final newline is still a copy.
            document = xxh3_64_intdigest(encoded.strip()) >> 1
        yield Chunk(text, len(encoded), offset, document)
        offset += len(encoded)


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Cut at places that depend on the text alone, not on how it arrives."""
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > 2 * CHUNK_CHARS:
            low, high = start + CHUNK_CHARS, start + 2 * CHUNK_CHARS
            found = _CUTS[0].search(text, low, high) or _CUTS[1].search(text, low, high)
            end = found.start() if found else high
            yield text[start:end], False
            start = end
        text = text[start:]
    yield text, True


def _id_chunks(
    value: Any, scored: list[bool] | None, tokenizer: Tokenizer, place: str
) -> Iterator[Chunk]:
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        raise UserError(
            f"{place}: expected text or a list of token ids, but found {repr(value)[:80]}. "
            "Set the source's `column` to the one that holds the text."
        )
    ids = np.array(value)
    check_ids(ids, tokenizer.vocab_size, place)
    # The stream puts its own end-of-text before a document.
    start = int(ids[0] == tokenizer.eot_id)
    body = ids[start : len(ids) - int(ids[-1] == tokenizer.eot_id)]
    if len(body) and scored is None:
        yield Chunk(body, len(body) + 1, 0, hash_ids(body))
    elif len(body) and scored:
        # A labelled end-of-text stays in its row, and so is a target whatever row comes next.
        stop = len(ids) if scored[-1] else start + len(body)
        mask = np.array(scored[start:stop])
        yield Chunk(ids[start:stop], len(mask) + 1, 0, hash_ids(body), mask)


def check_ids(ids: Ids, vocab_size: int, place: str, first_position: int = 0) -> None:
    if ids.max() >= vocab_size or (ids.dtype.kind != "u" and ids.min() < 0):
        index = int(np.flatnonzero((ids >= vocab_size) | (ids < 0))[0])
        raise UserError(
            f"{place}, position {first_position + index}: token id {ids[index]} is outside the "
            f"vocabulary of {vocab_size}. Set data.tokenizer to the one that made these tokens."
        )
