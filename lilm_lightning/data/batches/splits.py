"""The selections that make up training, validation and test, and their summaries."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from lilm_lightning.data import token_cache
from lilm_lightning.data.batches.holdout import HoldOut, after_eot, divide, merged, surely_within
from lilm_lightning.data.batches.selection import Selection
from lilm_lightning.data.read.source import Source, without_credentials
from lilm_lightning.data.tokens.preparation import prepare_corpus
from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError

Split = dict[str, Selection]


@dataclass(frozen=True)
class SourceSummary:
    """What one source gives to one split. `tokens` counts end-of-text tokens too."""

    split: str
    name: str
    documents: int | None
    tokens: int
    text_bytes: int | None


def whole_split(sources: dict[str, Source], role: str, tokenizer: Tokenizer) -> Split:
    split = {}
    for name, source in sources.items():
        corpus = prepare_corpus(name, source, role, tokenizer)
        ranges = [(0, len(corpus.stream))]
        ranges = ranges if role == "train" else after_eot(corpus, ranges)
        split[name] = Selection(corpus, ranges, corpus.documents, corpus.size)
        if len(split[name]) < 2:
            raise UserError(f"data.{role}: {source.shown} gives no tokens to predict.")
    return split


def divided_splits(
    sources: dict[str, Source], hold_out: HoldOut, tokenizer: Tokenizer
) -> dict[str, Split]:
    """The training sources, divided into the "train" and "val" splits."""
    corpora = {name: prepare_corpus(name, s, "train", tokenizer) for name, s in sources.items()}
    caps = [source.max_tokens if tokenizer.trained else None for source in sources.values()]

    def make() -> list[dict[str, dict[str, Any]]]:
        held = merged(
            hold_out.choose(surely_within(corpus.indexes(), cap), corpus.is_text)
            for corpus, cap in zip(corpora.values(), caps, strict=True)
        )
        return [divide(corpus, held) for corpus in corpora.values()]

    key = token_cache.digest([corpus.key for corpus in corpora.values()], caps, vars(hold_out))
    sides = token_cache.cached(token_cache.cache_root() / "holdouts" / f"{key}.json", make)
    splits = {
        role: {
            name: Selection(corpus, **side[role])
            for (name, corpus), side in zip(corpora.items(), sides, strict=True)
        }
        for role in ("train", "val")
    }
    for name, selection in splits["val"].items():
        if len(selection) < 2:
            raise UserError(
                f"data.train: {sources[name].shown} is too short to hold any of it out. "
                "Add text, raise data.val_fraction, or give data.val."
            )
    return splits


def refuse_overlap(train: Split, role: str, other: Split) -> None:
    """Catch a folder or glob that takes in an evaluation file. Naming it twice is deliberate."""
    for training, evaluation in product(train.values(), other.values()):
        ours, theirs = training.corpus.inputs, evaluation.corpus.inputs
        if ours != theirs and (shared := ours & theirs):
            raise UserError(
                f"{without_credentials(min(shared))} is part of both data.train and data.{role}. "
                "Move it, or narrow the source with a glob."
            )
