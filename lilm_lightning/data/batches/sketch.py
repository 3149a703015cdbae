"""Hashes of training text, by which it is recognised later in any order or form.

A sketch has the hashes of the documents, and the lowest hashes of their passages: runs of about
fifty characters, and short lines. Since the lowest are kept, two texts sample the same passages.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lilm_lightning.data import token_cache
from lilm_lightning.data.batches.array_text import pack, unpack
from lilm_lightning.data.batches.holdout import divide, held_chunks
from lilm_lightning.data.batches.selection import EvalText, Selection
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET, Corpus, Held
from lilm_lightning.data.tokens.progress import progress_bar
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer

Hashes = NDArray[np.uint64]

_TOKENS_A_PASSAGE, _FEWEST_PASSAGES, _MOST_PASSAGES = 32, 1 << 13, 1 << 18
_MOST_DOCUMENTS = 1 << 23
_BLOCK_TOKENS, _PROBE_TOKENS, _PROBES = 1 << 18, 4096, 256
#: Even unrelated texts share a little: headings, addresses and quotations.
_BOILERPLATE = 0.02
_MOST_REJECTIONS, _LINES_THAT_VOUCH = 5000, 16


@dataclass(frozen=True)
class Sketch:
    #: Every passage of the text with a hash up to `limit` is here.
    passages: str
    limit: int
    #: The first 32 bits of each document's hash.
    documents: str
    #: Of a token file that is too large to read through, so that it lacks most passages.
    is_partial: bool

    @classmethod
    def of(cls, text: Selection, held: Held) -> "Sketch":
        """`held` is what was left out of the corpus to give `text`."""
        path = token_cache.cache_root() / "sketches" / f"{text.fingerprint}-{text.corpus.key}.json"
        return cls(**token_cache.cached(path, lambda: asdict(_sketch(text, held))))

    @cached_property
    def passage_hashes(self) -> Hashes:
        return unpack(self.passages, "<u8")

    @cached_property
    def document_hashes(self) -> NDArray[np.uint32]:
        return unpack(self.documents, "<u4")


class TrainedText:
    """What some sketches say of other text."""

    def __init__(self, sketches: Iterable[Sketch], tokenizer: Tokenizer) -> None:
        self._sketches, self._tokenizer = list(sketches), tokenizer

    def share(self, blocks: Iterable[Ids], fewest: int = 1) -> float | None:
        """The part of a text that was trained on. None if it has too few sampled passages."""
        shares, sampled, _ = self._matches(blocks)
        is_known = sampled >= fewest
        return float(shares[is_known].max()) if is_known.any() else None

    def _matches(self, blocks: Iterable[Ids]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """By sketch and kind of passage: the share found, the number sampled, and all there are."""
        counts, sizes = np.zeros((len(self._sketches), 3, 2)), np.zeros(3)
        for ids in blocks:
            kinds = _passages(ids, self._tokenizer)
            sizes += [len(hashes) for hashes in kinds]
            for number, sketch in enumerate(self._sketches):
                for kind, hashes in enumerate(kinds):
                    sampled = hashes[hashes <= sketch.limit]
                    found = _among(sampled, sketch.passage_hashes).sum()
                    counts[number, kind] += found, len(sampled)
        shares = counts[..., 0] / counts[..., 1].clip(1)
        # Lines count for the part of the text that they make up.
        shares[:, 1:] *= (sizes[1:] * _run(self._tokenizer) * [1, 0.5] / max(sizes[0], 1)).clip(
            max=1
        )
        # Any text shares some very short lines with any other, so most of them must match.
        shares[:, 2] *= shares[:, 2] > 0.3
        return shares, counts[..., 1], sizes

    def unseen(self, corpus: Corpus, held_before: Held, candidates: Held, enough: float) -> Held:
        """Those of the candidates, in their order, that were not trained on."""
        probes = list(_probes(corpus))
        partial = TrainedText((s for s in self._sketches if s.is_partial), self._tokenizer)
        if partial.share(probes):
            return {}
        # Where the corpus has old text, a document with no sampled passage may be some of it.
        shares, _, _ = self._matches(probes)
        is_related = shares.max(initial=0) > _BOILERPLATE
        # Old short lines with new neighbours leave no run of tokens as it was.
        has_moved_lines = shares[:, 1:].sum(1) > shares[:, 0] + _BOILERPLATE
        candidates = self.new_documents(candidates)
        ranges: dict[int, list[Any]] = {document: [] for document in candidates}
        for start, tokens, _, _, document in held_chunks(corpus, candidates):
            ranges[document].append((start, start + tokens))

        chosen, rejected = {}, 0
        for document, (start, stop) in candidates.items():
            if start:
                ranges[document] = divide(corpus, {document: (start, stop)})["val"]["ranges"]
            text = Selection(corpus, ranges[document], None, None)
            shares, sampled, sizes = self._matches(blocks(text))
            is_new = shares.max() <= _BOILERPLATE if sampled.any() else not is_related
            lines_checked = sampled[has_moved_lines, 1:].sum(1)
            is_new &= (lines_checked >= min(sizes[1:].sum(), _LINES_THAT_VOUCH)).all()
            if is_new or held_before.get(document) == (0, stop) == (start, stop):
                chosen[document], enough = (start, stop), enough - (stop - start)
            else:
                rejected += 1
            if enough <= 0 or rejected > _MOST_REJECTIONS:
                break
        return chosen

    def new_documents(self, candidates: Held) -> Held:
        """Those that were not trained on whole, whatever passages they share."""
        prefixes = (np.array(list(candidates), np.int64) >> 31).astype(np.uint32)
        is_old = np.zeros(len(prefixes), np.bool_)
        for sketch in self._sketches:
            is_old |= _among(prefixes, sketch.document_hashes)
        pairs = zip(candidates.items(), is_old, strict=True)
        return {document: span for (document, span), old in pairs if span[0] or not old}


def blocks(text: EvalText) -> Iterator[Ids]:
    starts = range(0, len(text), _BLOCK_TOKENS)
    return (text.read(start, min(len(text), start + _BLOCK_TOKENS)) for start in starts)


def scored_blocks(text: EvalText) -> Iterator[Ids]:
    """Of conversations, only the answers. A prompt that was also trained on is no leak."""
    for number, ids in enumerate(blocks(text)):
        start, eot = number * _BLOCK_TOKENS, text.tokenizer.eot_id
        yield np.where(text.scored(start, start + len(ids)), ids, eot) if text.is_packed else ids


def _probes(corpus: Corpus) -> Iterator[Ids]:
    """The starts of its files, which stay when a corpus is cut or grows, and an even spread."""
    total, files = len(corpus.stream), corpus.stream.files[:_PROBES]
    starts = {*np.cumsum([0, *(file.tokens for file in files[:-1])]).tolist()}
    starts |= {*range(0, total, max(_PROBE_TOKENS, total // _PROBES))}
    return (corpus.stream.read(at, min(total, at + _PROBE_TOKENS)) for at in starts - {total})


def _sketch(text: Selection, held: Held) -> Sketch:
    is_partial = text.corpus.documents is None
    tokens = 2 * _PROBES * _PROBE_TOKENS if is_partial else len(text)
    count = min(max(tokens // _TOKENS_A_PASSAGE, _FEWEST_PASSAGES), _MOST_PASSAGES)
    with progress_bar("Hashing the training text", tokens, " tokens") as progress:

        def passages(ids: Ids) -> Hashes:
            progress.update(len(ids))
            return np.concatenate(_passages(ids, text.tokenizer))

        lowest = _lowest(map(passages, _probes(text.corpus) if is_partial else blocks(text)), count)
    whole = [document for document, (start, _) in held.items() if not start]
    firsts = (index[index[:, OFFSET] == 0, DOCUMENT] for index in text.corpus.indexes())
    documents = _lowest((part[~np.isin(part, whole)] >> 31 for part in firsts), _MOST_DOCUMENTS)
    limit = int(lowest[-1]) if len(lowest) == count else 2**64 - 1
    return Sketch(pack(lowest, "<u8"), limit, pack(documents, "<u4"), is_partial)


def _lowest(parts: Iterable[NDArray[Any]], count: int) -> Hashes:
    """The lowest distinct values, sorted, in memory that does not grow beyond twice as many."""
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


def _passages(ids: Ids, tokenizer: Tokenizer) -> tuple[Hashes, Hashes, Hashes]:
    """The hashes of every run of tokens, of lines of over half a run, and of shorter lines."""
    hashes, is_blank, ends_line = _token_tables(tokenizer)
    run = _run(tokenizer)
    # White space and the ends of documents are what changes from one form to another.
    kept = np.flatnonzero(~is_blank[ids])
    tokens = hashes[ids[kept]]
    # A passage's hash is the sum over its pairs of neighbours, so one running sum gives them all.
    pairs = tokens[:-1] * (tokens[1:] >> np.uint64(7) | np.uint64(1))
    sums = np.concatenate([np.zeros(1, np.uint64), pairs.cumsum(dtype=np.uint64)])
    edges = np.r_[0, kept.searchsorted(np.flatnonzero(ends_line[ids])), len(kept)]
    is_short = (np.diff(edges) >= run // 4) & (np.diff(edges) < run)
    lines = sums[edges[1:][is_short] - 1] - sums[edges[:-1][is_short]]
    is_long = np.diff(edges)[is_short] >= run // 2
    return sums[run - 1 :] - sums[: max(0, len(sums) - run + 1)], lines[is_long], lines[~is_long]


@cache
def _run(tokenizer: Tokenizer) -> int:
    """The tokens of about fifty characters. A chat template may append some, which do not count."""
    special = (text for text, is_special in tokenizer.added_vocabulary.items() if is_special)
    control, size = set(map(tokenizer.token_id, special)) - {tokenizer.eot_id}, tokenizer.vocab_size
    while size - 1 in control:
        size -= 1
    return 48 if size <= 1024 else 24 if size <= 8192 else 13


@cache
def _token_tables(tokenizer: Tokenizer) -> tuple[Hashes, NDArray[np.bool_], NDArray[np.bool_]]:
    texts = [tokenizer.decode([token]) for token in range(tokenizer.vocab_size)]
    hashes = [xxh3_64_intdigest(token.to_bytes(4, "little")) for token in range(len(texts))]
    ends_line = np.array(["\n" in text for text in texts])
    ends_line[tokenizer.eot_id] = True
    return np.array(hashes, np.uint64), np.array([not text.strip() for text in texts]), ends_line
