"""Dividing the training sources so that nothing that a model has read is validated on."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from lilm_lightning.data import token_cache
from lilm_lightning.data.batches.history import Division, History
from lilm_lightning.data.batches.holdout import (
    HoldOut,
    after_eot,
    divide,
    merged,
    surely_within,
    unanswered,
)
from lilm_lightning.data.batches.selection import EvalText, HeldOutText, KeptSelection, Selection
from lilm_lightning.data.batches.sketch import Sketch, TrainedText, scored_blocks
from lilm_lightning.data.tokens.corpus import Corpus, Held
from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError

#: A checkpoint does not carry a larger hold-out.
_MOST_KEPT_TOKENS = 1 << 23


def whole(corpus: Corpus) -> Selection:
    """All of a corpus, to be scored."""
    ranges = after_eot(corpus, [(0, len(corpus.stream))])
    return Selection(corpus, ranges, corpus.documents, corpus.size, "", corpus.is_conversations)


def with_divisions(
    history: History,
    first: Iterable[tuple[Corpus, int | None]],
    later: Iterable[Corpus],
    hold_out: HoldOut | None,
    checks_leaks: bool,
) -> History:
    """Divide the corpora that are new to a history.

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
            train = _sides(corpus, held)["train"]
            is_scored = hold_out and (is_first or corpus.is_conversations)
            val = _sides(corpus, scored)["val"] if is_scored else None
            sketch = Sketch.of(Selection(corpus, **train), held)
            divisions[corpus.fingerprint] = Division(
                train, val, len(divisions) if checks_leaks else 0, sketch
            )
    return replace(history, divisions=divisions, held=[[key, *span] for key, span in held.items()])


def _choose(
    history: History, before: Held, new: list[tuple[Corpus, int | None]], hold_out: HoldOut
) -> Held:
    sketches = [division.sketch for division in history.divisions.values()]

    def choose(corpus: Corpus, cap: int | None) -> Held:
        indexes = surely_within(corpus.indexes(), cap)
        if corpus.is_conversations:
            new = partial(TrainedText(sketches, corpus.tokenizer).new_conversations, corpus)
            return hold_out.choose(
                indexes, corpus.is_templated, lambda held, _: new(held), unanswered(corpus)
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
    return corpus.key + " packed" * corpus.is_conversations


def _sides(corpus: Corpus, held: Held) -> dict[str, dict[str, Any]]:
    key = token_cache.digest(_key(corpus), sorted(held.items()))
    path = token_cache.cache_root() / "holdouts" / f"{key}.json"
    sides: dict[str, dict[str, Any]] = token_cache.cached(path, partial(divide, corpus, held))
    return sides


def held_out(
    history: History, corpora: Mapping[str, Corpus], tokenizer: Tokenizer, notes: list[str]
) -> tuple[dict[str, EvalText], list[HeldOutText]]:
    """The automatic validation text, and what a checkpoint keeps of it."""
    own = _own_hold_outs(history, corpora)
    if not history.segments and (name := next((n for n in corpora if n not in own), None)):
        raise UserError(
            f"data.train: {name} is too short to hold any of it out. "
            "Add text, raise data.val_fraction, or give data.val."
        )
    split = _untrained(own, history, notes)
    if not split:
        inherited = {t.name: (KeptSelection(t, tokenizer), t.division) for t in history.hold_out}
        split = _untrained(inherited, history, notes)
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
    return _with_kept(split)


def held_out_later(
    history: History, corpora: Mapping[str, Corpus], notes: list[str]
) -> tuple[dict[str, EvalText], list[HeldOutText]]:
    """The same for the conversations of later stages, which a run can do without."""
    split = _untrained(_own_hold_outs(history, corpora), history, notes)
    if lacking := [name for name in corpora if name not in split]:
        notes.append(
            f"{', '.join(lacking)} has no conversation to hold out that is new to the model, so "
            "it gets no answer loss."
        )
    return _with_kept(split)


def _own_hold_outs(
    history: History, corpora: Mapping[str, Corpus]
) -> dict[str, tuple[EvalText, int]]:
    own: dict[str, tuple[EvalText, int]] = {}
    for name, corpus in corpora.items():
        division = history.divisions[corpus.fingerprint]
        if division.val and len(text := Selection(corpus, **division.val)) > 1:
            own[name] = text, division.number
    return own


def _with_kept(
    split: Mapping[str, tuple[EvalText, int]],
) -> tuple[dict[str, EvalText], list[HeldOutText]]:
    is_small = sum(len(text) for text, _ in split.values()) <= _MOST_KEPT_TOKENS
    kept = [HeldOutText.of(name, *entry) for name, entry in split.items() if is_small]
    return {name: text for name, (text, _) in split.items()}, kept


def _untrained(
    texts: Mapping[str, tuple[EvalText, int]], history: History, notes: list[str]
) -> dict[str, tuple[EvalText, int]]:
    """Without the documents that another source has brought in, in another form."""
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
            clean[name] = KeptSelection(every.only(kept, tokenizer), tokenizer), number
            notes.append(
                f"{kept.count(False)} of the {len(kept)} documents held out of {name} are in the "
                "training text of another source, so validation leaves them out."
            )
    return clean
