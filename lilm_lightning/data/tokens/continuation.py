"""Decode the tokens that a model writes one by one.

`tokenizers.decoders.DecodeStream` would not do: with byte fallback it raises an error at a stray
byte, which a small model often writes.
"""

from collections.abc import Sequence
from typing import Protocol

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
    """

    def __init__(
        self, tokenizer: _Tokenizer, prompt: Sequence[int], stops: Sequence[str] = ()
    ) -> None:
        self.text = ""
        self.has_ended = False
        self._decode = tokenizer.decode
        self._stop_ids = tokenizer.stop_ids
        self._stops = [stop for stop in stops if stop]
        self._behind = list(prompt)
        self._pending: list[int] = []
        # How many characters of the pending tokens are in `text` already.
        self._taken = 0

    def add(self, token: int) -> None:
        self.has_ended |= token in self._stop_ids
        # Twice, since a lone space decodes as nothing too. A control token never has text.
        if self.has_ended or not self._decode([token, token]):
            return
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
        self.text += text
        found = (self.text.find(stop, max(known - len(stop), 0)) for stop in self._stops)
        if ends := [index for index in found if index >= 0]:
            self.text, self.has_ended = self.text[: min(ends)], True
