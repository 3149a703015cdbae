"""Documents as a stream of small chunks, so that memory does not follow their size."""

import re
from collections.abc import Generator, Iterable, Iterator, Sized
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lilm_lightning.data.read.columns import Record
from lilm_lightning.data.read.files import READ_CHARS, DataFile
from lilm_lightning.data.read.messages import Conversation
from lilm_lightning.data.read.records import READERS
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.tokenizer import CONTEXT_CHARS, Ids, Tokenizer
from lilm_lightning.errors import UserError

CHUNK_CHARS = 1 << 14
_ROWS_AHEAD = 256
_CHARS_SEARCHED_FOR_SEPARATOR = 256 << 20
# Most tokenizers split text at these places themselves.
_CUTS = (re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\w)"))


class Chunk(NamedTuple):
    content: str | Ids | Conversation
    #: UTF-8 bytes of text or of messages, or a count of tokens with the end-of-text before them.
    size: int
    #: The size of what comes before it in its document.
    offset: int
    #: A hash of the document's first chunk, which copies of a document share.
    document: int
    #: For labelled ids, whether each is a target.
    scored: NDArray[np.bool_] | None = None
    #: The end of the text before it in its document.
    context: str = ""


def hash_ids(ids: Ids) -> int:
    return xxh3_64_intdigest(ids[:CHUNK_CHARS].astype("<u4").tobytes()) >> 1


def read_chunks(
    files: Iterable[DataFile], source: Source, tokenizer: Tokenizer
) -> Generator[Chunk, None, None]:
    """The chunks of every document that is not blank. `tokenizer` checks ready-made ids."""
    for file in _readable(files):
        separator = _separator(file, source)
        if file.format == "text":
            # Editors differ in how many line breaks they leave around a text.
            blocks = chain(_without_outer_newlines(_text_blocks(file, source)), ["\n"])
            yield from _split(blocks, separator, tokenizer)
            continue
        for place, value, scored in _without_idle_labels(READERS[file.format](file, source)):
            try:
                if isinstance(value, str):
                    yield from _split([value], separator, tokenizer)
                elif isinstance(value, Conversation):
                    yield from _conversation_chunks(value)
                elif value is not None and value != []:
                    yield from _id_chunks(value, scored, tokenizer, place, source)
            except UnicodeEncodeError as error:
                raise UserError(
                    f"{place}: {error.object[error.start]!a} is half of a "
                    "character (a lone surrogate). Mend or remove that record."
                ) from None


def starts_with_conversation(files: Iterable[DataFile], source: Source) -> bool:
    for file in files:
        if file.format not in READERS:
            if file.size != 0:
                return False
            continue
        for record in READERS[file.format](file, source):
            if record.content not in (None, "", []):
                return isinstance(record.content, Conversation)
    return False


def _conversation_chunks(conversation: Conversation) -> Iterator[Chunk]:
    if conversation.messages:
        said = "\0".join(conversation.texts()).encode()
        yield Chunk(conversation, len(said), 0, xxh3_64_intdigest(said) >> 1)


def require_separator(files: Iterable[DataFile], source: Source) -> None:
    """A separator that never occurs is a slip, and would leave one document of many."""
    if source.separator is None:
        return
    searched, part = 0, "text"
    for separator, text in _searchable(files, source):
        if isinstance(text, str) and separator in text:
            return
        if (searched := searched + len(text)) > _CHARS_SEARCHED_FOR_SEPARATOR:
            part = "first 256 MiB"
            break
    hint = " Before a lowercase letter, write \\n as \\x0a." * ("\\n" in source.separator)
    raise UserError(
        f"{source.shown}: the separator {source.separator_text!r} does not occur in its {part}. "
        f"Correct or remove `separator`.{hint}"
    )


def _searchable(files: Iterable[DataFile], source: Source) -> Iterator[tuple[str, Sized]]:
    """Each file's separator, with texts such that every occurrence of it is whole in one."""
    for file in _readable(files):
        separator, text = _separator(file, source) or "", ""
        if file.format == "text":
            for block in chain(_text_blocks(file, source), ["\n"]):
                yield separator, (text := text[-len(separator) :] + block)
        else:
            for record in READERS[file.format](file, source):
                if isinstance(record.content, Conversation):
                    raise UserError(f"{source.shown}: conversations take no `separator`.")
                if isinstance(record.content, str | list):
                    yield separator, record.content


def _readable(files: Iterable[DataFile]) -> Iterator[DataFile]:
    """Token files that get this far are empty."""
    return (file for file in files if file.format not in ("bin", "npy"))


def _separator(file: DataFile, source: Source) -> str | None:
    separator = source.separator_text
    if separator and file.format in ("text", "csv", "tsv"):  # whose line ends are all read as \n
        return re.sub(r"\r\n?", "\n", separator)
    return separator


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


def _split(blocks: Iterable[str], separator: str | None, tokenizer: Tokenizer) -> Iterator[Chunk]:
    if separator is None:
        yield from _document(blocks, tokenizer)
        return
    for _, parts in groupby(_numbered_parts(blocks, separator), key=lambda part: part[0]):
        yield from _document(_without_outer_newlines(text for _, text in parts), tokenizer)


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


def _document(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Chunk]:
    texts = _cut(blocks)
    text, following = next(texts), next(texts, None)
    if following is None and not text.strip():
        return
    # Stripped, so that a copy saved with another final newline is still a copy.
    document = xxh3_64_intdigest(text.encode().strip()) >> 1
    offset, context = 0, ""
    while text:
        # The cut moves on to where the tokenizer would end a token in the whole text.
        before, following = text[-CONTEXT_CHARS:], following or ""
        moved = following[: tokenizer.first_boundary(before, following)] if following else ""
        size = len((text := text + moved).encode())
        yield Chunk(text, size, offset, document, None, context)
        offset, context = offset + size, before + moved
        text, following = following[len(moved) :], next(texts, None)
        if not text and following:
            text, following = following, next(texts, None)


def _cut(blocks: Iterable[str]) -> Iterator[str]:
    """Cut at places that depend on the text alone, not on how it arrives."""
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > 2 * CHUNK_CHARS:
            low, high = start + CHUNK_CHARS, start + 2 * CHUNK_CHARS
            found = _CUTS[0].search(text, low, high) or _CUTS[1].search(text, low, high)
            end = found.start() if found else high
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


def _id_chunks(
    value: Any, scored: list[bool] | None, tokenizer: Tokenizer, place: str, source: Source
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
        # A row leaves out the stream's end-of-text before a prompt, so the prompt keeps its own.
        if start and not scored[start] and source.readers_version != 2:
            start, scored = 0, [False, *scored[1:]]
        mask = np.array(scored[start:stop])
        yield Chunk(ids[start:stop], len(mask) + 1, 0, hash_ids(body), mask)


def check_ids(ids: Ids, vocab_size: int, place: str, first_position: int = 0) -> None:
    if ids.max() >= vocab_size or (ids.dtype.kind != "u" and ids.min() < 0):
        index = int(np.flatnonzero((ids >= vocab_size) | (ids < 0))[0])
        raise UserError(
            f"{place}, position {first_position + index}: token id {ids[index]} is outside the "
            f"vocabulary of {vocab_size}. Set data.tokenizer to the one that made these tokens."
        )
