"""A conversation with a trained model, which reads only what is new at each turn."""

from collections.abc import Generator, Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch

from lilm_lightning.data.read.messages import Message
from lilm_lightning.data.tokens.chat_format import Answer, format_of
from lilm_lightning.data.tokens.continuation import DEFAULT_NEW_TOKENS
from lilm_lightning.errors import UserError
from lilm_lightning.model.cache import Cache
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.model.steps import next_logits
from lilm_lightning.release.generation import DEFAULT_SAMPLING, write
from lilm_lightning.release.trained import TrainedModel


class _Prefix(NamedTuple):
    """A cache, and the tokens that it has taken in."""

    ids: list[int]
    cache: Cache


class Chat:
    """A conversation. Each answer is what the model would say on reading `messages` anew.

    Attributes:
        messages: The turns that the model still sees, the system message first. An answer has
            its `reasoning_content` and its `tool_calls` apart, as in training.
        forgotten: How many exchanges had to go, to make room for the last message.
        was_cut: Whether the last answer reached its limit before the model ended it.
    """

    def __init__(
        self,
        trained: TrainedModel,
        system: str | None = None,
        max_new_tokens: int | None = None,
        sampling: Sampling = DEFAULT_SAMPLING,
        tools: Any = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._format = format_of(trained.tokenizer, chat_template_kwargs)
        self._trained, self._sampling, self._tools = trained, sampling, tools
        if max_new_tokens is not None and max_new_tokens < 1:
            raise UserError(f"max_new_tokens is {max_new_tokens}, but must be at least 1.")
        self._max_new_tokens = max_new_tokens or DEFAULT_NEW_TOKENS
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.forgotten, self.was_cut = 0, False
        self.clear()
        self._truncate([{"role": "user", "content": "?"}])  # Before the user has typed.

    def clear(self) -> None:
        """Start again from the system message."""
        self.messages: list[Message] = list(self._system)
        self._prefixes: list[_Prefix] = []

    @property
    def tool_calls(self) -> list[Message]:
        """The calls of the last answer, if the template writes their arguments as JSON."""
        return list(self.messages[-1].get("tool_calls", ())) if self.messages else []

    def reply(self, text: str | None = None, *, tool_results: Sequence[Any] = ()) -> str:
        """Answer a user's text, or go on after the results of the last answer's calls."""
        return "".join(self.stream(text, tool_results=tool_results))

    def stream(
        self, text: str | None = None, *, tool_results: Sequence[Any] = ()
    ) -> Generator[str, None, None]:
        """Give the answer as it is written. If the caller stops early, the rest is never said."""
        turns = [*self.messages[len(self._system) :], *self._new_messages(text, tool_results)]
        kept, prompt = self._truncate(turns)
        self.forgotten = sum(turn["role"] == "user" for turn in turns[: -len(kept)])
        room = self._trained.model.config.max_seq_len + 1 - len(prompt)
        answer = Answer(self._format, prompt, limit=min(self._max_new_tokens, room))
        try:
            yield from answer.pieces(self._write(answer))
        finally:
            self.was_cut = not answer.is_open and not answer.has_ended
            if answer.text or not answer.is_open:
                self.messages = [*self._system, *kept, self._format.parse(answer.text)]

    def _new_messages(self, text: str | None, results: Sequence[Any]) -> list[Message]:
        if isinstance(results, str | dict) or (text is None) != bool(results):
            raise TypeError("Give either a text, or a list as tool_results.")
        if text is not None:
            return [{"role": "user", "content": text}]
        if self.messages == self._system:
            raise UserError("A tool's result must follow the answer that calls the tool.")
        names = [
            {"name": call["function"]["name"], "tool_call_id": call.get("id")}
            for call in self.tool_calls
        ] or [{}] * len(results)
        if len(names) != len(results):
            raise UserError(f"The answer makes {len(names)} calls. Give one result for each.")
        return [{"role": "tool", "content": r, **n} for r, n in zip(results, names, strict=True)]

    def _truncate(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """Give the latest exchanges that leave room for an answer, and the prompt with them."""
        window, limit = self._trained.seq_len, self._trained.model.config.max_seq_len
        room = window + 1 - min(self._max_new_tokens, window // 2)
        for start in (n for n, turn in enumerate(turns) if n == 0 or turn["role"] == "user"):
            prompt = self._format.prompt([*self._system, *turns[start:]], self._tools)
            if len(prompt) <= room:
                break
        if len(prompt) > limit:
            raise UserError(
                f"With the template, any system message and any tools, the message has "
                f"{len(prompt):,} tokens, and the model's max_seq_len is {limit:,}. Shorten it."
            )
        return turns[start:], prompt

    def _write(self, answer: Answer) -> Iterator[None]:
        """Add the answer's tokens one by one, reading only what no kept cache holds."""
        # A convolution cannot be wound back. A template may rewrite an answer once it is history,
        # and a sampled text can be split in another way, so the state before it is kept as well.
        model, prompt = self._trained.model, list(answer.ids)
        usable = [p for p in self._prefixes if p.ids == prompt[: min(len(p.ids), len(prompt) - 1)]]
        cache = max(usable, key=lambda p: len(p.ids)).cache if usable else Cache()
        # A prefix is listed only while no pass is changing it, as Ctrl-C can end one half-way.
        self._prefixes = []
        controls = (n for n, token in enumerate(prompt[:-1], 1) if token in self._format.spellings)
        if header := prompt[cache.length : max(controls, default=0)]:
            next_logits(model, torch.tensor([header], device=model.head.weight.device), cache, 1)
        before = _Prefix(prompt[: cache.length], deepcopy(cache))
        self._prefixes = [before]
        for _ in write(self._trained, [answer], self._sampling, cache=cache):
            self._prefixes = [before, _Prefix(answer.ids[:-1], cache)]
            yield
            if answer.is_open:
                self._prefixes = [before]
