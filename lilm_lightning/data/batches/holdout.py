"""The automatic validation set.

It is chosen from the hashes and UTF-8 sizes of documents, so copies of a document fall on one
side, and every tokenizer is scored on the same text.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lilm_lightning.data.batches.selection import INSERTED_EOT
from lilm_lightning.data.token_cache import digest
from lilm_lightning.data.tokens.corpus import (
    DOCUMENT,
    OFFSET,
    SIZE,
    TOKENS,
    Corpus,
    Held,
    Index,
    sizes_before,
)

_BYTES_PER_TOKEN = 4  # for the cap, where a source comes without its text
_MOST_DOCUMENTS = 1 << 16


@dataclass(frozen=True)
class HoldOut:
    fraction: float
    #: The most that one source gives.
    max_bytes: int | None

    def before_tokenizing(
        self, sources: Iterable[tuple[Iterable[Index], int | None, Container[int] | None]]
    ) -> Held:
        """What is held out of these sources, whatever the vocabulary.

        Each comes with its max_tokens, and with `prompts` as `choose` takes them.
        """
        return merged(self.choose(surely_within(i, cap), prompts=p) for i, cap, p in sources)

    def choose(
        self,
        indexes: Iterable[Index],
        is_text: bool = True,
        unseen: Callable[[Held, float], Held] = lambda candidates, _: candidates,
        prompts: Container[int] | None = None,
    ) -> Held:
        """Whole documents in hash order, or if they are too large for that, the tail of one.

        `unseen` picks the candidates that no ancestor has trained on, up to a total size.
        `prompts` is given for conversations, and has those with nothing to score. Conversations
        give no tail, and so a few of them may give about half.
        """
        cap = (self.max_bytes or math.inf) / (1 if is_text else _BYTES_PER_TOKEN)
        total, groups, longest = _survey(indexes, max(_MOST_DOCUMENTS, cap / 64))
        if total < 2:
            return {}
        target = min(self.fraction * total, cap)
        # A small corpus may give up to a tenth, if that keeps its documents whole.
        limits = [min(1.25 * target, (total + target) / 2, cap), min(total / 10, cap)]
        for limit in limits + [(total + target) / 2] * (prompts is not None):
            fitting = groups[groups[:, 1] <= limit].tolist()
            fitting = [group for group in fitting if group[0] not in (prompts or ())]
            allowed = unseen({document: (0, length) for document, _, length in fitting}, 2 * limit)
            held, size = {}, 0
            for document, group_size, length in fitting:
                if size < target and size + group_size <= limit and document in allowed:
                    held[document] = 0, length
                    size += group_size
            if size >= target / 2:
                return held
        if prompts is not None:
            return held
        length, document = longest
        copies = max(1, int(groups[groups[:, 0] == document, 1].sum()) // length)
        tail = math.ceil(min(target / copies, length * max(self.fraction, 0.5)))
        return unseen({document: (max(1, length - tail), length)}, math.inf) or held


def _survey(indexes: Iterable[Index], most: float) -> tuple[int, Index, tuple[int, int]]:
    """The total size; (hash, size of all copies, length) of the lowest hashes; the longest."""
    total, longest = 0, (0, 0)
    groups = np.zeros((0, 3), np.int64)
    for index in indexes:
        rows = np.stack([index[:, DOCUMENT], index[:, SIZE], index[:, OFFSET] + index[:, SIZE]], 1)
        total += int(rows[:, 1].sum())
        length = int(rows[:, 2].max())
        longest = max(longest, (length, int(rows[rows[:, 2] == length, 0].max())))
        if len(groups) >= most:
            rows = rows[rows[:, 0] <= groups[-1, 0]]
        rows = np.concatenate([groups, rows])
        rows = rows[rows[:, 0].argsort(kind="stable")]
        firsts = np.flatnonzero(np.diff(rows[:, 0], prepend=-1))
        sizes, lengths = (
            np.add.reduceat(rows[:, 1], firsts),
            np.maximum.reduceat(rows[:, 2], firsts),
        )
        groups = np.stack([rows[firsts, 0], sizes, lengths], 1)[: math.ceil(min(most, len(rows)))]
    return total, groups, longest


def surely_within(indexes: Iterable[Index], max_tokens: int | None) -> Iterator[Index]:
    """The text that lies inside `max_tokens` even if each of its bytes becomes a token.

    A vocabulary that is yet to be trained cannot say how far the cap reaches, so it is trained,
    and its hold-out is chosen, on this much.
    """
    room = max_tokens
    for index in indexes:
        if room is not None:
            ends = (index[:, SIZE] + (index[:, OFFSET] == 0)).cumsum()
            if ends[-1] >= room:
                index = index[: ends.searchsorted(room) + 1].copy()
                index[-1, SIZE] -= ends[len(index) - 1] - room
                yield index
                return
            room -= int(ends[-1])
        yield index


def merged(choices: Iterable[Held]) -> Held:
    """What any source holds out is kept from the training side of all of them."""
    held: Held = {}
    for choice in choices:
        for document, (start, stop) in choice.items():
            other = held.get(document, (start, stop))
            held[document] = min(start, other[0]), max(stop, other[1])
    return held


def divide(corpus: Corpus, held: Held) -> dict[str, dict[str, Any]]:
    """The arguments of the corpus's `Selection` on the training and the validation side."""
    taken: list[list[int]] = []
    asked: list[tuple[int, int, int]] = []
    whole = asked_size = 0
    for start, tokens, size, offset, document in held_chunks(corpus, held):
        low, high = (min(size, max(0, edge - offset)) for edge in held[document])
        if corpus.is_conversations:
            low, high = 0, size
        elif low == high:
            continue
        asked_size += high - low
        if offset <= held[document][0]:
            asked.append((document, *held[document]))
        whole += offset == 0 == held[document][0]
        if (low, high) == (0, size):
            low, high = 0, tokens
        elif corpus.is_text:
            ids = corpus.stream.read(start, start + tokens)
            before = sizes_before(ids, size, corpus.tokenizer)
            # Only tokens that lie wholly inside, so that none was seen by a trained vocabulary.
            low, high = int(before.searchsorted(low)), int(before.searchsorted(high, "right")) - 1
        if low < high:
            joins_last = taken and taken[-1][1] == start + low
            taken.append([taken.pop()[0] if joins_last else start + low, start + high])

    edges = [0, *(edge for span in taken for edge in span), len(corpus.stream)]
    train = [span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]]
    size = 0
    if corpus.is_text:
        size = sum(corpus.bytes_before(stop) - corpus.bytes_before(start) for start, stop in taken)
    remaining = corpus.documents and corpus.documents - whole
    # Said here, since labelled ids that an earlier run read in windows must stay so.
    kind = {"is_packed": True} if corpus.is_conversations else {}
    return {
        "train": {"ranges": train, "documents": remaining, "size": corpus.size - size, **kind},
        "val": {
            "ranges": after_eot(corpus, taken),
            "documents": len(asked),
            "size": size,
            "held": digest(asked, asked_size),
            **kind,
        },
    }


def unanswered(corpus: Corpus) -> set[int]:
    """The hashes of the conversations that have nothing to score."""
    found, first = set[int](), 0
    for index in corpus.indexes():
        ends = index[:, TOKENS].cumsum()
        scored = corpus.stream.scored(first, first := first + int(ends[-1]))
        is_answered = np.logical_or.reduceat(scored, ends - index[:, TOKENS])
        found.update(index[~is_answered, DOCUMENT].tolist())
    return found


def after_eot(corpus: Corpus, ranges: Iterable[Any]) -> list[Any]:
    """Start every range with an end-of-text token, so that its first token can be scored."""
    result = []
    for start, stop in ranges:
        if corpus.stream.read(start, start + 1)[0] != corpus.tokenizer.eot_id:
            result.append(INSERTED_EOT)
        result.append((start, stop))
    return result


def held_chunks(corpus: Corpus, held: Held) -> Iterator[list[int]]:
    """The index rows of held documents, each after the position of its first token."""
    hashes, first = np.array(list(held), np.int64), 0
    for index in corpus.indexes():
        ends = first + index[:, TOKENS].cumsum()
        rows = np.column_stack([ends - index[:, TOKENS], index])
        yield from rows[np.isin(index[:, DOCUMENT], hashes)].tolist()
        first = int(ends[-1])
