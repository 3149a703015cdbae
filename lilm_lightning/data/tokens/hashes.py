"""Hash the chunks of a corpus, so that near copies of them can be found.

White space is ignored. A chunk gives three kinds of hash, which their ranges tell apart:

- Passages are runs of 48 bytes. The one in 32 with the lowest hashes is kept, so that two texts
  keep the same ones.
- Lines of 12 bytes or more.
- Exchanges: each answer of a conversation, with its question.

The hashes are stored in checkpoints, so their values never change.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from lilm_lightning.atomic import replacing
from lilm_lightning.data import token_cache
from lilm_lightning.data.read.messages import Conversation, texts_of
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET, TOKENS, Corpus, Index
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer

Values = NDArray[np.int64]
Mask = NDArray[np.bool_]

#: Passages hash below this, lines below `WHOLE`, and exchanges and whole documents from there.
PASSAGE, WHOLE = 1 << 43, 1 << 48
#: The last bits of an exchange's hash are its size.
EXCHANGE_SIZE = 0xFFFF
_PASSAGE_BYTES, _SHORTEST_LINE = 48, 12
#: A shorter answer may well be right for two questions, so it counts only with its question.
_LONG_ANSWER = 256
#: Small enough for the processor's cache.
_BLOCK_TOKENS = 1 << 15
_SPACES = b" \t\r\v\f"
#: What templates write between their control tokens to open an answer.
_HEADER = re.compile(rb"(?i)(assistant|model|final|think|[<>/|:#])+")


@dataclass(frozen=True)
class Hashes:
    """Some chunks, with the distinct hashes of each in rising order."""

    index: Index
    counts: Values
    values: Values

    @classmethod
    def of(cls, index: Index, found: Iterable[tuple[Values, Values]]) -> "Hashes":
        """Gather pairs of arrays: the numbers of chunks, and a hash of each."""
        chunks, values = np.concatenate([np.zeros((2, 0), np.int64), *map(np.stack, found)], 1)
        order = np.lexsort([values, chunks])
        chunks, values = chunks[order], values[order]
        is_new = (np.diff(chunks, prepend=-1) != 0) | (np.diff(values, prepend=-1) != 0)
        return cls(index, np.bincount(chunks[is_new], minlength=len(index)), values[is_new])

    @classmethod
    def joined(cls, parts: Iterable["Hashes"]) -> "Hashes":
        every = [cls.of(np.zeros((0, 4), np.int64), []), *parts]
        columns = zip(*((part.index, part.counts, part.values) for part in every), strict=True)
        return cls(*map(np.concatenate, columns))

    @classmethod
    def load(cls, path: Path, index: Index) -> "Hashes | None":
        """Read the hashes of these chunks, or return None if they are missing or cut short."""
        stored = np.fromfile(path, "<i8") if path.is_file() else np.zeros(0, np.int64)
        counts, values = stored[: len(index)], stored[len(index) :]
        is_whole = len(counts) == len(index) and counts.sum() == len(values)
        return cls(index, counts, values) if is_whole else None

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(np.concatenate([self.counts, self.values], dtype="<i8").data)

    @cached_property
    def chunks(self) -> Values:
        """For each value, the number of its chunk."""
        return np.arange(len(self.counts)).repeat(self.counts)

    @cached_property
    def ranks(self) -> Values:
        """For each value, how many of its chunk are lower."""
        firsts = self.counts.cumsum() - self.counts
        return np.asarray(np.arange(len(self.values)) - firsts.repeat(self.counts))

    @cached_property
    def documents(self) -> Values:
        """For each chunk, the hash of its whole document."""
        return WHOLE | self.index[:, DOCUMENT] >> 15

    def count(self, mask: Mask, weights: Values | None = None) -> NDArray[Any]:
        """Count the values that `mask` picks in each chunk, or add up their weights."""
        picked = None if weights is None else weights[mask]
        return np.bincount(self.chunks[mask], picked, len(self.counts))

    def only(self, chunks: Mask) -> "Hashes":
        values = self.values[chunks.repeat(self.counts)]
        return Hashes(self.index[chunks], self.counts[chunks], values)

    def of_documents(self, documents: Sequence[int] | Values) -> "Hashes":
        return self.only(np.isin(self.index[:, DOCUMENT], documents))


def corpus_hashes(corpus: Corpus) -> Iterator[Hashes]:
    """Yield the hashes of each part of a corpus's index. Tokenizing leaves them beside it."""
    stream = corpus.stream
    loss_mask = stream.loss_mask if corpus.is_conversations else None
    for (index, starts), path in zip(corpus.indexes_with_starts(), corpus.hash_files, strict=True):
        if corpus.documents is None:  # Too large to read through.
            yield Hashes.of(index, [])
            continue
        if (hashes := Hashes.load(path, index)) is None:
            if not token_cache.may_tokenize.get():
                raise token_cache.NotTokenized
            hashes = hash_tokens(index, int(starts[0]), stream.read, loss_mask, corpus.tokenizer)
            hashes.save(path)
        yield hashes


def hash_conversations(index: Index, conversations: Mapping[int, Conversation]) -> Hashes:
    """Hash conversations, given by their documents' hashes, before any template."""
    exchanges = [
        (chunk, *exchange)
        for chunk, (offset, document) in enumerate(index[:, [OFFSET, DOCUMENT]].tolist())
        if not offset and document in conversations
        for exchange in _exchanges_of_messages(conversations[document])
    ]
    return _hash_exchanges(index, exchanges)


def hash_tokens(
    index: Index,
    position: int,
    read: Callable[[int, int], Ids],
    loss_mask: Callable[[int, int], Mask] | None,
    tokenizer: Tokenizer,
) -> Hashes:
    """Hash the chunks whose tokens start at `position`. With a mask, they are conversations."""
    edges = position + np.r_[0, index[:, TOKENS].cumsum()]
    if loss_mask:
        exchanges = [
            (chunk, *exchange)
            for chunk, span in enumerate(pairwise(edges.tolist()))
            for exchange in _exchanges_of_tokens(read(*span), loss_mask(*span), tokenizer)
        ]
        return _hash_exchanges(index, exchanges)
    parts, first = [], 0
    while first < len(index):
        last = max(first + 1, int(edges.searchsorted(edges[first] + _BLOCK_TOKENS, "right")) - 1)
        found = []
        # A chunk of a token file may be of any length.
        for start in range(edges[first], edges[last], 2 * _BLOCK_TOKENS):
            block = read(start, min(start + 2 * _BLOCK_TOKENS, int(edges[last])))
            text, ends = _decoded(block, tokenizer)
            inside = (edges[first : last + 1] - start).clip(0, len(block))
            found.append(_hash_text(text, ends[inside]))
        parts.append(Hashes.of(index[first:last], found))
        first = last
    return Hashes.joined(parts)


def _hash_text(lines: bytes, edges: Values) -> tuple[Values, Values]:
    """Hash the passages and lines of the texts between `edges`, and number the text of each."""
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    text, edges = lines.replace(b"\n", b""), edges - ends.searchsorted(edges)
    # A hash is the sum over pairs of neighbouring bytes, so one running sum gives them all.
    pairs = np.ndarray(max(len(text) - 1, 0), "<u2", text, strides=(1,))
    sums = np.zeros(len(pairs) + 1, np.uint64)
    _pair_hashes().take(pairs).cumsum(out=sums[1:])
    runs = sums[_PASSAGE_BYTES - 1 :] - sums[: max(0, len(sums) - _PASSAGE_BYTES + 1)]
    passages = np.flatnonzero(runs < PASSAGE << 16)
    cuts = np.sort(np.concatenate([edges, ends - np.arange(len(ends))]))
    is_line = np.diff(cuts) >= _SHORTEST_LINE
    starts = np.concatenate([passages, cuts[:-1][is_line]])
    stops = np.concatenate([passages + _PASSAGE_BYTES, cuts[1:][is_line]])
    numbers = edges.searchsorted(starts, "right") - 1
    is_inside = stops <= edges[numbers + 1]
    values = ((sums[stops - 1] - sums[starts]) >> np.uint64(16)).astype(np.int64)
    # Lines with the same words in another order have the same sum, so their last bits differ.
    spans = zip(starts[len(passages) :].tolist(), stops[len(passages) :].tolist(), strict=True)
    values[len(passages) :] ^= np.array([xxh32_intdigest(text[a:b]) >> 16 for a, b in spans], int)
    return numbers[is_inside], values[is_inside]


def _hash_exchanges(index: Index, exchanges: Sequence[tuple[int, bytes, bytes]]) -> Hashes:
    """Hash questions with their answers, each after the number of its chunk."""
    chunks = np.array([chunk for chunk, _, _ in exchanges], np.int64)
    texts = (b"".join((question + answer).split()) for _, question, answer in exchanges)
    wholes = [WHOLE | xxh32_intdigest(t) << 16 | min(len(t), EXCHANGE_SIZE) for t in texts]
    answers = (answer.translate(None, _SPACES) for _, _, answer in exchanges)
    long = [answer if len(answer) >= _LONG_ANSWER else b"" for answer in answers]
    numbers, values = _hash_text(b"".join(long), np.cumsum([0, *map(len, long)]))
    return Hashes.of(index, [(chunks, np.array(wholes, np.int64)), (chunks[numbers], values)])


def _exchanges_of_messages(conversation: Conversation) -> Iterator[tuple[bytes, bytes]]:
    """Yield each scored answer after all that came since the last answer, but system prompts."""
    question = b""
    for message, is_scored in zip(conversation.messages, conversation.loss_mask, strict=True):
        role, text = message["role"], "\n".join(texts_of(message)).encode()
        if is_scored:
            yield question, text
        if role == "assistant":
            question = b""
        elif role != "system":
            question += text


def _exchanges_of_tokens(
    ids: Ids, loss_mask: Mask, tokenizer: Tokenizer
) -> Iterator[tuple[bytes, bytes]]:
    """Yield each run of targets after the turn before it, which control tokens set apart."""
    text, ends = _decoded(ids, tokenizer, control=b" ")
    edges = ends[np.flatnonzero(np.diff(loss_mask, prepend=False, append=False))].tolist()
    spans = [text[start:stop] for start, stop in pairwise([0, *edges])]
    for prompt, answer in zip(spans[::2], spans[1::2], strict=True):
        turns = reversed(prompt.replace(b"\n", b"").split())
        yield next((turn for turn in turns if not _HEADER.fullmatch(turn)), b""), answer


def _decoded(ids: Ids, tokenizer: Tokenizer, control: bytes = b"") -> tuple[bytes, Values]:
    """Return the text with no white space but line feeds, and how much precedes each token."""
    _, ends, text = _token_texts(tokenizer, control).take(ids).buffers()
    return text.to_pybytes(), np.frombuffer(ends, np.int64, len(ids) + 1)


@cache
def _token_texts(tokenizer: Tokenizer, control: bytes) -> Any:
    import pyarrow  # Slow to import, and of no use once a corpus is cached.

    texts = [text.translate(None, _SPACES) if text else control for text in tokenizer.token_texts()]
    texts[tokenizer.eot_id] = control or b"\n"
    return pyarrow.array(texts, pyarrow.large_binary())


@cache
def _pair_hashes() -> NDArray[np.uint64]:
    return np.array([xxh3_64_intdigest(n.to_bytes(2, "little")) for n in range(1 << 16)], np.uint64)
