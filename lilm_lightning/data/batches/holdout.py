"""Choose the automatic validation set, so that no model is scored on text that it has read.

Documents are held out by their hashes and UTF-8 sizes. Copies of a document thus fall on one side,
and every tokenizer is scored on the same text. Near copies then join the documents that were
chosen. A corpus is split once, and its split is stored in the history for good.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lilm_lightning.data import token_cache
from lilm_lightning.data.batches.history import History, TrainValSplit
from lilm_lightning.data.batches.leaks import Sample
from lilm_lightning.data.batches.near_copies import HeldDocuments, sample_of, unread
from lilm_lightning.data.batches.overlap import find_overlap
from lilm_lightning.data.batches.prompt_rows import prompt_hashes
from lilm_lightning.data.batches.selection import (
    EvalText,
    HeldOutText,
    Selection,
    StoredSelection,
    select_all,
    train_val_ranges,
)
from lilm_lightning.data.tokens.corpus import (
    DOCUMENT,
    OFFSET,
    SIZE,
    TOKENS,
    Corpus,
    Held,
    Index,
)
from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError

_BYTES_PER_TOKEN = 4  # for the cap, where a source comes without its text
_MOST_DOCUMENTS = 1 << 16
#: A checkpoint does not carry a larger hold-out.
_MOST_KEPT_TOKENS = 1 << 23


@dataclass(frozen=True)
class HoldOut:
    """How much of each training source to hold out."""

    fraction: float
    #: The most that one source gives.
    max_bytes: int | None

    def before_tokenizing(
        self, sources: Iterable[tuple[Iterable[Index], int | None, Container[int] | None]]
    ) -> Held:
        """Choose what is held out of these sources, whatever the vocabulary.

        Each comes with its max_tokens, and with `prompts` as `choose` takes them.
        """
        return merged(self.choose(within_max_tokens(i, cap), prompts=p) for i, cap, p in sources)

    def choose(
        self,
        indexes: Iterable[Index],
        is_text: bool = True,
        unseen: Callable[[Held], Held] = lambda candidates: candidates,
        prompts: Container[int] | None = None,
    ) -> Held:
        """Choose whole documents in hash order, or if they are too large, the tail of one.

        `unseen` picks the candidates that no ancestor has trained on. `prompts` is given for
        conversations, and has those with nothing to score. Conversations give no tail, and so a few
        of them may give about half.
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
            allowed = unseen({document: (0, length) for document, _, length in fitting})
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
        if length <= limit and len(allowed) < len(fitting):  # None was too large, but too old.
            return held
        copies = max(1, int(groups[groups[:, 0] == document, 1].sum()) // length)
        tail = math.ceil(min(target / copies, length * max(self.fraction, 0.5)))
        return unseen({document: (max(1, length - tail), length)}) or held


def _survey(indexes: Iterable[Index], most: float) -> tuple[int, Index, tuple[int, int]]:
    """Return the total size, the lowest hashes as (hash, size of copies, length), the longest."""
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


def within_max_tokens(indexes: Iterable[Index], max_tokens: int | None) -> Iterator[Index]:
    """Yield the index of the text that lies inside `max_tokens` even at one byte a token.

    A vocabulary that is yet to be trained cannot say how far the cap reaches, so it is trained, and
    its hold-out is chosen, on this much.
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
    """Unite several hold-outs. What any source holds out is kept from training in all of them."""
    held: Held = {}
    for choice in choices:
        for document, (start, stop) in choice.items():
            other = held.get(document, (start, stop))
            held[document] = min(start, other[0]), max(stop, other[1])
    return held


def _without_targets(corpus: Corpus) -> set[int]:
    """Return the hashes of the conversations that have nothing to score."""
    found = set[int]()
    for index, starts in corpus.indexes_with_starts():
        loss_mask = corpus.stream.loss_mask(int(starts[0]), int(starts[-1] + index[-1, TOKENS]))
        has_targets = np.logical_or.reduceat(loss_mask, starts - starts[0])
        if corpus.kind == "pairs":  # A rejected side is not marked.
            has_targets |= index[:, OFFSET] > 0
        found.update(index[~has_targets, DOCUMENT].tolist())
    return found


def split_corpora(
    history: History,
    first: Iterable[tuple[Corpus, int | None]],
    later: Iterable[Corpus],
    hold_out: HoldOut | None,
    checks_leaks: bool,
    by_prompt: Sequence[Corpus] = (),
    ancestors: Sequence[Corpus] = (),
) -> History:
    """Split the corpora that are new to a history.

    Only those of the first stage give text to hold out, each within its cap, so that no stage
    depends on those after it. Later ones give conversations, which those before them have not
    been trained on. What was ever held out is left out of every new corpus, and so are near copies
    of what this run or its checkpoint holds out. The corpora `by_prompt` are split by their prompts
    alone, and in line with the others and with `ancestors`, which a checkpoint was trained on.
    """
    first, later = list(first), list(later)
    corpora = [*(corpus for corpus, _ in first), *later]
    if all(corpus.fingerprint in history.divisions for corpus in corpora):
        return history
    new = [(corpus, cap) for corpus, cap in first if corpus.fingerprint not in history.divisions]
    before: Held = {document: (start, stop) for document, start, stop in history.held}
    chosen = _choose(history, before, new, hold_out, checks_leaks) if hold_out and new else {}
    # The tail of a document is the same text only in the same corpus.
    whole = {document: span for document, span in before.items() if not span[0]}
    splitter = _Splitter(before, whole, checks_leaks)
    carried = (*history.hold_out, *history.later_hold_out) if first else ()
    stored = [StoredSelection(text, first[0][0].tokenizer) for text in carried]
    for corpus in (corpus for corpus, _ in new if corpus in by_prompt):
        others = [other for other, _ in first if other.fingerprint != corpus.fingerprint]
        chosen = _by_prompt(corpus, chosen, [*others, *ancestors], before | chosen, stored)
    splitter.hold_out([corpus for corpus, _ in first], chosen, stored)
    divisions = dict(history.divisions)
    for corpus, is_first in [*((corpus, True) for corpus, _ in new), *((c, False) for c in later)]:
        if corpus.fingerprint not in divisions:
            if corpus.is_conversations and not is_first and (hold_out or corpus in by_prompt):
                chosen = {}
                if hold_out:
                    so_far, own = replace(history, divisions=divisions), [(corpus, None)]
                    chosen = _choose(so_far, splitter.held, own, hold_out, checks_leaks)
                if corpus in by_prompt:
                    others = [other for other in corpora if other.fingerprint in divisions]
                    chosen = _by_prompt(
                        corpus, chosen, [*others, *ancestors], splitter.held, stored
                    )
                splitter.hold_out([corpus], chosen)
            train, val, sample = splitter.split(corpus)
            is_scored = hold_out and (is_first or corpus.is_conversations)
            number = len(divisions) if checks_leaks else 0
            divisions[corpus.fingerprint] = TrainValSplit(
                train, val if is_scored else None, number, Sample(**sample)
            )
    held = [[document, *span] for document, span in splitter.held.items()]
    return replace(history, divisions=divisions, held=held)


def _by_prompt(
    corpus: Corpus, chosen: Held, others: list[Corpus], held: Held, stored: Sequence[EvalText]
) -> Held:
    """Hold out every record whose prompt is held out anywhere, unless it has been trained on."""
    withheld = {prompt for text in stored if text.is_packed for _, prompt in prompt_hashes(text)}
    trained = set[int]()
    for other in others:
        for document, _, prompt in _prompts(other):
            (withheld if document in held else trained).add(prompt)
    own = list(_prompts(corpus))
    withheld |= {prompt for document, _, prompt in own if document in chosen}
    chosen = dict(chosen)
    for document, size, prompt in own:
        if prompt in trained:
            chosen.pop(document, None)
        elif prompt in withheld:
            chosen[document] = 0, size
    return chosen


def _prompts(corpus: Corpus) -> Iterator[tuple[int, int, int]]:
    """Yield the document, its size and the hash of each prompt in a corpus."""
    if corpus.is_conversations:
        index = np.concatenate(list(corpus.indexes()))
        ends = index[:, TOKENS].cumsum()
        for start, prompt in prompt_hashes(select_all(corpus)):
            _, size, offset, document = index[ends.searchsorted(start, "right")].tolist()
            yield document, offset + size, prompt


class _Splitter:
    """Splits corpora by what is `held` out of training so far, and the part that is scored."""

    def __init__(self, held: Held, scored: Held, checks_leaks: bool) -> None:
        self.held, self._scored, self._checks_leaks = held, scored, checks_leaks
        self._documents: list[HeldDocuments] = []
        self._key = token_cache.digest(sorted(held.items()), checks_leaks)

    def hold_out(
        self, corpora: list[Corpus], chosen: Held, stored: Sequence[EvalText] = ()
    ) -> None:
        self.held, self._scored = merged([self.held, chosen]), merged([self._scored, chosen])
        texts = [*map(_key, corpora), *(text.fingerprint for text in stored)]
        self._key = token_cache.digest(self._key, sorted(chosen.items()), texts)
        if self._checks_leaks:
            self._documents.append(HeldDocuments(corpora, self._scored, stored))

    def split(self, corpus: Corpus) -> list[dict[str, Any]]:
        """Return the arguments of the corpus's two `Selection`s, and of its `Sample`."""

        def make() -> list[dict[str, Any]]:
            # Those that joined a hold-out may have near copies of their own.
            copies = merged(held.near_copies_in(corpus) for held in self._documents)
            train = train_val_ranges(corpus, self.held | copies)["train"]
            val = train_val_ranges(corpus, self._scored)["val"]
            return [train, val, asdict(sample_of(Selection(corpus, **train)))]

        key = token_cache.digest(_key(corpus), self._key)
        return list(token_cache.cached(token_cache.cache_root() / "splits" / f"{key}.json", make))


def _choose(
    history: History,
    before: Held,
    new: Sequence[tuple[Corpus, int | None]],
    hold_out: HoldOut,
    checks_leaks: bool,
) -> Held:
    samples = [division.sample for division in history.divisions.values()]

    def choose(corpus: Corpus, cap: int | None) -> Held:
        indexes = within_max_tokens(corpus.indexes(), cap)
        unseen = partial(unread, corpus, samples, before) if samples else dict.copy
        if corpus.is_conversations:
            held = hold_out.choose(indexes, corpus.is_templated, unseen, _without_targets(corpus))
        else:
            held = hold_out.choose(indexes, corpus.is_text, unseen)
        return HeldDocuments([corpus], held).with_near_copies(held) if checks_leaks else held

    sources = [(_key(corpus), cap) for corpus, cap in new]
    ancestors = [sample.key for sample in samples]
    key = token_cache.digest(sources, vars(hold_out), ancestors, sorted(before), checks_leaks)
    path = token_cache.cache_root() / "holdouts" / f"{key}.json"
    record = token_cache.cached(path, lambda: {"held": [*merged(choose(*n) for n in new).items()]})
    return {document: (start, stop) for document, (start, stop) in record["held"]}


def _key(corpus: Corpus) -> str:
    return f"{corpus.key} packed" if corpus.is_conversations else corpus.key


def validation_texts(
    history: History, corpora: Mapping[str, Corpus], tokenizer: Tokenizer, notes: list[str]
) -> tuple[dict[str, EvalText], list[HeldOutText]]:
    """Return the automatic validation text, and the copy of it that a checkpoint stores."""
    own = _own_hold_outs(history, corpora)
    if not history.segments and (name := next((n for n in corpora if n not in own), None)):
        raise UserError(
            f"data.train: {name} is too short to hold any of it out. "
            "Add text, raise data.val_fraction, or give data.val."
        )
    split = _without_leaks(own, history, notes)
    if not split:
        inherited = {t.name: (StoredSelection(t, tokenizer), t.division) for t in history.hold_out}
        split = _without_leaks(inherited, history, notes)
    if not split:
        raise UserError(
            "Nothing can be held out for validation: the model has been trained on this text, or "
            "will be.\nGive other text as data.val, or set data.val_fraction to 0."
        )
    if lacking := [name for name in corpora if name not in split]:
        notes.append(
            f"The model has been trained on what {', '.join(lacking)} could hold out, so "
            f"validation uses the hold-out of {', '.join(split)}."
        )
    return _with_stored_copies(split)


def later_validation_texts(
    history: History, corpora: Mapping[str, Corpus], notes: list[str]
) -> tuple[dict[str, EvalText], list[HeldOutText]]:
    """Return the conversations that later stages hold out, and their stored copies."""
    split = _without_leaks(_own_hold_outs(history, corpora), history, notes)
    if lacking := [name for name in corpora if name not in split]:
        notes.append(
            f"{', '.join(lacking)} has no conversation to hold out that is new to the model, so "
            "it gets no answer loss."
        )
    return _with_stored_copies(split)


def _own_hold_outs(
    history: History, corpora: Mapping[str, Corpus]
) -> dict[str, tuple[EvalText, int]]:
    own: dict[str, tuple[EvalText, int]] = {}
    for name, corpus in corpora.items():
        division = history.divisions[corpus.fingerprint]
        if division.val and len(text := Selection(corpus, **division.val)) > 1:
            own[name] = text, division.number
    return own


def _with_stored_copies(
    split: Mapping[str, tuple[EvalText, int]],
) -> tuple[dict[str, EvalText], list[HeldOutText]]:
    is_small = sum(len(text) for text, _ in split.values()) <= _MOST_KEPT_TOKENS
    kept = [HeldOutText.of(name, *entry) for name, entry in split.items() if is_small]
    return {name: text for name, (text, _) in split.items()}, kept


def _without_leaks(
    texts: Mapping[str, tuple[EvalText, int]], history: History, notes: list[str]
) -> dict[str, tuple[EvalText, int]]:
    """Leave out the documents that another source has brought into training."""
    divisions = history.divisions.values()
    if len({division.number for division in divisions}) < 2:
        return dict(texts)
    samples = [division.sample for division in divisions]
    overlaps = find_overlap({name: text for name, (text, _) in texts.items()}, samples)
    clean = dict(texts)
    for name, (text, number) in texts.items():
        if stored := history.hold_out_of_format_2(name, number):
            if stored.fingerprint != text.fingerprint:
                clean[name] = StoredSelection(stored, text.tokenizer), number
            continue
        if not overlaps[name].share:
            continue
        # Where a source repeats itself, another that does so too changes nothing.
        own = [division.sample for division in divisions if division.number == number]
        is_leak = overlaps[name].mask(len(text))
        is_leak &= ~find_overlap({name: text}, own)[name].mask(len(text))
        every = HeldOutText.of(name, text, number)
        spans = every.spans(text.read(0, len(text)), text.tokenizer)
        kept = [bool(is_leak[start:stop].mean() < 0.5) for start, stop in spans]
        if not any(kept):
            del clean[name]
        elif not all(kept):
            clean[name] = StoredSelection(every.only(kept, text.tokenizer), text.tokenizer), number
            notes.append(
                f"{kept.count(False)} of the {len(kept)} documents held out of {name} are in the "
                "training text of another source, so validation leaves them out."
            )
    return clean
