"""Ask a chat model, and read its answers back into messages.

A template only says how a message becomes text. To go the other way, it is given answers made of
placeholders. What training would score for each is a layout, which real answers are matched with.
A call whose arguments are not JSON matches none, and stays in the content with its markers.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, product
from typing import Any

import tokenizers

from lilm_lightning.data.read.messages import Message, conversation_of
from lilm_lightning.data.tokens.chat_encoder import ChatEncoder, ChatTokenizer
from lilm_lightning.data.tokens.continuation import Continuation, require_utf8
from lilm_lightning.errors import UserError

_MOST_CALLS = 8
# The braces around a call's arguments belong to the layout. Mistral wants an id of nine characters.
_PLACEHOLDER = re.compile(r'(zqthought|zqcontent|zqname\d|zqcallid\d|"zqargs\d": ?0)')


def format_of(tokenizer: ChatTokenizer, kwargs: dict[str, Any] | None = None) -> "ChatFormat":
    """Return a chat model's format. `kwargs` override the template arguments of its training."""
    return _cached_format(tokenizer, json.dumps(kwargs or {}))


@lru_cache(maxsize=4)
def _cached_format(tokenizer: ChatTokenizer, kwargs: str) -> "ChatFormat":
    return ChatFormat(tokenizer, json.loads(kwargs))


class ChatFormat:
    """How a model is asked, and how it answers."""

    def __init__(self, tokenizer: ChatTokenizer, kwargs: dict[str, Any]) -> None:
        if (template := tokenizer.chat) is None:
            raise UserError(
                "This model has not been trained on conversations, so it has no chat template.\n"
                "`lightning generate` continues a text with it, and docs/chat.md shows how to "
                "teach it to answer."
            )
        template = template.with_arguments(kwargs, "chat_template_kwargs")
        self.stop_ids = tokenizer.stop_ids
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
        # A published model may write markers that its template never names.
        added = self._backend.get_added_tokens_decoder().values()
        control = {*template.control_tokens, *(token.content for token in added if token.special)}
        widened = replace(template, control_tokens=tuple(control))
        self._encoder = ChatEncoder(tokenizer.to_json(), widened)
        #: How each control token is shown in an answer, by its id.
        self.spellings = {self._backend.token_to_id(token): token for token in control}
        # Some tokenizers put a space after every control token, which is no part of the text.
        probe = self._backend.encode(template.stop_tokens[0] + "a", add_special_tokens=False).ids
        self._padding = " " if self._backend.decode(probe, False).endswith(" a") else ""

        # By the number of calls, and whether there is reasoning and content. The fullest is first.
        shapes = product(range(_MOST_CALLS, -1, -1), (True, False), (False, True))
        layouts = {shape: self._scored_text(*shape) for shape in shapes if any(shape)}
        in_answers = "\n".join(layouts.values())
        hidden = {token for token in template.control_tokens if token not in in_answers}
        self.spellings |= {self._backend.token_to_id(token): "" for token in hidden}
        # The encoder lets the tags of reasoning through, and templates look for them.
        self._markers = control - hidden - {*self._encoder.text_tags}
        # What the template has a model write before a plain answer, such as a space.
        self._lead = layouts.pop((0, False, True)).partition("zqcontent")[0]
        self._layouts = [_PLACEHOLDER.split(t.removeprefix(self._lead)) for t in layouts.values()]
        reasoned = re.match("(.*)zqthought(.+)zqcontent", layouts[0, True, True], re.DOTALL)
        self._opening, self._closing = reasoned.groups() if reasoned else ("<think>", "</think>")

    def prompt(self, messages: Any, tools: Any = None, begun: str | None = None) -> list[int]:
        """Return the ids after which the model answers, or goes on with the content `begun`.

        A text in place of the messages is a user's.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        conversation = conversation_of(messages, tools)
        require_utf8("".join(conversation.texts()))
        turns = [self._as_written(message) for message in conversation.messages]
        start = "" if begun is None else self._encoder.unescaped(self._lead + begun, self._markers)
        return self._encoder.prompt(turns, conversation.tools, start)

    def prompt_and_answer(self, messages: Any, tools: Any = None) -> tuple[list[int], list[int]]:
        """Return the ids before the answer that ends a conversation, and those training scores."""
        conversation = conversation_of(messages, tools)
        require_utf8("".join(conversation.texts()))
        turns = [self._as_written(message) for message in conversation.messages]
        if len(turns) < 2 or turns[-1]["role"] != "assistant":
            raise UserError("To be scored, a conversation must end with an answer to a message.")
        return self._encoder.prompt_and_answer(conversation._replace(messages=turns))

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids` with the markers of an answer, but no other control token."""
        # Behind a control token, since a decoder may drop the space that a text starts with.
        anchor, text = self.stop_ids[0], ""
        skipped = len(self._backend.decode([anchor], False))
        for is_control, run in groupby(ids, self.spellings.__contains__):
            if is_control:
                text += "".join(self.spellings[token] for token in run)
            else:
                decoded = self._backend.decode([anchor, *run], False)[skipped:]
                text += decoded.removeprefix(self._padding)
        return text

    def parse(self, text: str) -> Message:
        """Return the message that the template would write as this answer."""
        for layout in self._layouts:
            if parts := _match(layout, text):
                with suppress(ValueError):  # The arguments are not JSON.
                    return _message(parts)
        return {"role": "assistant", "content": text}

    def without_lead(self, text: str) -> str:
        return "" if self._lead.startswith(text) else text.removeprefix(self._lead)

    def after_reasoning(self, text: str) -> str | None:
        """Return what follows an answer's reasoning, or None if that may still be going on."""
        # Loosely, as conversations that spell their reasoning out space it in their own way.
        start, opening = text.lstrip(), self._opening.strip()
        if not (start.startswith(opening) or opening.startswith(start)):
            return self.without_lead(text)
        _, closing, rest = text.partition(self._closing.strip() or self._closing)
        return rest.lstrip() if closing else None

    def _as_written(self, message: Message) -> Message:
        """Give an earlier answer back the reasoning, calls and markers that its text shows."""
        if message["role"] != "assistant":
            return message
        if message.keys() == {"role", "content"}:
            message = self.parse(message["content"])
        return message | {"content": self._encoder.unescaped(message["content"], self._markers)}

    def _scored_text(self, calls: int, has_reasoning: bool, has_content: bool) -> str:
        """Return what training scores for such an answer, or nothing if the template refuses it."""
        parts = {"thought": "zqthought" * has_reasoning, "content": "zqcontent" * has_content}
        for n in range(calls):
            parts |= {f"name{n}": f"zqname{n}", f"callid{n}": f"zqcallid{n}"}
            parts[f"args{n}"] = f'"zqargs{n}": 0'
        conversation = conversation_of([{"role": "user", "content": "a"}, _message(parts)])
        try:
            ((ids, loss_mask),) = self._encoder.encode(conversation)
        except UserError:
            return ""
        scored = Continuation(self, ids[: loss_mask.argmax()].tolist())
        return scored.extend(ids[loss_mask].tolist())


class Answer(Continuation):
    """What a chat model writes, with its markers and without the template's lead."""

    _tokenizer: ChatFormat

    def _shown(self) -> str:
        return self._tokenizer.without_lead(self._written)


class FinalAnswer(Answer):
    """An answer without its reasoning, to which stop texts do not apply."""

    @property
    def with_reasoning(self) -> str:
        return super()._shown()

    def _shown(self) -> str:
        final = self._tokenizer.after_reasoning(self._written)
        if final is None:  # A model may also end without closing what its prompt has opened.
            return self._written if self.has_ended else ""
        return final


def _match(layout: list[str], text: str) -> dict[str, str]:
    """Return what stands for each placeholder, in a layout of texts and placeholders by turns."""
    fixed = [re.escape(part) for part in layout[::2]]
    fixed[-1] += r"\Z"
    # Atomic groups, or a model that loops could make the search take exponential time.
    pattern = fixed[0] + "".join(f"(?>(.*?){part})" for part in fixed[1:])
    found = re.match(pattern, text, re.DOTALL)
    names = (re.findall(r"zq(\w+)", placeholder)[0] for placeholder in layout[1::2])
    return dict(zip(names, found.groups(), strict=True)) if found else {}


def _message(parts: dict[str, str]) -> Message:
    message: Message = {"role": "assistant", "content": parts.get("content", "")}
    if parts.get("thought"):
        message["reasoning_content"] = parts["thought"]
    for n in range(sum(name.startswith("args") for name in parts)):
        function = {"name": parts[f"name{n}"], "arguments": json.loads(f"{{{parts[f'args{n}']}}}")}
        call = {"type": "function", "function": function}
        if f"callid{n}" in parts:
            call["id"] = parts[f"callid{n}"]
        message.setdefault("tool_calls", []).append(call)
    return message
