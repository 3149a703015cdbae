"""Decode the tokens that a model writes one by one.

`tokenizers.decoders.DecodeStream` would not do: with byte fallback it raises an error at a stray
byte, which a small model often writes.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from lilm_lightning.errors import UserError

DEFAULT_NEW_TOKENS = 256
# What the first bytes of a character decode as.
_INCOMPLETE = "\ufffd"
_LONGEST_CHARACTER = 4
_MOST_PENDING = 32


class _Tokenizer(Protocol):
    """What is needed of `Tokenizer`, which a served model has to do without."""

    @property
    def stop_ids(self) -> Sequence[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Continuation:
    """The text after a prompt. It grows by whole characters, and each token costs the same.

    A token's text depends on its neighbours: it may hold part of a character, and many
    tokenizers drop the space that a text starts with. So new tokens are decoded behind the last
    ones that gave text.

    Attributes:
        ids: The prompt and the tokens so far.
        left: How many more tokens it takes. Up to `free` do not count while there is no text.
        has_ended: Whether it came to a stop token, or to one of the texts `stops`.
    """

    def __init__(
        self,
        tokenizer: _Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        limit: int = sys.maxsize,
        free: int = 0,
    ) -> None:
        self.ids, self.left, self._free = list(prompt), limit, free
        self.text = self._written = ""
        self.has_ended = False
        self._tokenizer, self._decode = tokenizer, tokenizer.decode
        self._stop_ids = tokenizer.stop_ids
        self._stops = [stop for stop in stops if stop]
        self._behind = list(prompt)
        self._pending: list[int] = []
        # How many characters of the pending tokens are in `_written` already.
        self._taken = 0

    @property
    def is_open(self) -> bool:
        return self.left > 0 and not self.has_ended

    @property
    def room(self) -> int:
        """The most tokens that it may still take."""
        return self.left + (0 if self.text else self._free) if self.is_open else 0

    def extend(self, tokens: Iterable[int]) -> str:
        """Take tokens for as long as it is open, and return the text so far."""
        for token in tokens:
            self.add(token)
        return self.text

    def pieces(self, steps: Iterable[object]) -> Iterator[str]:
        """Run steps that add tokens to it, and yield the text that they add."""
        known = len(self.text)
        for _ in steps:
            if new := self.text[known:]:
                known = len(self.text)
                yield new

    def add(self, token: int) -> None:
        if not self.is_open:
            return
        self.ids.append(token)
        self.has_ended = token in self._stop_ids
        if self.has_ended:
            self._append("")  # `_shown` may have waited for the end.
        # Twice, since a lone space decodes as nothing too. A hidden token never has text.
        elif self._decode([token, token]):
            self._read(token)
        if self._free and not self.text:
            self._free -= 1
        else:
            self.left -= 1

    def _read(self, token: int) -> None:
        self._pending.append(token)
        decoded = self._pending_text()
        whole = decoded.rstrip(_INCOMPLETE)
        if whole == decoded:
            self._append(decoded[self._taken :])
            self._behind, self._pending, self._taken = self._pending, [], 0
        elif len(self._pending) <= _MOST_PENDING:
            self._append(whole[self._taken :])
            self._taken = max(self._taken, len(whole))
        else:
            self._append(decoded[self._taken : -1])
            self._behind, self._pending = [], self._pending[-_LONGEST_CHARACTER:]
            self._taken = len(self._pending_text()) - 1

    def _pending_text(self) -> str:
        before, after = self._decode(self._behind), self._decode(self._behind + self._pending)
        # With byte fallback, one incomplete character garbles the whole ones in front of it.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _append(self, text: str) -> None:
        known = len(self.text)
        self._written += text
        self.text = self._shown()
        found = (self.text.find(stop, max(known - len(stop), 0)) for stop in self._stops)
        if ends := [index for index in found if index >= 0]:
            self.text, self.has_ended = self.text[: min(ends)], True

    def _shown(self) -> str:
        return self._written


def token_limit(prompt: Sequence[int], max_new_tokens: int | None, max_seq_len: int) -> int:
    """Return how many tokens to add to a prompt. By default that is 256, or as many as fit."""
    if max_new_tokens is not None and max_new_tokens < 1:
        raise UserError(f"max_new_tokens is {max_new_tokens}, but must be at least 1.")
    room = max(max_seq_len + 1 - len(prompt), 0)  # The last new token takes no position.
    if (max_new_tokens or 1) > room:
        raise UserError(
            f"The model's max_seq_len is {max_seq_len}, so the prompt's {len(prompt)} tokens leave "
            f"room for {room} new ones.\nShorten the prompt"
            f"{', or lower max_new_tokens' if room else ''}."
        )
    return max_new_tokens or min(DEFAULT_NEW_TOKENS, room)


def require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("The text is not valid UTF-8. Convert it, with iconv for one.") from None
