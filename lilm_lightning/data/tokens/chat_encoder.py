"""Encode a conversation into sequences of token ids, each with a loss mask of its answers.

Every answer is scored after the very ids that `prompt` gives for it. Answers share a sequence as
long as each prompt goes on from the reply before it, which under most templates is always.
"""

import re
import secrets
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lilm_lightning.data.read.messages import Conversation, Message, conversation_of
from lilm_lightning.data.tokens.backend import Encoder, Ids, without_control_tokens
from lilm_lightning.data.tokens.chat_replies import prompt_and_reply, shared_length
from lilm_lightning.data.tokens.chat_template import ChatTemplate, TemplateFault
from lilm_lightning.errors import UserError

_FIX = "Set data.chat_template to one that does, such as chatml, or change the record."
#: A sequence's ids, and whether each is a target.
Masked = tuple[Ids, NDArray[np.bool_]]


class ChatTokenizer(Hashable, Protocol):
    """What is needed of `Tokenizer`, which a served model has to do without."""

    chat: ChatTemplate | None

    @property
    def stop_ids(self) -> Sequence[int]: ...

    def to_json(self) -> str: ...


@lru_cache(maxsize=4)
def encoder_of(tokenizer: ChatTokenizer) -> "ChatEncoder":
    if tokenizer.chat is None:
        raise UserError("This model has no chat template: it was not trained on conversations.")
    return ChatEncoder(tokenizer.to_json(), tokenizer.chat)


class ChatEncoder:
    #: These belong in an answer's text, also where a tokenizer calls them special.
    text_tags: tuple[str, ...] = ("<think>", "</think>")

    def __init__(self, tokenizer_json: str, template: ChatTemplate) -> None:
        self._template, self._reasoning_key = template, template.reasoning_key
        control = sorted(self._template.control_tokens, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, control)))
        guarded = [token for token in control if token not in self.text_tags]
        self._inside_control = re.compile(
            "|".join(f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in guarded)
        )
        beginnings = {token[:end] for token in guarded for end in range(1, len(token))}
        self._beginnings = tuple(sorted(beginnings, key=len, reverse=True))
        # Secrets that no message holds. Neither reaches the ids, so they are the same every time.
        # The break has no digits, or a short answer such as 12 might be found inside it.
        self._break = "".join(secrets.choice("jkqvwxz") for _ in range(24))
        secret = secrets.token_hex(8)
        self._aliases = {token: f"{secret}{number:05}" for number, token in enumerate(control)}
        backend, self._real_ids = _with_aliases(tokenizer_json, self._aliases)
        self._encoder = Encoder(backend)
        self._shown: set[tuple[Any, ...]] = set()
        # Keys, roles and what follows the last answer are the same in every conversation.
        self._escaped_text = lru_cache(maxsize=64)(self._escape)
        self._encode_ending = lru_cache(maxsize=4)(self._encode)

    def unescaped(self, text: str, tokens: Collection[str]) -> str:
        """Return the text of a message in which these control tokens count as such."""
        return self._control.sub(lambda m: self._aliases[m[0]] if m[0] in tokens else m[0], text)

    def prompt(self, messages: Any, tools: Any = None, begun: str = "") -> list[int]:
        """Return the ids after which a model writes an answer, or the rest of one `begun`."""
        conversation = conversation_of(messages, tools)
        if not conversation.messages:
            raise UserError("The conversation has no messages.")
        try:
            template, turns, tools = self._prepared(conversation)
            return self._encode(template.render(turns, tools, True) + self._escaped(begun))
        except TemplateFault as error:
            raise UserError(f"The chat template cannot show this conversation: {error}.") from None

    def encode(self, conversation: Conversation) -> list[Masked]:
        """Return its sequences, in which the answers and the tokens that end them are targets."""
        try:
            sequences = self._sequences(conversation)
            return [(np.array(ids, np.int64), np.array(mask, np.bool_)) for ids, mask in sequences]
        except TemplateFault as error:
            raise UserError(
                f"{conversation.place}: the chat template cannot show this conversation: {error}. "
                f"{_FIX}"
            ) from None

    def prompt_and_answer(self, conversation: Conversation) -> tuple[list[int], list[int]]:
        """Return the ids before the answer that ends it, and that answer's targets."""
        only_last = [False] * (len(conversation.messages) - 1) + [True]
        ids, mask = self.encode(conversation._replace(loss_mask=only_last))[-1]
        return ids[: mask.argmax()].tolist(), ids[mask].tolist()

    def _sequences(self, conversation: Conversation) -> Iterator[tuple[list[int], list[bool]]]:
        template, turns, tools = self._prepared(conversation)
        ids: list[int] = []
        mask: list[bool] = []
        text: str | None = ""  # What gives these ids, if any text does.
        stop = ""  # The token that ends them. What follows it is tokenized on its own.
        whole = ""
        for number in compress(count(), conversation.loss_mask):
            whole = template.render(turns[: number + 1], tools)
            prompt, reply = prompt_and_reply(template, turns[: number + 1], tools, whole)
            if text is None or not prompt.startswith(text):
                yield ids, mask
                ids, mask, text, stop = [], [], "", ""
            new = stop + prompt[len(text) :]
            asked, both = self._encode(new), self._encode(new + reply)
            if both[: len(asked)] == asked:
                written, text = both[len(asked) :], prompt + reply
            else:  # A token would join the two, but the model is given the prompt alone.
                written, text = self._continuation(reply), None
            context = asked[1:] if stop else asked
            ids += context + written
            mask += [False] * len(context) + [True] * len(written)
            stop = self._control.findall(reply)[-1]
        # With what follows the last answer, the ids are those of the whole text where they can be.
        if text is not None:
            if not (whole and conversation.loss_mask[-1]):
                whole = template.render(turns, tools)
            if whole.startswith(text):
                ids += self._encode_ending(stop + whole[len(text) :])[bool(stop) :]
        yield ids, mask + [False] * (len(ids) - len(mask))

    def _encode(self, text: str) -> list[int]:
        """Tokenize a text that the template has rendered."""
        aliased = self._control.sub(lambda match: self._aliases[match[0]], text)
        (ids,) = self._encoder.encode([aliased.replace(self._break, "")])
        real: list[int] = self._real_ids.take(ids).tolist()
        return real

    def _continuation(self, text: str) -> list[int]:
        """Tokenize a text without the space that many tokenizers put at the start of one."""
        apart = "a" if text[0].isspace() else "\n"
        ids = self._encode(apart + text)
        return ids[shared_length(self._encode(apart), ids) :]

    def _prepared(
        self, conversation: Conversation
    ) -> tuple[ChatTemplate, list[Message], list[Message]]:
        """Return the template with the record's arguments, and the turns and tools to give it."""
        arguments = self._escaped(conversation.chat_template_kwargs)
        what = f"{conversation.place}: `chat_template_kwargs`"
        template = self._template.with_arguments(arguments, what, strict=False)
        turns = [self._with_reasoning(message) for message in conversation.messages]
        self._require_shown(template, turns, conversation.tools)
        return template, self._escaped(turns), self._escaped(conversation.tools)

    def _with_reasoning(self, message: Message) -> Message:
        key = self._reasoning_key
        if not (key and "reasoning_content" in message):
            return message
        message = dict(message)
        reasoning = message.pop("reasoning_content")
        if key == "content":
            reasoning = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        return message | {key: reasoning}

    def _escaped(self, value: Any) -> Any:
        """Put a break inside each control token, and inside the start of one at a text's end."""
        if isinstance(value, str):
            return self._escaped_text(value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _escape(self, text: str) -> str:
        if self._control.search(text):
            text = self._inside_control.sub(self._break, text)
        if not (body := text.rstrip()).endswith(self._beginnings):
            return text
        cut = len(body) - len(next(filter(body.endswith, self._beginnings))) + 1
        return text[:cut] + self._break + text[cut:]

    def _require_shown(
        self, template: ChatTemplate, turns: list[Message], tools: list[Message]
    ) -> None:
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
        text = template.render(marked, marked_tools)
        if len(turns) > 1 and turns[-1]["role"] == "assistant":
            # Mistral's shows the system message only in a prompt.
            text += template.render(marked[:-1], marked_tools, True)
        if lost := [what for text_mark, what in marks.items() if text_mark not in text]:
            raise TemplateFault(f"it leaves out {lost[0]}")
        if len(self._shown) < 1 << 12:
            self._shown.add(shape)


def _with_aliases(tokenizer_json: str, aliases: dict[str, str]) -> tuple[tokenizers.Tokenizer, Ids]:
    """Make a tokenizer that knows control tokens only by their aliases, and map its ids back.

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
    real_ids = np.arange(max(ids.values()) + 1)
    for token, alias in aliases.items():
        real_ids[ids[alias]] = real[token]
    return backend, real_ids
