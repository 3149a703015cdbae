"""Give each prompt a row of its own, for an objective that has the model write the answers.

The prompts' tokens come from the cache. It keeps no other columns, so the source is read once more
when a reward first asks for them.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from lilm_lightning.data.batches.conversation_rows import Packing, last_answers, packed_once
from lilm_lightning.data.batches.selection import EvalText, Selection, document_starts
from lilm_lightning.data.read.messages import Conversation
from lilm_lightning.data.tokens.chat_format import FinalAnswer, format_of
from lilm_lightning.data.tokens.chunks import RowReader
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET
from lilm_lightning.errors import UserError


class Prompt:
    """A conversation up to its last answer. A plain class, which Lightning hands on as it is.

    Attributes:
        ids: The tokens after which the model answers.
        row: Its place in the step's whole batch, over all devices.
    """

    def __init__(self, rows: "PromptRows", number: int, row: int) -> None:
        start, answer, stop, document = rows.spans[number].tolist()
        self._document: int = document
        ids: list[int] = rows.text.read(start, stop).tolist()
        self.ids, self._answer_ids = ids[: answer - start], ids[answer - start :]
        self.row = row
        self._rows = rows

    @property
    def columns(self) -> dict[str, Any]:
        """The table's row that it was read from."""
        return self._rows.records[self._document][1]

    @property
    def place(self) -> str:
        """Such as "a.jsonl, line 7"."""
        return self._rows.records[self._document][0]

    @cached_property
    def expected(self) -> str | None:
        """The record's own answer as the model would write it, if it has one."""
        chat = format_of(self._rows.text.tokenizer)
        return FinalAnswer(chat, self.ids).extend(self._answer_ids) if self._answer_ids else None


class PromptRows:
    """The prompts of a source that leave room for an answer in a row."""

    def __init__(self, text: Selection, seq_len: int) -> None:
        self.text = text
        spans = _prompt_spans(text)
        places = [text.in_corpus(start) for start in spans[:, 0].tolist()]
        documents = document_starts(text.corpus).searchsorted(places, "right") - 1
        # A template that rewrites earlier turns gives a conversation several sequences.
        is_last = np.diff(documents, append=-1) != 0
        spans = np.column_stack([spans, documents])[is_last]
        lengths = spans[:, 1] - spans[:, 0]
        #: For each row: where its prompt starts and stops, where its answer stops, its document.
        self.spans = spans[lengths <= seq_len]
        self.packing = Packing(
            seq_len,
            rows=len(self.spans),
            conversations=len(spans),
            tokens=int(lengths[lengths <= seq_len].sum()),
            scored_tokens=0,
            longest=int(lengths.max(initial=0)),
            too_long=int((lengths > seq_len).sum()),
            unit="prompt",
        )

    def __len__(self) -> int:
        return len(self.spans)

    def spans_of(self, row: int) -> list[list[int]]:
        """Return a row's prompt as a span of a conversation that has no target."""
        start, stop = self.spans[row, :2].tolist()
        return [[start, stop, stop, 0]]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its rows' columns. The tokens do not tell when a label has been corrected."""
        state = xxh3_128()
        for document in self.spans[:, 3].tolist():
            state.update(ascii(self.records[document][1]).encode())
        return state.hexdigest()

    @cached_property
    def records(self) -> list[tuple[str, dict[str, Any]]]:
        """The place and the columns of each document of the corpus."""
        corpus = self.text.corpus
        hashes = np.concatenate([i[i[:, OFFSET] == 0, DOCUMENT] for i in corpus.indexes()]).tolist()
        reader, records = RowReader(*corpus.origin), []
        with closing(reader.chunks(reader.files(), corpus.tokenizer)) as chunks:
            for document, chunk in zip(hashes, chunks, strict=False):
                if isinstance(said := chunk.content, Conversation) and chunk.document == document:
                    records.append((said.place, said.row or {"messages": said.messages}))
        if len(records) < len(hashes):
            raise UserError(
                f"{reader.source.shown} does not have the records behind its prompts.\n"
                "Restore its files. Token ids have none: give the messages."
            )
        return records


def prompt_rows(text: Selection, seq_len: int) -> PromptRows:
    return packed_once(PromptRows, text, seq_len)


def has_no_answers(text: EvalText) -> bool:
    """Say whether a text is prompts alone, which are marked from their first token on."""
    if not text.is_packed:
        return False
    starts, answers, _ = last_answers(text).T
    return bool((starts == answers).all())


def prompt_hashes(text: EvalText) -> Iterator[tuple[int, int]]:
    """Yield where each prompt starts, and a hash of its tokens."""
    for start, stop, _ in _prompt_spans(text).tolist():
        yield start, xxh3_64_intdigest(text.read(start, stop).astype("<u4").tobytes())


def _prompt_spans(text: EvalText) -> np.ndarray:
    """For each sequence with a target: where its prompt starts and stops, and where it stops."""
    spans = last_answers(text)
    spans = spans[spans[:, 1] < spans[:, 2]]
    # A prompt without an answer is marked whole, and is scored as text.
    spans[:, 1] = np.where(spans[:, 1] == spans[:, 0], spans[:, 2], spans[:, 1])
    return spans
