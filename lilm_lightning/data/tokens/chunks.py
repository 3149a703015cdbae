"""Read documents as a stream of small chunks, so that memory does not follow their size.

A long text is cut at places that depend on the text and the tokenizer alone, and never on how it
arrives. Blank documents are skipped.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lilm_lightning.data.read.files import READ_CHARS, DataFile, list_files
from lilm_lightning.data.read.messages import Conversation
from lilm_lightning.data.read.records import Columns, EveryColumn, Record
from lilm_lightning.data.read.signatures import refuse_control_tokens
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.read.splits import refuse_several_splits
from lilm_lightning.data.read.tables import TABLE_READERS
from lilm_lightning.data.tokens.chat_encoder import Masked, encoder_of
from lilm_lightning.data.tokens.corpus import check_ids
from lilm_lightning.data.tokens.tokenizer import CONTEXT_CHARS, Ids, Tokenizer
from lilm_lightning.errors import UserError

CHUNK_CHARS = 1 << 14
_ROWS_AHEAD, _CHUNKS_CHECKED = 256, 64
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
    loss_mask: NDArray[np.bool_] | None = None
    #: The end of the text before it in its document.
    context: str = ""


def hash_ids(ids: Ids) -> int:
    return xxh3_64_intdigest(ids[:CHUNK_CHARS].astype("<u4").tobytes()) >> 1


@dataclass(frozen=True)
class Reader:
    """Reads one source, from its path to its chunks."""

    source: Source
    #: "train", "val" or "test", which picks the split of a data set where the source names none.
    role: str

    columns_class: ClassVar[type[Columns]] = Columns
    #: Part of the cache's keys. Raise it whenever the same input would give other tokens.
    version: ClassVar[int] = 4
    #: What sets the cache entries of a subclass apart, if it gives other tokens.
    cache_tag: ClassVar[int | None] = None

    def files(self) -> list[DataFile]:
        files = list_files(self.source, self.role)
        refuse_several_splits([file.path for file in files], self.source, self.role)
        return files

    def chunks(
        self, files: Iterable[DataFile], tokenizer: Tokenizer
    ) -> Generator[Chunk, None, None]:
        """Yield the chunks of every document that is not blank."""
        chunks = self._chunks(files, tokenizer)
        first = list(islice(chunks, _CHUNKS_CHECKED))
        if self.columns_class.is_strict:
            special = [token for token, is_one in tokenizer.added_vocabulary.items() if is_one]
            refuse_control_tokens([_text_of(chunk) for chunk in first], special, self.source)
        yield from first
        yield from chunks

    def _chunks(self, files: Iterable[DataFile], tokenizer: Tokenizer) -> Iterator[Chunk]:
        for file in files:
            separator = _separator(file, self.source)
            if file.format == "text":
                # Editors differ in how many line breaks they leave around a text.
                blocks = chain(_without_outer_newlines(_text_blocks(file, self.source)), ["\n"])
                yield from _split(blocks, separator, tokenizer)
            for record in _without_idle_labels(self._records(file)):
                if isinstance(record.content, Conversation):
                    record = record._replace(content=record.content.choose(self.source.train_on))
                yield from _record_chunks(record, separator, tokenizer)

    def encode(self, conversation: Conversation, tokenizer: Tokenizer) -> list[Masked]:
        if tokenizer.chat is None:
            raise UserError(
                f"{conversation.place} is a conversation, but there is no chat template to read it "
                "with. If text comes before it in its source, make them two sources."
            )
        if conversation.unclear_mark:
            raise UserError(
                f"{conversation.place}: {conversation.unclear_mark}, or set the source's "
                "`train_on: every_answer` to score answers whatever their marks."
            )
        if conversation.kind != "conversations":
            return _pair_or_prompt(conversation, tokenizer)
        return encoder_of(tokenizer).encode(conversation)

    def starts_with_conversation(self, files: Iterable[DataFile]) -> bool:
        """Say whether the first document that is not blank is a conversation."""
        for file in files:
            if file.format not in TABLE_READERS and file.size != 0:
                return False
            for record in self._records(file):
                if record.content not in (None, "", []):
                    return isinstance(record.content, Conversation)
        return False

    def require_separator(self, files: Iterable[DataFile]) -> None:
        """Refuse a separator that never occurs, since it would leave one document of many."""
        source = self.source
        if source.separator is None:
            return
        searched, part = 0, "text"
        for separator, text in self._searchable(files):
            if isinstance(text, str) and separator in text:
                return
            if (searched := searched + len(text)) > _CHARS_SEARCHED_FOR_SEPARATOR:
                part = "first 256 MiB"
                break
        raise UserError(
            f"{source.shown}: the separator {source.separator_text!r} does not occur in its "
            f"{part}. Correct or remove `separator`."
        )

    def _searchable(self, files: Iterable[DataFile]) -> Iterator[tuple[str, Sized]]:
        """Yield each file's separator with texts, such that every occurrence is whole in one."""
        for file in files:
            separator, text = _separator(file, self.source) or "", ""
            if file.format == "text":
                for block in chain(_text_blocks(file, self.source), ["\n"]):
                    yield separator, (text := text[-len(separator) :] + block)
            for record in self._records(file):
                if isinstance(record.content, Conversation):
                    raise UserError(f"{self.source.shown}: conversations take no `separator`.")
                if isinstance(record.content, str | list):
                    yield separator, record.content

    def _records(self, file: DataFile) -> Iterator[Record]:
        """Yield the rows of a table. Any other file has none."""
        read = TABLE_READERS.get(file.format)
        first_split = first_kind = ""
        for record in read(file, self.source, self.columns_class) if read else ():
            first_split = first_split or record.split
            if record.split not in ("", first_split):
                raise UserError(
                    f"{record.place}: its `split` is {record.split}, and an earlier row's is "
                    f"{first_split}.\nSave each split as a file of its own. To read every row, set "
                    "the source's `split`: `all` for plain files, or a data set's name for it."
                )
            if isinstance(said := record.content, Conversation) and said.messages:
                first_kind = first_kind or said.kind
                if said.kind != first_kind:
                    raise UserError(
                        f"{record.place}: its columns are those of {said.kind}, and an earlier "
                        f"row's those of {first_kind}.\nGive every record the same columns."
                    )
            yield record


class RowReader(Reader):
    """Gives each conversation with the table's row that it was read from."""

    columns_class = EveryColumn


def _pair_or_prompt(conversation: Conversation, tokenizer: Tokenizer) -> list[Masked]:
    """Encode a pair as its chosen and its unmarked rejected side, and a prompt as a text."""
    encoder = encoder_of(tokenizer)
    prompt, answer = encoder.prompt_and_answer(conversation)
    if conversation.rejected is None:
        return [(np.array(prompt), np.ones(len(prompt), np.bool_))]
    other = conversation._replace(messages=[*conversation.messages[:-1], conversation.rejected])
    same_prompt, rejected = encoder.prompt_and_answer(other)
    is_sound = conversation.loss_mask[-1] and same_prompt == prompt
    mask = np.repeat([False, is_sound], [len(prompt), len(answer)])
    ids = np.array(prompt + rejected)
    return [(np.array(prompt + answer), mask), (ids, np.zeros(len(ids), np.bool_))]


def _text_of(chunk: Chunk) -> str:
    if isinstance(chunk.content, Conversation):
        return "\n".join(chunk.content.texts())
    return chunk.content if isinstance(chunk.content, str) else ""


def _record_chunks(record: Record, separator: str | None, tokenizer: Tokenizer) -> Iterator[Chunk]:
    place, value, loss_mask, _ = record
    try:
        if isinstance(value, str):
            yield from _split([value], separator, tokenizer)
        elif isinstance(value, Conversation):
            if value.messages:
                said = "\0".join(value.texts()).encode()
                # The pairs of one prompt are one document, and so are held out together.
                asked = value._replace(messages=value.messages[:-1])
                key = "\0".join(asked.texts()).encode() if value.rejected else said
                yield Chunk(value, len(said), 0, xxh3_64_intdigest(key) >> 1)
        elif value is not None and value != []:
            yield from _id_chunks(value, loss_mask, tokenizer, place)
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place}: {error.object[error.start]!a} is half of a "
            "character (a lone surrogate). Mend or remove that record."
        ) from None


def _separator(file: DataFile, source: Source) -> str | None:
    separator = source.separator_text
    if separator and file.format in ("text", "csv", "tsv"):  # whose line ends are all read as \n
        return re.sub(r"\r\n?", "\n", separator)
    return separator


def _without_idle_labels(records: Iterator[Record]) -> Iterator[Record]:
    """Drop labels that only copy the ids, as those of packed text often do."""

    def hides(record: Record) -> bool:
        return record.loss_mask is not None and not all(record.loss_mask)

    labelled = False
    for record in records:
        if record.loss_mask is None or labelled:
            yield record
            continue
        ahead = [record, *islice(records, _ROWS_AHEAD)]
        labelled = any(map(hides, ahead))
        yield from ahead if labelled else (row._replace(loss_mask=None) for row in ahead)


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
    """Yield the stretches of text between separators, each with the number of its document."""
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
    """Cut text at places that depend on the text alone, not on how it arrives."""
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
    value: Any, loss_mask: list[bool] | None, tokenizer: Tokenizer, place: str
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
    if len(body) and loss_mask is None:
        yield Chunk(body, len(body) + 1, 0, hash_ids(body))
    elif len(body) and loss_mask:
        # A labelled end-of-text stays in its row, and so is a target whatever row comes next.
        stop = len(ids) if loss_mask[-1] else start + len(body)
        # A row leaves out the stream's end-of-text before a prompt, so the prompt keeps its own.
        if start and not loss_mask[start]:
            start, loss_mask = 0, [False, *loss_mask[1:]]
        mask = np.array(loss_mask[start:stop])
        yield Chunk(ids[start:stop], len(mask) + 1, 0, hash_ids(body), mask)
