"""A run's tokenizer, and the chat template that it gains if the run meets conversations."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from lilm_lightning.data.batches.holdout import HoldOut
from lilm_lightning.data.batches.timeline import Timeline
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.token_cache import writing_cache
from lilm_lightning.data.tokens.bpe import train_bpe
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.data.tokens.preparation import holds_conversations
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, Tokenizer, requested_size
from lilm_lightning.errors import UserError


class _Chat(NamedTuple):
    tokenizer: Tokenizer
    start: int | None


class TokenizerChoice:
    """Nothing is loaded, trained or looked into until it is asked for."""

    def __init__(
        self,
        name: str,
        template: str | None,
        timeline: Timeline,
        scored: dict[str, dict[str, Source]],
        hold_out: HoldOut | None,
    ) -> None:
        self._name = os.fspath(name)
        self._bpe_size = requested_size(self._name)
        self.template = template and os.fspath(template)
        self._timeline, self._scored, self._hold_out = timeline, scored, hold_out
        self._splits: Collection[str] = ("train", *scored)
        self._asks_servers = True
        self._first: Tokenizer | None = None
        self._chat: _Chat | None = None

    @property
    def first(self) -> Tokenizer:
        """As it is before this run adds a chat template."""
        if self._first is None:
            with writing_cache():
                self._first = self._load()
        return self._first

    @property
    def last(self) -> Tokenizer:
        """With a chat template and its control tokens, if any source holds conversations."""
        return self._for_chat().tokenizer

    @property
    def chat_start(self) -> int | None:
        """The steps before the first conversation, which go without that template."""
        return self._for_chat().start

    def at(self, step: int) -> Tokenizer:
        """That of a model which has taken so many steps."""
        is_before_chat = self.chat_start and step <= self.chat_start
        return self.first if is_before_chat else self.last

    def use_first(self, tokenizer: Tokenizer) -> None:
        self._first, self._chat = tokenizer, None

    def use_timeline(self, timeline: Timeline) -> None:
        self._timeline, self._chat = timeline, None

    def look_only_in(self, splits: Collection[str]) -> None:
        """For conversations: in these splits if any are given, and until `ask_servers`, here."""
        self._splits, self._asks_servers, self._chat = splits or self._splits, False, None

    def ask_servers(self) -> None:
        """Before a model is built to be used: remote conversations may add to its vocabulary."""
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
            if start is not None or self.template:
                tokenizer = for_chat(first, self.template)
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


def is_here(source: Source) -> bool:
    return source.is_local
