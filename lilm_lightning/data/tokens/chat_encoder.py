"""Encode a conversation into token ids, and a loss mask that covers its answers.

No text is searched for. An answer starts where the prompt for it ends, and runs to the next stop
token, which a message cannot forge.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import count, pairwise
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lilm_lightning.data.read.messages import REASONING_KEYS, Conversation, Message, conversation_of
from lilm_lightning.data.tokens.backend import Ids, encode_with, without_control_tokens
from lilm_lightning.data.tokens.chat_template import ChatTemplate, TemplateFault
from lilm_lightning.errors import UserError

_FIX = "Set data.chat_template to one that does, such as chatml, or change the record."


class _Tokenizer(Protocol):
    """What is needed of `Tokenizer`, which a served model has to do without."""

    chat: ChatTemplate | None

    def to_json(self) -> str: ...


@lru_cache(maxsize=4)
def encoder_of(tokenizer: _Tokenizer) -> "ChatEncoder":
    if tokenizer.chat is None:
        raise UserError("This model has no chat template: it was not trained on conversations.")
    return ChatEncoder(tokenizer.to_json(), tokenizer.chat)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Count how far two sequences of one type agree from their start."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_right(lengths, False, key=lambda length: one[:length] != other[:length])


class ChatEncoder:
    def __init__(self, tokenizer_json: str, template: ChatTemplate) -> None:
        self._template = template
        control = sorted(self._template.control_tokens, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, control)))
        self._inside_control = re.compile(
            "|".join(f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in control)
        )
        self._beginnings = {token[:end] for token in control for end in range(1, len(token))}
        self._longest = len(control[0])
        # Secrets that no message holds. Neither reaches the ids, so they are the same every time.
        self._break, secret = secrets.token_hex(8), secrets.token_hex(8)
        self._aliases = {token: f"{secret}{number:05}" for number, token in enumerate(control)}
        self._backend, self._ids = _with_aliases(tokenizer_json, self._aliases)
        self._shown: set[tuple[Any, ...]] = set()
        used = (k for k in REASONING_KEYS if re.search(rf"""[.'"]{k}\b""", self._template.source))
        self._reasoning_key = next(used, None)

    @cached_property
    def answer_lead(self) -> str:
        """The white space that a model writes before an answer, but is the template's own."""
        question, answer = ({"role": r, "content": self._break} for r in ("user", "assistant"))
        prompt = self._template.render([question], (), True)
        lead = self._template.render([question, answer]).rpartition(self._break)[0]
        lead = lead.removeprefix(prompt)
        return lead if lead.isspace() else ""

    def prompt(self, messages: Any, tools: Any = None, begun: str = "") -> list[int]:
        """Return the ids after which a model writes an answer, or the rest of one `begun`."""
        conversation = conversation_of(messages, tools)
        if not conversation.messages:
            raise UserError("The conversation has no messages.")
        try:
            turns, tools = self._prepared(conversation)
            text = self._template.render(turns, tools, True) + self._escaped(begun)
        except TemplateFault as error:
            raise UserError(f"The chat template cannot show this conversation: {error}.") from None
        return list(self._encode([text])[0][0].tolist())

    def encode(self, conversation: Conversation) -> tuple[Ids, NDArray[np.bool_]]:
        """Return the ids, and a loss mask of the answers and the tokens that end them."""
        try:
            return self._masked(conversation)
        except TemplateFault as error:
            raise UserError(
                f"{conversation.place}: the chat template cannot show this conversation: {error}. "
                f"{_FIX}"
            ) from None

    def _masked(self, conversation: Conversation) -> tuple[Ids, NDArray[np.bool_]]:
        turns, tools = self._prepared(conversation)
        text = self._template.render(turns, tools)
        controls = list(self._control.finditer(text))
        ends = [match.end() for match in controls]
        stops = [n for n, match in enumerate(controls) if match[0] in self._template.stop_tokens]
        answers, heads, done = [], [], 0
        for number in np.flatnonzero(conversation.loss_mask).tolist():
            start = self._answer_start(turns, tools, number, text)
            passed = bisect_right(ends, start)
            later = stops[bisect_right(stops, passed - 1) :]
            if not later or start < done:
                raise TemplateFault(f"it does not end message {number + 1} with a stop token")
            done = ends[stop := later[0]]
            _require_whole(turns, number, text[start:done])
            answers.append((passed, stop))
            # Text is tokenized between control tokens, so this much decides where it starts.
            begin = controls[passed - 1].start() if passed else 0
            heads.append(text[begin : min(start, controls[passed].start())])
        (ids, places), *encoded = self._encode([text, *heads])
        loss_mask = np.zeros(len(ids), bool)
        for (passed, stop), (head, _) in zip(answers, encoded, strict=True):
            begin = places[passed - 1] if passed else 0
            # A token that joins the end of the header to the start of the answer is scored.
            shared = shared_length(head.tolist(), ids[begin : begin + len(head)].tolist())
            loss_mask[max(1, begin + shared) : places[stop] + 1] = True
        return ids, loss_mask

    def _answer_start(self, turns: list[Message], tools: Any, number: int, text: str) -> int:
        render = self._template.render
        prompt = render(turns[:number], tools, True) if number else ""
        can_prompt = prompt and "add_generation_prompt" in self._template.source
        if can_prompt and text.startswith(prompt):
            return len(prompt)
        # Earlier turns may change once later ones follow. Then see where another answer differs.
        starts = []
        for mark in "ab":
            other = {"role": "assistant", "content": mark + self._break}
            changed = render([*turns[:number], other, *turns[number + 1 :]], tools)
            starts.append(shared_length(text, changed))
        header = text[: min(starts)]
        # Mistral's puts a space before an answer but not after a prompt, so the model must.
        return len(header if prompt.endswith(" ") else header.rstrip(" "))

    def _encode(self, texts: Sequence[str]) -> list[tuple[Ids, list[int]]]:
        """Return the ids of rendered texts, each with the places of its control tokens."""
        aliased = (self._control.sub(lambda m: self._aliases[m[0]], text) for text in texts)
        encoded = encode_with(self._backend, [text.replace(self._break, "") for text in aliased])
        results = []
        for ids in encoded:
            places = np.flatnonzero(ids >= min(self._ids)).tolist()
            ids[places] = [self._ids.get(token, token) for token in ids[places].tolist()]
            results.append((ids, places))
        return results

    def _prepared(self, conversation: Conversation) -> tuple[list[Message], list[Message]]:
        turns = [self._with_reasoning(message) for message in conversation.messages]
        self._require_shown(turns, conversation.tools)
        return self._escaped(turns), self._escaped(conversation.tools)

    def _with_reasoning(self, message: Message) -> Message:
        if "reasoning_content" not in message:
            return message
        message = dict(message)
        reasoning = message.pop("reasoning_content")
        if self._reasoning_key:
            return message | {self._reasoning_key: reasoning}
        return message | {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}

    def _escaped(self, value: Any) -> Any:
        """Put a break inside each control token, and inside the start of one at a text's end."""
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if self._control.search(value):
            value = self._inside_control.sub(self._break, value)
        end = len(value.rstrip())
        for start in range(max(0, end - self._longest), end):
            if value[start:end] in self._beginnings:
                return value[: start + 1] + self._break + value[start + 1 :]
        return value

    def _require_shown(self, turns: list[Message], tools: list[Message]) -> None:
        """Refuse a template that drops part of a conversation, by trying one with marked parts."""
        parts = ((t["role"], bool(t["content"]), len(t.get("tool_calls", ()))) for t in turns)
        if (shape := (len(tools), *parts)) in self._shown:
            return
        marks: dict[str, str] = {}
        numbers = count()

        def mark(what: str) -> str:
            marks[text := f"m{next(numbers)}m{self._break}"] = what
            return text

        def renamed(entry: Message, what: str, **changes: Any) -> Message:
            return entry | {"function": entry["function"] | {"name": mark(what), **changes}}

        marked_tools, marked = [renamed(tool, "the tools") for tool in tools], []
        for number, turn in enumerate(turns, 1):
            what = f"message {number} ({turn['role']})"
            marked.append(turn | {"content": turn["content"] and mark(f"the text of {what}")})
            if "tool_calls" in turn:
                what = f"a tool call of {what}"
                marked[-1]["tool_calls"] = [
                    renamed(call, what, arguments={"x": mark(what)}) for call in turn["tool_calls"]
                ]
        text = self._template.render(marked, marked_tools)
        if lost := [what for text_mark, what in marks.items() if text_mark not in text]:
            raise TemplateFault(f"it leaves out {lost[0]}")
        for number, (turn, following) in enumerate(pairwise(marked), 1):
            if turn["role"] == "assistant" != following["role"] and following["content"]:
                calls = [call["function"]["name"] for call in turn.get("tool_calls", ())]
                start = text.find((calls or [turn["content"]])[0])
                between = text[start : text.find(following["content"])]
                if between and not any(stop in between for stop in self._template.stop_tokens):
                    raise TemplateFault(f"it does not end message {number} with a stop token")
        if len(self._shown) < 1 << 12:
            self._shown.add(shape)


def _require_whole(turns: list[Message], number: int, span: str) -> None:
    """Require the scored text to hold the answer. Only earlier turns may lose their reasoning."""
    turn, is_last = turns[number], number == len(turns) - 1
    thought, _, said = turn["content"].rpartition("</think>")
    parts = [said, *(call["function"]["name"] for call in turn.get("tool_calls", ()))]
    if is_last:
        parts += [thought.partition("</think>")[0].rpartition("<think>")[2]]
        parts += [turn.get(key, "") for key in REASONING_KEYS]
    shown = "".join(span.split())
    if not all("".join(part.split()) in shown for part in parts):
        raise TemplateFault(f"it does not put all of message {number + 1} before its stop token")


def _with_aliases(
    tokenizer_json: str, aliases: dict[str, str]
) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
    """Make a tokenizer that knows control tokens only by their aliases, with each real id.

    Encoding the text between them piece by piece would give other ids, because many tokenizers
    treat the start of a text specially.
    """
    backend = tokenizers.Tokenizer.from_str(tokenizer_json)
    flags = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    real = backend.get_vocab()
    backend.add_special_tokens(list(aliases))
    backend = without_control_tokens(backend)
    for token, alias in aliases.items():
        sides = {side: getattr(flags.get(token), side, False) for side in ("lstrip", "rstrip")}
        backend.add_tokens([tokenizers.AddedToken(alias, normalized=False, **sides)])
    ids = backend.get_vocab()
    return backend, {ids[alias]: real[token] for token, alias in aliases.items()}
