"""Find the records behind held-out conversations, so that a model can be asked them.

The token cache keeps neither messages nor other columns, so the source is read once more. A record
counts if its tokens are in the scored text. The questions are then exactly those of the loss.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise

from lilm_lightning.data.batches.datamodule import LilmDataModule
from lilm_lightning.data.batches.selection import EvalText, Selection
from lilm_lightning.data.read.messages import Conversation
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.data.tokens.chat_format import FinalAnswer, format_of
from lilm_lightning.data.tokens.chunks import Reader, RowReader
from lilm_lightning.data.tokens.preparation import holds_conversations
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer
from lilm_lightning.errors import UserError


@dataclass(frozen=True)
class Question:
    """A conversation up to its last scored answer."""

    source: str
    conversation: Conversation
    #: A hash of the conversation. It orders the questions alike in every run.
    key: int
    prompt: list[int]
    #: The answer's tokens, and its text as the model would write it, without any reasoning.
    answer_ids: list[int]
    expected: str


def questions_of(data: LilmDataModule, split: str, name: str, text: EvalText) -> list[Question]:
    """List the questions of one source of "val" or "test", whose scored tokens are `text`."""
    if not text.is_packed or (isinstance(text, Selection) and not text.corpus.is_templated):
        return []
    # Each sequence follows an end-of-text token of the cache's.
    spans = pairwise(text.bounds().tolist())
    wanted = Counter(_bytes_of(text.read(start + 1, stop)) for start, stop in spans)
    held = None
    # It spares encoding the others. An export's history does not say which documents they are.
    are_known = not data.inherited or data.inherited.held
    if name not in data.sources(split) and are_known:
        held = {document for document, _, _ in data.prepared.history.held}
    questions = []
    for reader in _readers(data, split, name, text):
        with closing(reader.chunks(reader.files(), data.tokenizer)) as chunks:
            for chunk in chunks:
                conversation = chunk.content
                if not isinstance(conversation, Conversation):
                    continue
                if held is not None and chunk.document not in held:
                    continue
                sequences = reader.encode(conversation, data.tokenizer)
                found = Counter(_bytes_of(ids) for ids, _ in sequences)
                # max_tokens may end a source inside a conversation of several sequences.
                is_scored = any(wanted[sequence] for sequence in found)
                for sequence, count in found.items():
                    if wanted[sequence] <= count:
                        wanted.pop(sequence, None)
                    else:
                        wanted[sequence] -= count
                if is_scored and any(conversation.loss_mask):
                    questions.append(_question(name, conversation, chunk.document, data.tokenizer))
                if not wanted:
                    return questions
    raise UserError(
        f"evaluate.answers cannot find the records that were held out of {name}.\n"
        f"Restore its files, or give conversations as data.{split}."
    )


def _readers(data: LilmDataModule, split: str, name: str, text: EvalText) -> Iterator[Reader]:
    """Yield the sources that the text may be from."""
    if name in data.sources(split):
        yield RowReader(data.sources(split)[name], split)
    elif isinstance(text, Selection):
        yield RowReader(data.timeline.sources[name], "train")
    else:  # A checkpoint has carried it here, or some of its conversations were left out.
        earlier = data.inherited.sources.values() if data.inherited else ()
        for source in *data.timeline.sources.values(), *(Source(**each) for each in earlier):
            with suppress(UserError, OSError):
                if holds_conversations(source, "train"):
                    yield RowReader(source, "train")


def _bytes_of(ids: Ids) -> bytes:
    return ids.astype("<u4").tobytes()


def _question(source: str, conversation: Conversation, key: int, tokenizer: Tokenizer) -> Question:
    last = max(number for number, is_scored in enumerate(conversation.loss_mask) if is_scored)
    asked = conversation._replace(
        messages=conversation.messages[: last + 1], loss_mask=[False] * last + [True]
    )
    prompt, answer_ids = encoder_of(tokenizer).prompt_and_answer(asked)
    expected = FinalAnswer(format_of(tokenizer), prompt).extend(answer_ids)
    return Question(source, asked, key, prompt, answer_ids, expected)
