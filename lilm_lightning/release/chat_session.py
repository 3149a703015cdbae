"""A conversation with a trained model, which reads only what is new at each turn."""

from collections.abc import Generator, Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from lilm_lightning.data.read.messages import Message
from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.data.tokens.continuation import Continuation
from lilm_lightning.errors import UserError
from lilm_lightning.model.cache import Cache
from lilm_lightning.model.layers import project
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release.generation import DEFAULT_NEW_TOKENS
from lilm_lightning.release.trained import TrainedModel

_DEFAULT_SAMPLING = Sampling()


class _Prefix(NamedTuple):
    """A cache, and the tokens that it has taken in."""

    ids: list[int]
    cache: Cache


class Chat:
    """A conversation. Each answer is what the model would say on reading `messages` anew.

    Attributes:
        messages: The turns that the model still sees, the system message first.
        forgotten: How many exchanges had to go, to make room for the last message.
        was_cut: Whether the last answer reached its limit before the model ended it.
    """

    def __init__(
        self,
        trained: TrainedModel,
        system: str | None = None,
        max_new_tokens: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
    ) -> None:
        tokenizer = trained.tokenizer
        if tokenizer.chat is None:
            raise UserError(
                "This model has not been trained on conversations, so it has no chat template.\n"
                "`lightning generate` continues a text with it, and docs/chat.md shows how to "
                "teach it to answer."
            )
        if max_new_tokens is not None and max_new_tokens < 1:
            raise UserError(f"max_new_tokens is {max_new_tokens}, but must be at least 1.")
        self._trained, self._sampling = trained, sampling
        self._encoder = encoder_of(tokenizer)
        self._control_ids = set(map(tokenizer.token_id, tokenizer.chat.control_tokens))
        self._max_new_tokens = max_new_tokens or DEFAULT_NEW_TOKENS
        self._system = [] if system is None else [_message("system", system)]
        self._generator = torch.Generator()
        self._generator.manual_seed(
            self._generator.seed() if sampling.seed is None else sampling.seed
        )
        self.forgotten, self.was_cut = 0, False
        self.clear()
        self._truncate([], _message("user", "?"))  # Now, rather than after the user has typed.

    def clear(self) -> None:
        """Start again from the system message."""
        self.messages: list[Message] = list(self._system)
        self._prefixes: list[_Prefix] = []

    def reply(self, text: str) -> str:
        return "".join(self.stream(text))

    def stream(self, text: str) -> Generator[str, None, None]:
        """Give the answer as it is written. If the caller stops early, the rest is never said."""
        earlier, question = self.messages[len(self._system) :], _message("user", text)
        kept, prompt = self._truncate(earlier, question)
        self.forgotten, self.was_cut = (len(earlier) - len(kept)) // 2, False
        answer = Continuation(self._trained.tokenizer, prompt)
        shown, lead = "", self._encoder.answer_lead
        try:
            for token in self._decode(prompt):
                answer.add(token)
                # Kept in the history, the template's own space would be doubled there.
                said = "" if lead.startswith(answer.text) else answer.text.removeprefix(lead)
                if new := said[len(shown) :]:
                    shown = said
                    yield new
                if answer.has_ended:
                    return
            self.was_cut = True
        finally:
            if shown or answer.has_ended or self.was_cut:
                self.messages = [*self._system, *kept, question, _message("assistant", shown)]

    def _truncate(
        self, earlier: list[Message], question: Message
    ) -> tuple[list[Message], list[int]]:
        """Give the latest exchanges that leave room for an answer, and the prompt with them."""
        window, limit = self._trained.seq_len, self._trained.model.config.max_seq_len
        room = window + 1 - min(self._max_new_tokens, window // 2)
        for start in range(0, len(earlier) + 1, 2):
            prompt = self._encoder.prompt([*self._system, *earlier[start:], question])
            if len(prompt) <= room:
                break
        if len(prompt) > limit:
            raise UserError(
                f"With the template{' and the system message' * bool(self._system)}, the message "
                f"has {len(prompt):,} tokens, and the model's max_seq_len is {limit:,}. Shorten it."
            )
        return earlier[start:], prompt

    def _decode(self, prompt: list[int]) -> Iterator[int]:
        # A convolution cannot be wound back. A template may rewrite an answer once it is history,
        # and a sampled text can be split in another way, so the state before it is kept as well.
        usable = [p for p in self._prefixes if p.ids == prompt[: min(len(p.ids), len(prompt) - 1)]]
        prefix = max(usable, key=lambda p: len(p.ids), default=_Prefix([], Cache()))
        # A prefix is listed only while no pass is changing it, as Ctrl-C can end one half-way.
        self._prefixes = []
        controls = (n for n, token in enumerate(prompt[:-1], 1) if token in self._control_ids)
        if (header := max(controls, default=0)) > len(prefix.ids):
            self._forward(prefix, prompt[len(prefix.ids) : header])
        before, new = deepcopy(prefix), prompt[len(prefix.ids) :]
        limit = self._trained.model.config.max_seq_len
        for _ in range(min(self._max_new_tokens, limit + 1 - len(prompt))):
            self._prefixes = [before]
            logits = self._forward(prefix, new)
            self._prefixes = [before, prefix]
            new = self._sampling.choose(logits, self._generator).tolist()
            yield new[0]

    @torch.no_grad()
    def _forward(self, prefix: _Prefix, ids: list[int]) -> Tensor:
        """Add `ids` to the prefix, and give the logits of the next token."""
        model, size = self._trained.model, self._trained.tokenizer.vocab_size
        logits: Tensor = model(
            torch.tensor([ids], device=model.head.weight.device),
            lambda hidden, head: project(hidden[:, -1], head[:size]),
            cache=prefix.cache,
        )
        prefix.ids.extend(ids)
        return logits


def _message(role: str, text: str) -> Message:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("The message is not valid UTF-8. Convert it, with iconv for one.") from None
    return {"role": role, "content": text}
