"""Keep near copies on one side of the hold-out, and text that a model has read out of it.

Each search reads a corpus's hashes twice: once to count how often the held-out ones occur, and once
to judge the chunks that have any.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from lilm_lightning.data.batches.leaks import MOST_COPIES, HashSet, Sample, find_copies, packed
from lilm_lightning.data.batches.selection import (
    EvalText,
    Selection,
    held_chunks,
    select_all,
    train_val_ranges,
)
from lilm_lightning.data.tokens import binary
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET, SIZE, TOKENS, Corpus, Held
from lilm_lightning.data.tokens.hashes import Hashes, Mask, Values, corpus_hashes, hash_tokens

_PROBES, _PROBE_TOKENS = 256, 4096
_MOST_PASSED_OVER = 8


class HeldDocuments:
    """The documents that some corpora hold out whole, in the order that they were chosen.

    `stored` has those of a checkpoint, whose corpora may be gone.
    """

    def __init__(self, corpora: Sequence[Corpus], held: Held, stored: Sequence[EvalText] = ()):
        self.corpora, self._stored = corpora, stored
        self._documents = [document for document, (start, _) in held.items() if not start]

    @cached_property
    def _hashes(self) -> Hashes:
        documents = np.array(self._documents, np.int64)
        parts = (part for corpus in self.corpora for part in corpus_hashes(corpus))
        stored = (part for text in self._stored for part in hashes_of(text))
        return Hashes.joined([*(part.of_documents(documents) for part in parts), *stored])

    @cached_property
    def _wanted(self) -> HashSet:
        return HashSet(self._hashes.values)

    @cached_property
    def _sample(self) -> Sample:
        return Sample.of([self._hashes])

    def near_copies_in(self, corpus: Corpus) -> Held:
        """Return the documents of a corpus that are copies of these, or nearly."""
        if not self._documents:
            return {}
        chunks, _ = self._search(corpus, self._count(corpus))
        sizes = _sizes(corpus, chunks)
        # Where a source repeats itself throughout, this would leave little of it to train on.
        if corpus in self.corpora and sum(size for size, _ in sizes.values()) > corpus.size / 2:
            return {}
        return _mostly(chunks, np.ones(len(chunks.index), np.bool_), sizes)

    def with_near_copies(self, held: Held) -> Held:
        """Add their near copies to the first of the documents, until the hold-out is as large."""
        (corpus,) = self.corpora
        if not self._documents or ((counts := self._count(corpus)) == 1).all():
            return held
        chunks, boilerplate = self._search(corpus, counts)
        sizes = _sizes(corpus, chunks)
        target = sum(sizes[document][0] for document in self._documents)
        chosen = self._without_those_left_in_training(chunks, counts, sizes)
        # Where a source repeats itself throughout, no hold-out could be unlike its training text.
        if len(chosen) < len(self._documents) / 4:
            return held

        @cache
        def families(count: int) -> Held:
            sample = Sample.of([self._hashes.of_documents(chosen[:count])])
            return _mostly(chunks, find_copies(chunks, [sample], boilerplate).is_copy, sizes)

        def size(count: int) -> int:
            return sum(sizes[document][0] for document in families(count))

        for _ in range(_MOST_PASSED_OVER):
            count = len(chosen)
            if size(count) > target:
                count = bisect_left(range(count), target + 1, lo=1, key=size) - 1
            if count >= len(chosen) - 1 or size(count) >= target / 2:
                break
            del chosen[count]  # Its copies would be most of the hold-out.
            families.cache_clear()
        count = max(count, 1)
        if size(count) > max(target, corpus.size / 2):
            return held
        return families(count) | {key: span for key, span in held.items() if span[0]}

    def _count(self, corpus: Corpus) -> Values:
        """Count the chunks of a corpus that have each of the wanted hashes."""
        counts = np.zeros(len(self._wanted.values), np.int64)
        for part in corpus_hashes(corpus):
            np.add.at(counts, self._places(part.values), 1)
        return counts

    def _places(self, values: Values) -> Values:
        return self._wanted.values.searchsorted(values[self._wanted.has(values)])

    def _search(self, corpus: Corpus, counts: Values) -> tuple[Hashes, HashSet]:
        """Return the chunks that are copies of the documents or nearly, and the boilerplate."""
        # A text with more copies than this would crowd all others out of the hold-out.
        most = max(MOST_COPIES, len(self._documents), min((corpus.documents or 0) // 10, 1000))
        rare = HashSet(self._wanted.values[(counts > 0) & (counts <= most)])
        boilerplate = HashSet(self._wanted.values[counts > MOST_COPIES])
        found = []
        for part in corpus_hashes(corpus):
            is_held = np.isin(part.index[:, DOCUMENT], self._hashes.index[:, DOCUMENT])
            related = part.only(is_held | (part.count(rare.has(part.values)) > 0))
            found.append(related.only(find_copies(related, [self._sample], boilerplate).is_copy))
        return Hashes.joined(found), boilerplate

    def _without_those_left_in_training(
        self, chunks: Hashes, counts: Values, sizes: dict[int, tuple[int, int]]
    ) -> list[int]:
        """Drop the documents that lie inside longer ones, or that have too many copies to hold."""
        values, left = self._wanted.values, counts.copy()
        taken = chunks.of_documents(
            list(_mostly(chunks, np.ones(len(chunks.index), np.bool_), sizes))
        )
        np.subtract.at(left, self._places(taken.values), 1)
        training = Sample(packed(values[left > 0]), packed(values[counts > MOST_COPIES]))
        trained = _mostly(self._hashes, find_copies(self._hashes, [training]).is_copy, sizes)
        return [document for document in self._documents if document not in trained]


def _sizes(corpus: Corpus, chunks: Hashes) -> dict[int, tuple[int, int]]:
    """For the document of each chunk, return the size of all its copies, and its length."""
    sizes = dict.fromkeys(chunks.index[:, DOCUMENT].tolist(), (0, 0))
    for _, _, size, offset, document in held_chunks(corpus, sizes):
        total, length = sizes[document]
        sizes[document] = total + size, max(length, offset + size)
    return sizes


def _mostly(chunks: Hashes, is_copy: Mask, sizes: dict[int, tuple[int, int]]) -> Held:
    """Return the documents of which at least half is in these chunks."""
    copied: dict[int, int] = {}
    for size, document in chunks.index[is_copy][:, [SIZE, DOCUMENT]].tolist():
        copied[document] = copied.get(document, 0) + size
    return {key: (0, sizes[key][1]) for key, size in copied.items() if 2 * size >= sizes[key][0]}


def unread(corpus: Corpus, samples: Sequence[Sample], before: Held, candidates: Held) -> Held:
    """Keep the candidates that are in none of the samples, or that were held out `before`."""
    partial = [sample for sample in samples if sample.is_partial]
    if partial and find_copies(_probes(select_all(corpus)), partial).is_copy.any():
        return {}
    if any(start for start, _ in candidates.values()):
        tail = Selection(corpus, **train_val_ranges(corpus, candidates)["val"])
        found = find_copies(Hashes.joined(hashes_of(tail)), samples)
        return {} if found.is_copy.any() or found.has_traces.all() else candidates
    read, new = set[int](), set[int]()
    for part in corpus_hashes(corpus) if candidates else ():
        chunks = part.of_documents(list(candidates))
        found, documents = find_copies(chunks, samples), chunks.index[:, DOCUMENT]
        # Any other document will do as well, so one that may be old is passed over.
        may_be_old = (found.has_traces | found.is_in_doubt) & (not corpus.is_conversations)
        read.update(documents[found.is_copy].tolist())
        new.update(documents[~may_be_old].tolist())
    is_new = new - read
    return {k: span for k, span in candidates.items() if k in is_new or before.get(k) == span}


def sample_of(text: Selection) -> Sample:
    """Sample the hashes of a source's training text."""
    if _is_too_large(text):
        return replace(Sample.of([_probes(text)]), is_partial=True)
    corpus = text.corpus
    size = corpus.size if corpus.is_text or corpus.is_templated else 4 * corpus.size
    return Sample.of(hashes_of(text), size, corpus.chunks)


def hashes_of(text: EvalText) -> Iterator[Hashes]:
    """Yield the hashes of a text's chunks in order. Those that it has whole are in the cache."""
    if not isinstance(text, Selection):
        stored = _hash_spans(text, text.bounds())
        # Numbers stand in for the documents' hashes, which are not stored.
        stored.index[:, OFFSET], stored.index[:, DOCUMENT] = 0, np.arange(len(stored.index)) << 15
        yield stored
    elif _is_too_large(text):
        yield _probes(text)
    elif text.corpus.documents is None:
        yield _hash_spans(text, np.array([0, len(text)]))
    else:
        first = 0
        for part in corpus_hashes(text.corpus):
            edges = first + np.r_[0, part.index[:, TOKENS].cumsum()]
            first, edges = int(edges[-1]), text.tokens_before(edges)
            is_whole, numbers = np.diff(edges) == part.index[:, TOKENS], np.arange(len(part.index))
            for cut in np.flatnonzero(~is_whole & (np.diff(edges) > 0)):
                yield part.only(is_whole & (numbers < cut))
                yield _hash_spans(text, edges[cut : cut + 2])
                is_whole &= numbers > cut
            yield part.only(is_whole)


def _is_too_large(text: Selection) -> bool:
    return text.corpus.documents is None and len(text) > binary.MOST_SCANNED_TOKENS


def _hash_spans(text: EvalText, edges: Values) -> Hashes:
    """Hash the text between each pair of edges as a chunk, which begins no known document."""
    index = np.zeros((len(edges) - 1, 4), np.int64)
    index[:, TOKENS], index[:, SIZE], index[:, OFFSET] = np.diff(edges), np.diff(edges), 1
    loss_mask = text.loss_mask if text.is_packed else None
    return hash_tokens(index, int(edges[0]), text.read, loss_mask, text.tokenizer)


def _probes(text: Selection) -> Hashes:
    """Hash the starts of a corpus's files, which stay when it grows, and an even spread."""
    total, files = len(text), text.corpus.stream.files[:_PROBES]
    starts = {*np.cumsum([0, *(file.tokens for file in files[:-1])]).tolist()}
    starts |= {*range(0, total, max(_PROBE_TOKENS, total // _PROBES))}
    spans = ([at, min(total, at + _PROBE_TOKENS)] for at in sorted(starts) if at < total)
    return Hashes.joined(_hash_spans(text, np.array(span)) for span in spans)
