"""A run's tokenizer, and the chat template that it gains if the run meets conversations."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lilm_lightning.data.batches.holdout import HoldOut
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.bpe import requested_size, train_bpe
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.data.tokens.preparation import holds_conversations, writing_cache
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from lilm_lightning.errors import UserError


class TokenizerSetting:
    def __init__(self, name: str) -> None:
        self._name = os.fspath(name)
        self._bpe_size = requested_size(self._name)

    def load(self, train: Iterable[Source], hold_out: HoldOut | None) -> Tokenizer:
        with writing_cache():
            if self._bpe_size:
                return train_bpe(self._bpe_size, list(train), hold_out)
            return ByteTokenizer() if self._name == "bytes" else load_pretrained(self._name)


class Chat(NamedTuple):
    tokenizer: Tokenizer
    #: The steps before the first conversation. None if there is none.
    start: int | None


def chat_for(
    first: Tokenizer, template: str | None, sources: Iterable[tuple[int, str, Source]]
) -> Chat:
    """Each source comes after the steps before it and its split, the earliest first."""
    start = next((step for step, split, source in sources if _is_chat(source, split)), None)
    if start is None and not template:
        return Chat(first, None)
    chat = for_chat(first, template)
    # Labelled ids take a template too, but can hold no token that it would add.
    return Chat(first if start is None and chat.vocab_size > first.vocab_size else chat, start)


def _is_chat(source: Source, split: str) -> bool:
    # A source that cannot be read is reported by the command that needs it.
    with suppress(UserError, OSError):
        return holds_conversations(source, split)
    return False


def is_here(source: Source) -> bool:
    # A Hub name is `owner/name`, where there is no folder `owner`.
    first, *rest = Path(source.path).expanduser().parts or ["."]
    return "://" not in source.path and (len(rest) != 1 or Path(first).exists())
