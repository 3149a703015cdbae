"""Prepare what a run reads: its tokenizer, its corpora and their splits.

Nothing is loaded, trained or tokenized until it is first asked for, so that a command touches only
the sources that it needs.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from lilm_lightning.data.batches import holdout
from lilm_lightning.data.batches.conversation_rows import Packing
from lilm_lightning.data.batches.history import History
from lilm_lightning.data.batches.holdout import HoldOut
from lilm_lightning.data.batches.loaders import rows_of
from lilm_lightning.data.batches.overlap import find_overlap, refuse_copy
from lilm_lightning.data.batches.selection import (
    EvalText,
    HeldOutText,
    Selection,
    StoredSelection,
    select_all,
)
from lilm_lightning.data.batches.timeline import Stage, Timeline
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.token_cache import digest, writing_cache
from lilm_lightning.data.tokens.bpe import train_bpe
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.data.tokens.corpus import Corpus
from lilm_lightning.data.tokens.preparation import holds_conversations, prepare_corpus
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, Tokenizer, requested_size
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import is_redacted, redact

#: Of the automatic hold-out. Less is only recorded.
_NOTABLE_OVERLAP = 0.01
_FIND_ANSWERS = "To read answers, set `form: prompt-completion`, with `column` for the answer."


class CorpusChanged(UserError):
    """A source gives other tokens than it gave the run that is resumed."""

    def __init__(self, split: str, source: Source, hint: str = "") -> None:
        problem = f"The corpus has changed since the checkpoint was saved: {source.shown}"
        fix = "Restore the files, or put the new text under a new path to start a new run."
        super().__init__(f"{problem} (data.{split}).\n{fix}\n{hint}".rstrip())


class _Chat(NamedTuple):
    tokenizer: Tokenizer
    start: int | None


class TokenizerChoice:
    """A run's tokenizer, and the chat template that it gains if the run meets conversations."""

    def __init__(
        self,
        name: str,
        template: str | None,
        arguments: dict[str, Any] | None,
        timeline: Timeline,
        scored: dict[str, dict[str, Source]],
        hold_out: HoldOut | None,
    ) -> None:
        self._name = os.fspath(name)
        self._bpe_size = requested_size(self._name)
        self.template = template and os.fspath(template)
        self._arguments = arguments
        self._timeline, self._scored, self._hold_out = timeline, scored, hold_out
        self._splits: Collection[str] = ("train", *scored)
        self._asks_servers = True
        self._first: Tokenizer | None = None
        self._chat: _Chat | None = None

    @property
    def first(self) -> Tokenizer:
        """The tokenizer before this run adds a chat template."""
        if self._first is None:
            with writing_cache():
                self._first = self._load()
        return self._first

    @property
    def last(self) -> Tokenizer:
        """The tokenizer with a chat template, if any source holds conversations."""
        return self._for_chat().tokenizer

    @property
    def chat_start(self) -> int | None:
        """The number of steps before the first conversation, or None if there is none."""
        return self._for_chat().start

    def at(self, step: int) -> Tokenizer:
        """Return the tokenizer of a model that has taken so many steps."""
        is_before_chat = self.chat_start and step <= self.chat_start
        return self.first if is_before_chat else self.last

    def use_first(self, tokenizer: Tokenizer) -> None:
        self._first, self._chat = tokenizer, None

    def use_timeline(self, timeline: Timeline) -> None:
        self._timeline, self._chat = timeline, None

    def look_only_in(self, splits: Collection[str]) -> None:
        """Look for conversations only in these splits, and until `ask_servers` only locally."""
        self._splits, self._asks_servers, self._chat = splits or self._splits, False, None

    def ask_servers(self) -> None:
        """Look in remote sources too, since their conversations may add to the vocabulary."""
        if not self._asks_servers:
            self._asks_servers, self._chat = True, None

    def _load(self) -> Tokenizer:
        if self._bpe_size:
            train = list(self._timeline.stages[0].train.values())
            return train_bpe(self._bpe_size, train, self._hold_out)
        return ByteTokenizer() if self._name == "bytes" else load_pretrained(self._name)

    def _for_chat(self) -> _Chat:
        if self._chat is None:
            tokenizer = first = self.first
            start = next(self._steps_before_conversations(), None)
            if start is not None or self.template or self._arguments:
                tokenizer = for_chat(first, self.template, arguments=self._arguments)
            # Labelled ids take a template too, but can hold no token that it would add.
            is_too_large = start is None and tokenizer.vocab_size > first.vocab_size
            self._chat = _Chat(first if is_too_large else tokenizer, start)
        return self._chat

    def _steps_before_conversations(self) -> Iterator[int]:
        groups = [(0, split, self._scored[split]) for split in self._splits if split != "train"]
        if "train" in self._splits:
            groups += [(stage.start, "train", stage.train) for stage in self._timeline.stages]
        for step, split, sources in groups:
            for source in sources.values():
                if (self._asks_servers or source.is_local) and _is_chat(source, split):
                    yield step


def _is_chat(source: Source, split: str) -> bool:
    # A source that cannot be read is reported by the command that needs it.
    with suppress(UserError, OSError):
        return holds_conversations(source, split)
    return False


class PreparedData:
    """The corpora of a run and their splits.

    The training sources of the first stage give the hold-out.
    """

    def __init__(
        self,
        sources: dict[str, dict[str, Source]],
        stages: Sequence[Stage],
        hold_out: HoldOut | None,
        tokenizer: Tokenizer,
        inherited: History,
    ) -> None:
        self._sources, self._first, self._hold_out = sources, list(stages[0].train), hold_out
        #: The training sources that come with or after an objective that reads pairs or prompts.
        self._by_prompt = _sources_split_by_prompt(stages, inherited)
        self._takes_prompts = any(stage.reads == "prompts" for stage in stages)
        self._tokenizer, self._inherited = tokenizer, inherited
        self._corpora: dict[tuple[str, str], Corpus] = {}
        self._kept: list[HeldOutText] = inherited.hold_out
        self._kept_later: list[HeldOutText] = []
        self._histories: dict[tuple[str, ...], History] = {}
        #: Those that have been asked for.
        self.splits: dict[str, dict[str, EvalText]] = {}
        #: For those that are scored, the share of each source that was trained on, where known.
        self.overlaps: dict[str, dict[str, float]] = {}
        self.notes: list[str] = []
        #: Whether validation text is checked against the training text of other sources.
        self.checks_leaks = True
        self.prepare_corpus = prepare_corpus

    def corpus(self, split: str, name: str) -> Corpus:
        if (split, name) not in self._corpora:
            source = self._sources[split][name]
            expected = self._expected(split, name)
            corpus = self.prepare_corpus(name, source, split, self._tokenizer, expected, self.notes)
            if expected not in (None, corpus.fingerprint):
                raise CorpusChanged(split, source)
            self._corpora[split, name] = corpus
        return self._corpora[split, name]

    def _expected(self, split: str, name: str) -> str | None:
        """Return the fingerprint that this source's setting gave an earlier run."""
        settings = (self._setting(split, name, is_chat) for is_chat in (False, True))
        return next(filter(None, map(self._inherited.corpora.get, settings)), None)

    def _setting(self, split: str, name: str, is_chat: bool) -> str:
        source = self._sources[split][name]
        # Only their names tell apart URLs that differ in a secret.
        label = name if is_redacted(source.shown) else None
        options = vars(replace(source, path=source.shown, name=label, weight=None))
        if is_chat and (template := self._tokenizer.chat):
            options["chat_template"] = template.portable
            options["chat_template_kwargs"] = template.arguments or None
        return digest(split, {key: value for key, value in options.items() if value is not None})

    @property
    def history(self) -> History:
        """The inherited history, with a `TrainValSplit` for every training source."""
        return self._history_with(self._sources["train"])

    def _history_with(self, names: Collection[str]) -> History:
        sources, is_trained = self._sources["train"], self._tokenizer.trained
        corpora = {name: self.corpus("train", name) for name in sources if name in names}
        first = [(corpora[n], sources[n].max_tokens if is_trained else None) for n in self._first]
        if (key := tuple(corpora)) not in self._histories:
            with writing_cache():
                by_prompt = [
                    corpus
                    for name, corpus in corpora.items()
                    if name in self._by_prompt and corpus.is_conversations
                    if corpus.fingerprint not in self._inherited.divisions
                ]
                arguments = first, corpora.values(), self._hold_out, self.checks_leaks, by_prompt
                ancestors = self._ancestors_conversations if by_prompt else []
                self._histories[key] = holdout.split_corpora(self._inherited, *arguments, ancestors)
        return self._histories[key]

    @cached_property
    def _ancestors_conversations(self) -> list[Corpus]:
        """The conversations that the first weights have read, which only their files can tell."""
        history, corpora = self._inherited, []
        wanted = [key for key, split in history.divisions.items() if split.train.get("is_packed")]
        for fingerprint in filter(history.sources.get, wanted):
            with suppress(UserError, OSError):
                source = Source(**history.sources[fingerprint])
                corpus = self.prepare_corpus("", source, "train", self._tokenizer, fingerprint)
                if corpus.fingerprint == fingerprint:
                    corpora.append(corpus)
        if len(corpora) < len(wanted):
            self.notes.append(
                "warning: the conversations that the first weights have read are not at hand, so "
                "the hold-out may have prompts of theirs. Start from the run with its files in "
                "place, or give new prompts as data.val."
            )
        return corpora

    @cached_property
    def train(self) -> dict[str, Selection]:
        corpora = {name: self.corpus("train", name) for name in self._sources["train"]}
        divisions = self.history.divisions
        train = {n: Selection(c, **divisions[c.fingerprint].train) for n, c in corpora.items()}
        self.splits["train"] = dict(train)
        return train

    def was_split_before(self, name: str) -> bool:
        return self.corpus("train", name).fingerprint in self._inherited.divisions

    def mixture(self, stage: Stage) -> list[tuple[str, float | None]]:
        """List the fingerprint and the weight of each of a stage's sources, and its pools."""
        each = [(self.corpus("train", n).fingerprint, s.weight) for n, s in stage.train.items()]
        return [*each, *((f"pool {pool.places}", pool.weight) for pool in stage.pools)]

    def windows(self, stage: Stage) -> dict[str, tuple[str, int]]:
        """Return the content key and the number of windows of each source of a stage."""
        windows, copies = {}, Counter[str]()
        for name, source in stage.train.items():
            text, content = self.train[name], self.train[name].corpus.fingerprint
            key = f"{content}/{copies[content]}"
            if stage.reads != "tokens":  # Those are other rows, with their own place to read on.
                key += f"/{stage.reads}"
            windows[name] = key, _count_windows(text, source, stage)
            copies[content] += 1
        return windows

    def packings(self, stage: Stage) -> dict[str, Packing]:
        """Return how each of a stage's sources of conversations fills its rows."""
        packings = {}
        for name in stage.train:
            text = self.train[name]
            # `validate` has no objective to read those with.
            is_unread = stage.reads == "tokens" and text.corpus.kind in ("pairs", "prompts")
            if text.is_packed and not is_unread:
                packings[name] = rows_of(stage.reads, text, stage.seq_len).packing
        return packings

    def split(self, split: str) -> dict[str, EvalText]:
        if split == "train":
            return dict(self.train)
        if split not in self.splits and split == "val" and self._hold_out:
            corpora = {name: self.train[name].corpus for name in self._first}
            text, self._kept = holdout.validation_texts(
                self.history, corpora, self._tokenizer, self.notes
            )
            self._add_scored(split, text)
        elif split not in self.splits:
            self._add_scored(split, self._given(split))
        return self.splits[split]

    @cached_property
    def later_hold_out(self) -> dict[str, EvalText]:
        """The conversations that the stages after the first hold out, by their source."""
        if not self._hold_out:
            return {}
        known = {self.train[name].corpus.fingerprint for name in self._first}
        corpora = {}
        for name, text in self.train.items():
            if text.is_packed and text.corpus.fingerprint not in known:
                corpora[name] = text.corpus
                known.add(text.corpus.fingerprint)
        texts, self._kept_later = holdout.later_validation_texts(self.history, corpora, self.notes)
        self._add_scored("answers", texts)
        return texts

    @cached_property
    def carried_later_hold_out(self) -> dict[str, EvalText]:
        """The later stages' hold-out as a checkpoint stores it, which `validate` scores."""
        if not (self._hold_out and all(map(self.was_split_before, self._first))):
            return {}
        kept = (text for text in self._inherited.later_hold_out if text.name not in self._first)
        texts: dict[str, EvalText] = {t.name: StoredSelection(t, self._tokenizer) for t in kept}
        self._add_scored("answers", texts)
        return texts

    def _given(self, split: str) -> dict[str, EvalText]:
        """Select the text of data.val or data.test, and refuse a copy of data.train."""
        texts = {name: select_all(self.corpus(split, name)) for name in self._sources[split]}
        if empty := next((name for name, text in texts.items() if len(text) < 2), None):
            raise UserError(f"{self._describe(split, empty)} gives no tokens to predict.")
        for name, text in texts.items():
            is_meant = self._takes_prompts or self._sources[split][name].form
            if text.corpus.kind == "prompts" and not (is_meant or self._expected(split, name)):
                raise UserError(
                    f"{self._describe(split, name)} has prompts without answers.\n"
                    f"If that is meant, set the source's `form: prompts`. {_FIND_ANSWERS}"
                )
        if "train" not in self.splits or not self.checks_leaks:
            return dict(texts)
        train, divisions = [text.corpus for text in self.train.values()], self.history.divisions
        samples = {corpus.fingerprint: divisions[corpus.fingerprint].sample for corpus in train}
        overlaps = find_overlap(texts, list(samples.values()))
        first = [self.train[name].corpus.inputs for name in self._first]
        was_trained = all(map(self.was_split_before, self.train))
        for name, text in texts.items():
            # Naming one source twice is deliberate, and a pair that a run has used was allowed.
            if not (text.corpus.inputs in first or (was_trained and self._expected(split, name))):
                refuse_copy(self._describe(split, name), text, train, overlaps[name].exact_share)
        return dict(texts)

    def _add_scored(self, split: str, texts: dict[str, EvalText]) -> None:
        """Add a split that is scored, with how much of it the model is trained on."""
        if not texts:
            return
        self.splits[split] = texts
        history = self.history if "train" in self.splits else self._inherited
        samples = [division.sample for division in history.divisions.values()]
        overlaps = find_overlap(texts, samples) if samples else {}
        # What is not found in the samples of a large token file may be in the rest of it.
        is_sure = not any(sample.is_partial for sample in samples)
        self.overlaps[split] = {n: o.share for n, o in overlaps.items() if o.share or is_sure}
        for name, overlap in overlaps.items():
            is_given = name in self._sources.get(split, ())
            if overlap.share > (0 if is_given else _NOTABLE_OVERLAP):
                count = f"{overlap.documents:,} of its {texts[name].documents or 1:,} documents"
                self.notes.append(
                    f"warning: {overlap.share:.1%} of {self._describe(split, name)} is trained on, "
                    f"as it is or in a near copy ({count}). New text would score worse."
                )

    def _describe(self, split: str, name: str) -> str:
        source = self._sources.get(split, {}).get(name)
        return f"data.{split}: {source.shown}" if source else f"the validation text of {name}"

    def record(self, begun: Collection[str]) -> History:
        """Return the history of a model that has been trained on these of the sources."""
        used = {
            (split, name): self.corpus(split, name)
            for split in ("train", "val")
            for name in self._sources[split]
            if split == "val" or name in begun
        }
        sources = {
            corpus.fingerprint: redact(vars(self._sources[split][name]))
            for (split, name), corpus in used.items()
            if split == "train"
        }
        return replace(
            self._history_with(begun),
            hold_out=self._kept,
            later_hold_out=[text for text in self._kept_later if text.name in begun],
            corpora={self._setting(*k, c.is_conversations): c.fingerprint for k, c in used.items()},
            sources=self._inherited.sources | sources,
        )


def _sources_split_by_prompt(stages: Sequence[Stage], inherited: History) -> set[str]:
    has_begun = any(segment.reads(0) != "tokens" for segment in inherited.segments)
    names, met = set[str](), set[str]()
    for stage in stages:
        has_begun = has_begun or stage.reads != "tokens"
        if has_begun:
            names |= stage.train.keys() - met
        met |= stage.train.keys()
    return names


def _require_fit_for_objective(text: Selection, stage: Stage, what: str) -> None:
    kind, objective = text.corpus.kind, stage.key("model.objective")
    if stage.reads == "pairs" and kind != "pairs":
        raise UserError(
            f"{what} is not read as pairs, which {objective} needs.\nIt must have the columns "
            "`chosen` and `rejected`. If others make a conversation, set its `form: pairs`."
        )
    if stage.reads == "prompts" and not text.is_packed:
        raise UserError(
            f"{what} is plain text, but {objective} needs prompts.\n"
            "Give conversations, or a table with a `prompt` column."
        )
    if stage.reads == "tokens" and kind in ("pairs", "prompts"):
        fitting = "DPO" if kind == "pairs" else "GRPO"
        raise UserError(
            f"{what} holds {kind}, which {objective} does not read.\n"
            f"Set that to {fitting}. {_FIND_ANSWERS}"
        )


def _count_windows(text: Selection, source: Source, stage: Stage) -> int:
    what = f"{stage.key('data.train')}: {source.shown}"
    _require_fit_for_objective(text, stage, what)
    if not text.is_packed:
        if len(text) <= stage.seq_len:
            raise UserError(
                f"{what} gives {len(text)} training tokens, but one window needs "
                f"{stage.seq_len + 1}. Add text or lower data.seq_len."
            )
        return (len(text) - 1) // stage.seq_len
    packing = rows_of(stage.reads, text, stage.seq_len).packing if len(text) else None
    if packing and packing.rows:
        return packing.rows
    if packing and packing.too_long:
        lack = "pair that fits" if stage.reads == "pairs" else "answer that starts"
        raise UserError(
            f"{what} has no {lack} within {stage.seq_len:,} tokens.\nRaise "
            f"{stage.key('data.seq_len')}. At {packing.longest:,}, every {packing.unit} is whole."
        )
    raise UserError(
        f"{what} has no answer to train on beside those that are held out.\nAdd conversations."
    )
