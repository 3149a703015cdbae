"""Choose the automatic validation set, so that no model is scored on text that it has read.

Documents are held out by their hashes and UTF-8 sizes. Copies of a document thus fall on one side,
and every tokenizer is scored on the same text. A corpus is split once, and its split is stored in
the history for good.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from lilm_lightning.data import token_cache
from lilm_lightning.data.batches.history import History, TrainValSplit
from lilm_lightning.data.batches.selection import (
    EvalText,
    HeldOutText,
    Selection,
    StoredSelection,
    train_val_ranges,
)
from lilm_lightning.data.batches.sketch import Sketch, TrainedText, scored_blocks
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
        unseen: Callable[[Held, float], Held] = lambda candidates, _: candidates,
        prompts: Container[int] | None = None,
    ) -> Held:
        """Choose whole documents in hash order, or if they are too large, the tail of one.

        `unseen` picks the candidates that no ancestor has trained on, up to a total size. `prompts`
        is given for conversations, and has those with nothing to score. Conversations give no tail,
        and so a few of them may give about half.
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
        found.update(index[~has_targets, DOCUMENT].tolist())
    return found


def split_corpora(
    history: History,
    first: Iterable[tuple[Corpus, int | None]],
    later: Iterable[Corpus],
    hold_out: HoldOut | None,
    checks_leaks: bool,
) -> History:
    """Split the corpora that are new to a history.

    Only those of the first stage give text to hold out, each within its cap, so that no stage
    depends on those after it. Later ones give conversations, which those before them have not
    been trained on. What was ever held out is left out of every new corpus.
    """
    new = [(corpus, cap) for corpus, cap in first if corpus.fingerprint not in history.divisions]
    before: Held = {document: (start, stop) for document, start, stop in history.held}
    chosen = _choose(history, before, new, hold_out) if hold_out and new else {}
    held = merged([before, chosen])
    # The tail of a document is the same text only in the same corpus.
    scored = merged([{key: span for key, span in before.items() if not span[0]}, chosen])
    divisions = dict(history.divisions)
    for corpus, is_first in [*((corpus, True) for corpus, _ in new), *((c, False) for c in later)]:
        if corpus.fingerprint not in divisions:
            if hold_out and corpus.is_conversations and not is_first:
                so_far = replace(history, divisions=divisions)
                chosen = _choose(so_far, held, [(corpus, None)], hold_out)
                held, scored = merged([held, chosen]), merged([scored, chosen])
            train = _cached_ranges(corpus, held)["train"]
            is_scored = hold_out and (is_first or corpus.is_conversations)
            val = _cached_ranges(corpus, scored)["val"] if is_scored else None
            sketch = Sketch.of(Selection(corpus, **train), held)
            divisions[corpus.fingerprint] = TrainValSplit(
                train, val, len(divisions) if checks_leaks else 0, sketch
            )
    return replace(history, divisions=divisions, held=[[key, *span] for key, span in held.items()])


def _choose(
    history: History, before: Held, new: list[tuple[Corpus, int | None]], hold_out: HoldOut
) -> Held:
    sketches = [division.sketch for division in history.divisions.values()]

    def choose(corpus: Corpus, cap: int | None) -> Held:
        indexes = within_max_tokens(corpus.indexes(), cap)
        if corpus.is_conversations:
            new = partial(TrainedText(sketches, corpus.tokenizer).new_conversations, corpus)
            return hold_out.choose(
                indexes, corpus.is_templated, lambda held, _: new(held), _without_targets(corpus)
            )
        if not sketches:
            return hold_out.choose(indexes, corpus.is_text)
        unseen = partial(TrainedText(sketches, corpus.tokenizer).unseen, corpus, before)
        return hold_out.choose(indexes, corpus.is_text, unseen)

    ancestors = [[key, division.train] for key, division in history.divisions.items()]
    key = token_cache.digest([(_key(c), cap) for c, cap in new], vars(hold_out), ancestors)
    path = token_cache.cache_root() / "holdouts" / f"{key}.json"
    record = token_cache.cached(path, lambda: {"held": [*merged(choose(*n) for n in new).items()]})
    return {document: (start, stop) for document, (start, stop) in record["held"]}


def _key(corpus: Corpus) -> str:
    return f"{corpus.key} packed" if corpus.is_conversations else corpus.key


def _cached_ranges(corpus: Corpus, held: Held) -> dict[str, dict[str, Any]]:
    key = token_cache.digest(_key(corpus), sorted(held.items()))
    path = token_cache.cache_root() / "holdouts" / f"{key}.json"
    sides: dict[str, dict[str, Any]] = token_cache.cached(
        path, partial(train_val_ranges, corpus, held)
    )
    return sides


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
    clean = {}
    for name, (text, number) in texts.items():
        divisions, tokenizer = history.divisions.values(), text.tokenizer
        if not (others := [d.sketch for d in divisions if d.number != number]):
            clean[name] = text, number
            continue
        trained = TrainedText(others, tokenizer)
        own = TrainedText((d.sketch for d in divisions if d.number == number), tokenizer)
        overall, repeats = trained.share(scored_blocks(text)) or 0, trained.repeats(text)
        # Where a source repeats itself throughout, no hold-out could be unlike its training text.
        has_passages = overall and (own.share(scored_blocks(text)) or 0) <= 0.5
        if not (has_passages or any(repeats)):
            clean[name] = text, number
            continue
        every = HeldOutText.of(name, text, number)
        ids = np.concatenate(list(scored_blocks(text)))
        shares = [trained.share([ids[a:b]], fewest=3) for a, b in every.spans(ids, tokenizer)]
        kept = [
            not (is_repeat or (has_passages and (overall if share is None else share) >= 0.5))
            for share, is_repeat in zip_longest(shares, repeats)
        ]
        if all(kept):
            clean[name] = text, number
        elif any(kept):
            clean[name] = StoredSelection(every.only(kept, tokenizer), tokenizer), number
            notes.append(
                f"{kept.count(False)} of the {len(kept)} documents held out of {name} are in the "
                "training text of another source, so validation leaves them out."
            )
    return clean
