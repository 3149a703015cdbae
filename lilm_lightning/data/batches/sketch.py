"""Hashes of training text, by which it is recognised later in any order or form.

A sketch has the hashes of the documents, and the lowest hashes of their passages: runs of about
fifty characters, and short lines. Since the lowest are kept, two texts sample the same passages.
Each exchange of a conversation counts as a document too.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from lilm_lightning.data import token_cache
from lilm_lightning.data.batches.selection import (
    EvalText,
    Selection,
    held_chunks,
    pack,
    train_val_ranges,
    unpack,
)
from lilm_lightning.data.token_cache import progress_bar
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET, Corpus, Held
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer

_BYTES_A_PASSAGE, _FEWEST_PASSAGES, _MOST_PASSAGES = 32, 1 << 13, 1 << 18
_MOST_DOCUMENTS = 1 << 23
_BLOCK_TOKENS, _PROBE_TOKENS, _PROBES = 1 << 18, 4096, 256
#: Even unrelated texts share a little: headings, addresses and quotations.
_BOILERPLATE = 0.02
_MOST_REJECTIONS, _LINES_THAT_VOUCH = 5000, 16
#: Fewer may all lie in a heading that an old document has gained.
_PASSAGES_THAT_VOUCH = 8
Hashes = NDArray[np.uint64]

#: The bytes of a passage, white space aside.
RUN = 48
#: What templates write between their control tokens to open an answer.
_HEADER = re.compile(rb"(?i)(assistant|model|final|think|[<>/|:#])+")


@dataclass(frozen=True)
class Sketch:
    #: Every passage of the text with a hash up to `limit` is here.
    passages: str
    limit: int
    #: The first 32 bits of each document's hash, and the hashes of the exchanges.
    documents: str
    #: Of a token file that is too large to read through, so that it lacks most passages.
    is_partial: bool

    @classmethod
    def of(cls, text: Selection, held: Held) -> "Sketch":
        """Sketch a selection. `held` is what was left out of its corpus to give it."""
        path = token_cache.cache_root() / "sketches" / f"{text.fingerprint}-{text.corpus.key}.json"
        return cls(**token_cache.cached(path, lambda: asdict(_sketch(text, held))))

    @cached_property
    def passage_hashes(self) -> Hashes:
        return unpack(self.passages, "<u8")

    @cached_property
    def document_hashes(self) -> NDArray[np.uint32]:
        return unpack(self.documents, "<u4")


class TrainedText:
    """Looks other text up in the sketches of what a model was trained on."""

    def __init__(self, sketches: Iterable[Sketch], tokenizer: Tokenizer) -> None:
        self._sketches, self._tokenizer = list(sketches), tokenizer

    def share(self, blocks: Iterable[Ids], fewest: int = 1) -> float | None:
        """Estimate the part of a text that was trained on. None if too little was sampled."""
        shares, sampled, _ = self._matches(blocks)
        is_known = sampled >= fewest
        return float(shares[is_known].max()) if is_known.any() else None

    def _matches(self, blocks: Iterable[Ids]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return the share found, the number sampled and the total, by sketch and kind."""
        counts, sizes = np.zeros((len(self._sketches), 3, 2)), np.zeros(3)
        for ids in blocks:
            kinds = passages(ids, self._tokenizer)
            sizes += [len(hashes) for hashes in kinds]
            for number, sketch in enumerate(self._sketches):
                for kind, hashes in enumerate(kinds):
                    sampled = hashes[hashes <= sketch.limit]
                    found = _among(sampled, sketch.passage_hashes).sum()
                    counts[number, kind] += found, len(sampled)
        shares = counts[..., 0] / counts[..., 1].clip(1)
        # Lines count for the part of the text that they make up.
        shares[:, 1:] *= (sizes[1:] * RUN * [1, 0.5] / max(sizes[0], 1)).clip(max=1)
        # Any text shares some very short lines with any other, so most of them must match.
        shares[:, 2] *= shares[:, 2] > 0.3
        return shares, counts[..., 1], sizes

    def unseen(self, corpus: Corpus, held_before: Held, candidates: Held, enough: float) -> Held:
        """Keep the candidates that were not trained on, in their order."""
        probes = list(_probes(corpus))
        partial = TrainedText((s for s in self._sketches if s.is_partial), self._tokenizer)
        if partial.share(probes):
            return {}
        # Where the corpus has old text, a document with few sampled passages may be some of it.
        shares, _, _ = self._matches(probes)
        is_related = shares.max(1) > _BOILERPLATE
        # Old short lines with new neighbours leave no run of tokens as it was.
        has_moved_lines = shares[:, 1:].sum(1) > shares[:, 0] + _BOILERPLATE
        candidates = self._new_documents(candidates)
        ranges: dict[int, list[Any]] = {document: [] for document in candidates}
        for start, tokens, _, _, document in held_chunks(corpus, candidates):
            ranges[document].append((start, start + tokens))

        chosen, rejected = {}, 0
        for document, (start, stop) in candidates.items():
            if start:
                ranges[document] = train_val_ranges(corpus, {document: (start, stop)})["val"][
                    "ranges"
                ]
            text = Selection(corpus, ranges[document], None, None)
            shares, sampled, sizes = self._matches(blocks(text))
            is_new = shares.max() <= _BOILERPLATE
            needed = np.clip(sizes.sum(), 1, _PASSAGES_THAT_VOUCH)
            is_new &= (sampled[is_related].sum(1) >= needed).all()
            lines_checked = sampled[has_moved_lines, 1:].sum(1)
            is_new &= (lines_checked >= min(sizes[1:].sum(), _LINES_THAT_VOUCH)).all()
            if is_new or held_before.get(document) == (0, stop) == (start, stop):
                chosen[document], enough = (start, stop), enough - (stop - start)
            else:
                rejected += 1
            if enough <= 0 or rejected > _MOST_REJECTIONS:
                break
        return chosen

    def new_conversations(self, corpus: Corpus, candidates: Held) -> Held:
        """Keep the conversations with new hashes and exchanges, whatever their system prompt."""
        new = self._new_documents(candidates)
        for start, tokens, _, _, document in held_chunks(corpus, new) if self._sketches else ():
            span = start, start + tokens
            if self._is_repeat(corpus.stream.read(*span), corpus.stream.loss_mask(*span)):
                new.pop(document, None)
        return new

    def repeats(self, text: EvalText) -> list[bool]:
        """Say of each conversation whether it was trained on, after any system prompt."""
        return [self._is_repeat(*conversation) for conversation in _conversations(text)]

    def _is_repeat(self, ids: Ids, loss_mask: NDArray[np.bool_]) -> bool:
        found = np.array(list(exchanges(ids, loss_mask, self._tokenizer)), np.uint32).reshape(-1, 2)
        hashes, sizes = found.T
        # Different conversations may open with the same greeting.
        return bool(2 * sizes[self._has_documents(hashes)].sum() > sizes.sum())

    def _new_documents(self, candidates: Held) -> Held:
        """Keep the documents that were not trained on whole, whatever passages they share."""
        is_old = self._has_documents((np.array(list(candidates), np.int64) >> 31).astype(np.uint32))
        pairs = zip(candidates.items(), is_old, strict=True)
        return {document: span for (document, span), old in pairs if span[0] or not old}

    def _has_documents(self, hashes: NDArray[np.uint32]) -> NDArray[np.bool_]:
        is_old = np.zeros(len(hashes), np.bool_)
        for sketch in self._sketches:
            is_old |= _among(hashes, sketch.document_hashes)
        return is_old


def blocks(text: EvalText) -> Iterator[Ids]:
    starts = range(0, len(text), _BLOCK_TOKENS)
    return (text.read(start, min(len(text), start + _BLOCK_TOKENS)) for start in starts)


def scored_blocks(text: EvalText) -> Iterator[Ids]:
    """Yield a text in blocks, with prompts blanked, since a repeated prompt is no leak."""
    for number, ids in enumerate(blocks(text)):
        start, eot = number * _BLOCK_TOKENS, text.tokenizer.eot_id
        yield np.where(text.loss_mask(start, start + len(ids)), ids, eot) if text.is_packed else ids


def _conversations(text: EvalText) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
    spans = pairwise(text.bounds().tolist()) if text.is_packed and len(text) else ()
    return ((text.read(*span), text.loss_mask(*span)) for span in spans)


def _probes(corpus: Corpus) -> Iterator[Ids]:
    """Sample the starts of a corpus's files, which stay when it grows, and an even spread."""
    total, files = len(corpus.stream), corpus.stream.files[:_PROBES]
    starts = {*np.cumsum([0, *(file.tokens for file in files[:-1])]).tolist()}
    starts |= {*range(0, total, max(_PROBE_TOKENS, total // _PROBES))}
    return (corpus.stream.read(at, min(total, at + _PROBE_TOKENS)) for at in starts - {total})


def _sketch(text: Selection, held: Held) -> Sketch:
    is_partial = text.corpus.documents is None
    tokens = 2 * _PROBES * _PROBE_TOKENS if is_partial else len(text)
    size = tokens if is_partial else max(tokens, text.corpus.size)
    count = min(max(size // _BYTES_A_PASSAGE, _FEWEST_PASSAGES), _MOST_PASSAGES)
    with progress_bar("Hashing the training text", tokens, " tokens") as progress:

        def hashes(ids: Ids) -> Hashes:
            progress.update(len(ids))
            return np.concatenate(passages(ids, text.tokenizer))

        lowest = _lowest(map(hashes, _probes(text.corpus) if is_partial else blocks(text)), count)
    whole = [document for document, (start, _) in held.items() if not start]
    firsts = (index[index[:, OFFSET] == 0, DOCUMENT] for index in text.corpus.indexes())
    prefixes = (part[~np.isin(part, whole)] >> 31 for part in firsts)
    answered = (key for c in _conversations(text) for key, _ in exchanges(*c, text.tokenizer))
    documents = _lowest(chain(prefixes, [np.fromiter(answered, np.uint64)]), _MOST_DOCUMENTS)
    limit = int(lowest[-1]) if len(lowest) == count else 2**64 - 1
    return Sketch(pack(lowest, "<u8"), limit, pack(documents, "<u4"), is_partial)


def _lowest(parts: Iterable[NDArray[Any]], count: int) -> Hashes:
    """Return the lowest distinct values, sorted, in memory for twice as many."""
    kept, pending, limit = [np.zeros(0, np.uint64)], 0, np.uint64(2**64 - 1)
    for part in parts:
        values = part.astype(np.uint64, copy=False)
        kept.append(values[values <= limit])
        if (pending := pending + len(kept[-1])) > count:
            kept, pending = [_sorted_set(kept)[:count]], 0
            limit = kept[0][-1] if len(kept[0]) == count else limit
    return _sorted_set(kept)[:count]


def _sorted_set(parts: Sequence[Hashes]) -> Hashes:
    values = np.sort(np.concatenate(parts))  # Several times as fast as np.unique.
    distinct: Hashes = values[np.r_[True, values[1:] != values[:-1]][: len(values)]]
    return distinct


def _among(values: NDArray[Any], ordered: NDArray[Any]) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    return np.asarray(ordered.take(ordered.searchsorted(values), mode="clip") == values)


def passages(ids: Ids, tokenizer: Tokenizer) -> tuple[Hashes, Hashes, Hashes]:
    """Hash every run of bytes, the lines of a half to two runs, and the shorter lines."""
    lines = b"".join(_with_line_ends(tokenizer)[ids].tolist())
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    text = lines.replace(b"\n", b"")
    edges = np.r_[0, ends - np.arange(len(ends)), len(text)]
    # A passage's hash is the sum over its pairs of neighbours, so one running sum gives them all.
    pairs = np.ndarray(max(len(text) - 1, 0), "<u2", text, strides=(1,))
    sums = np.zeros(len(pairs) + 1, np.uint64)
    _pair_hashes().take(pairs).cumsum(out=sums[1:])
    # A line that is little longer than a run has too few of them to count on one being sampled.
    is_short = (np.diff(edges) >= RUN // 4) & (np.diff(edges) < 2 * RUN)
    short = sums[edges[1:][is_short] - 1] - sums[edges[:-1][is_short]]
    is_long = np.diff(edges)[is_short] >= RUN // 2
    return sums[RUN - 1 :] - sums[: max(0, len(sums) - RUN + 1)], short[is_long], short[~is_long]


def exchanges(
    ids: Ids, loss_mask: NDArray[np.bool_], tokenizer: Tokenizer
) -> Iterator[tuple[int, int]]:
    """Yield the hash and the size of each answer, taken with the turn before it."""
    texts = _with_turn_ends(tokenizer)[ids].tolist()
    edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False)).tolist()
    spans = [b"".join(texts[start:stop]).split() for start, stop in pairwise([0, *edges])]
    for prompt, answer in zip(spans[::2], spans[1::2], strict=True):
        question = next((part for part in prompt[::-1] if not _HEADER.fullmatch(part)), b"")
        exchange = b"".join([question, *answer])
        yield xxh32_intdigest(exchange), len(exchange)


@cache
def _pair_hashes() -> Hashes:
    return np.array([xxh3_64_intdigest(n.to_bytes(2, "little")) for n in range(1 << 16)], np.uint64)


@cache
def _with_line_ends(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """List each token's text, with no white space but line feeds, which end documents too."""
    texts = [text.translate(None, b" \t\r\v\f") for text in tokenizer.token_texts()]
    texts[tokenizer.eot_id] = b"\n"
    return np.array(texts, object)


@cache
def _with_turn_ends(tokenizer: Tokenizer) -> NDArray[np.object_]:
    """List each token's text with no white space, and a line feed for a control token."""
    texts = [b"".join(text.split()) if text else b"\n" for text in tokenizer.token_texts()]
    return np.array(texts, object)
