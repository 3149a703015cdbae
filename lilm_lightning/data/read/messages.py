"""Normalise the turns and tools of a conversation, whichever way they were written down.

The result has OpenAI's roles and keys, which chat templates expect. What cannot be shown as text,
or is not understood, is refused with the number of its message.
"""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from lilm_lightning.errors import UserError

Message = dict[str, Any]

#: Finding the answers takes time in the square of this.
MOST_MESSAGES = 2000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("chatbot", "bing", "bard", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_PLAIN_ROLES = ("system", "user", "assistant")
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
#: The keys by which a turn says whether it is trained on, and the value that means yes.
_WEIGHTS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_mask", "train", "training", "loss"), 1),
    **dict.fromkeys(("trainable", "label"), 1),
    **dict.fromkeys(("masked", "mask"), 0),
}
#: The keys by which Axolotl marks stretches of a turn.
_SPAN_MARKS = ("train_detail", "training_detail", "reasoning_train_detail")
_CONTENT = ("content", "value", "text", "refusal")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_CALL_ROLES = ("function_call", "tool_call")


class Conversation(NamedTuple):
    """A conversation in OpenAI's shape, with the arguments of tool calls parsed."""

    messages: list[Message]
    #: For each message, whether it is an answer to train on.
    loss_mask: list[bool]
    tools: list[dict[str, Any]]
    place: str = "The conversation"
    #: The arguments for the chat template, as the record has them.
    chat_template_kwargs: Any = None
    #: The first mark of what to score that cannot be obeyed. Only training minds it.
    unclear_mark: str = ""
    #: The table's row that it was read from, if the reader keeps that.
    row: dict[str, Any] | None = None
    #: Of a preference pair: the answer that its last one was preferred to.
    rejected: Message | None = None
    #: Whether it is a prompt alone. Its last answer is then empty.
    is_prompt: bool = False

    @property
    def kind(self) -> str:
        """What a source of such records holds."""
        return "pairs" if self.rejected else "prompts" if self.is_prompt else "conversations"

    def choose(self, which: str | None) -> "Conversation":
        """Return it with the answers scored that a source's `train_on` names."""
        answers = [message["role"] == "assistant" for message in self.messages]
        if which == "every_answer":
            return self._replace(loss_mask=answers, unclear_mark="")
        if which == "last_answer" and any(answers):
            last = len(answers) - 1 - answers[::-1].index(True)
            return self._replace(loss_mask=[n == last and s for n, s in enumerate(self.loss_mask)])
        return self

    def texts(self) -> Iterator[str]:
        """Yield all that it says, with nothing that depends on its form or on a template."""
        yield from (json.dumps(tool, ensure_ascii=False, sort_keys=True) for tool in self.tools)
        for message in self.messages:
            yield message["role"]
            yield from texts_of(message)


def texts_of(message: Message) -> list[str]:
    """List a message's reasoning, content and tool calls."""
    texts = list(filter(None, (message.get("reasoning_content"), message["content"])))
    for call in message.get("tool_calls", ()):
        texts.append(json.dumps(call["function"], ensure_ascii=False, sort_keys=True))
    return texts


class BadRecord(ValueError):
    """A fault in a record, for a caller that knows the record's place."""


def conversation_of(
    turns: Any, tools: Any = None, place: str = "The conversation", unscored: Any = ()
) -> Conversation:
    """Build a conversation. The `unscored` turns come first, and are only context."""
    messages: list[Message] = []
    loss_mask: list[bool] = []
    offered, unclear = [tools], ""
    try:
        context = list(turn_list(unscored))
        for number, turn in enumerate([*context, *turn_list(turns)], 1):
            if role := _plain_role(turn):
                messages.append({"role": role, "content": turn["content"]})
                loss_mask.append(role == "assistant" and number > len(context))
                continue
            try:
                for message in filter(None, map(_message, _unpacked(turn))):
                    is_answer = message["role"] == "assistant" and number > len(context)
                    is_scored = is_answer and _is_weighted(turn)
                    if is_answer and not unclear and (mark := _unclear_mark(turn)):
                        unclear = f"message {number} {mark}"
                    follows_answer = bool(messages) and messages[-1]["role"] == "assistant"
                    if (
                        role_name(turn) in _CALL_ROLES
                        and follows_answer
                        and loss_mask[-1] == is_scored
                    ):
                        # Apart, a model would learn to stop before it makes the call.
                        calls = messages[-1].setdefault("tool_calls", [])
                        calls += message.get("tool_calls", ())
                    else:
                        messages.append(message)
                        loss_mask.append(is_scored)
            except BadRecord as error:
                raise BadRecord(f"message {number} {error}") from None
            offered.append(turn.get("tools") or turn.get("functions"))
        if len(messages) > MOST_MESSAGES:
            raise BadRecord(f"it has {len(messages):,} messages, above {MOST_MESSAGES:,}")
        tools = [tool for one in offered for tool in _tools(one)]
        return Conversation(messages, loss_mask, tools, place, unclear_mark=unclear)
    except BadRecord as error:
        raise UserError(f"{place}: {error}.") from None


def parsed(value: Any, what: str) -> Any:
    """Parse a cell that holds a list as JSON, or as Python prints one."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy puts line breaks between items, and no commas.
        literal = ast.literal_eval(re.sub(r"\}\n *\{", "}, {", value.strip()))
        return json.loads(json.dumps(literal))
    raise BadRecord(f"{what} is not valid JSON: {_shown(value)}")


def is_turn_list(value: Any) -> bool:
    """Say whether a value is a conversation rather than text or token ids."""
    if isinstance(value, dict):
        return "role" in value or "from" in value
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def holds_turns(value: Any) -> bool:
    """Say whether a cell is a list of turns, or the text of one."""
    if isinstance(value, str) and re.match(r"""\s*\[?\s*\{\s*["']""", value):
        with suppress(BadRecord):
            value = parsed(value, "")
            return is_turn_list(value[0] if isinstance(value, list) else value)
    return is_turn_list(value)


def holds_known_turns(value: Any) -> bool:
    """Say whether a cell holds turns of known roles, unlike the text `{"from": "Oslo"}`."""
    if not (isinstance(value, str) and holds_turns(value)):
        return is_turn_list(value)
    keys = {*_CONTENT, "tool_calls", "function_call"}
    with suppress(BadRecord):
        return any(role_of(turn) and keys & turn.keys() for turn in turn_list(value))
    return False


def turn_list(value: Any) -> Iterator[Message]:
    """Yield the turns of a cell, in any published layout."""
    turns = parsed(value, "the list of messages")
    if isinstance(turns, dict) and isinstance(first_filled(turns, "role", "from"), str):
        turns = [turns]
    elif isinstance(turns, dict) and is_turn_list(turns):  # `datasets` can store a list a key
        try:
            turns = [
                dict(zip(turns, row, strict=True)) for row in zip(*turns.values(), strict=True)
            ]
        except (TypeError, ValueError):
            raise BadRecord("its lists of roles and of contents differ in length") from None
    if not isinstance(turns, list | tuple | None):
        raise BadRecord(f"expected a list of messages, but found {_shown(turns)}")
    for number, turn in enumerate(turns or (), 1):
        if isinstance(turn, str) and turn.startswith("{"):
            turn = parsed(turn, f"message {number}")
        if not isinstance(turn, dict):
            raise BadRecord(f"message {number} needs a role and content, but is {_shown(turn)}")
        has_role = turn.get("role") is not None or turn.get("from") is not None
        pairs = () if has_role else [keys for keys in _EXCHANGES if turn.keys() >= set(keys)]
        if pairs:
            pair = pairs[0]
            if turn.get("system"):
                yield {"role": "system", "content": turn["system"]}
            yield {"role": "user", "content": turn[pair[0]]}
            weights = {key: turn[key] for key in _WEIGHTS if key in turn}
            yield {"role": "assistant", "content": turn[pair[1]], **weights}
        else:
            yield turn


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(map(_part_text, content))
    # A table's writer takes an answer such as 42 for a number.
    if isinstance(content, int) or (isinstance(content, float) and math.isfinite(content)):
        return str(content)
    raise BadRecord(f"holds {_shown(content)} where text should be")


def role_name(turn: Message) -> str:
    return str(first_filled(turn, "role", "from")).strip().casefold()


def role_of(turn: Message) -> str | None:
    return _ROLES.get(role_name(turn))


def _plain_role(turn: Message) -> str | None:
    """Return the role of a turn that is in OpenAI's shape already and has only text, as most do."""
    is_plain = len(turn) == 2 and isinstance(turn.get("content"), str)
    return turn["role"] if is_plain and turn.get("role") in _PLAIN_ROLES else None


def _unpacked(turn: Message) -> Iterator[Message]:
    """Lift reasoning, calls and results out of a turn's parts, where Anthropic has them."""
    if not isinstance(parts := turn.get("content"), list) or role_of(turn) == "tool":
        yield turn
        return
    rest, thoughts, calls, results = [], [], [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("reasoning", "thinking"):
            thoughts.append({"text": first_filled(part, kind, "text", "value")})
        elif kind in ("tool_call", "tool_use"):
            calls.append(first_filled(part, "value", kind) or part)
        elif kind == "tool_result":
            given = {"content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results.append({"role": "tool", **given})
        else:
            rest.append(part)
    yield from results
    if rest or not results:
        found = {"reasoning_content": thoughts, "tool_calls": calls}
        yield turn | {"content": rest} | {key: value for key, value in found.items() if value}


def _message(turn: Message) -> Message | None:
    given = first_filled(turn, "role", "from")
    if given is None:
        raise BadRecord(f"has no `role` or `from`. Its keys are {list(turn)}")
    if (role := role_of(turn)) is None:
        raise BadRecord(f"has the role {_shown(given)}, not system, user, assistant or tool")
    for key in "audio", "images", "function_calls":
        if turn.get(key):
            raise BadRecord(f"has `{key}`, but only text and `tool_calls` can be read")
    content = first_filled(turn, *_CONTENT)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role_name(turn) in _CALL_ROLES and not calls:
        content, calls = None, content
    calls = [_call(call) for call in _items(calls, "has a tool call that")]
    reasoning = first_filled(turn, *REASONING_KEYS)
    if calls and role != "assistant":
        raise BadRecord("has tool calls, which only the assistant can make")
    if content is None and role == "system":
        return None
    if content is None and role != "tool" and not calls and not reasoning:
        raise BadRecord(f"({role}) has no content. Mend or remove that record")
    if role == "tool" and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": "" if content is None else text_of(content)}
    if calls:
        message["tool_calls"] = calls
    if reasoning and role == "assistant":
        message["reasoning_content"] = text_of(reasoning)
    if role == "tool":
        message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
    return message


def _is_text(result: Any) -> bool:
    """Say whether a tool's result is text, rather than JSON that looks like a list of parts."""
    if isinstance(result, list) and result:
        kinds = (*_TEXT_PARTS, "image", "image_url", "input_image")
        return all(isinstance(part, dict) and part.get("type") in kinds for part in result)
    return isinstance(result, str | None)


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else None
    if kind not in _TEXT_PARTS:
        raise BadRecord(f"has a part of type {kind!r}, but only text can be read")
    if not isinstance(text := first_filled(part, "text", "content", "value", "refusal"), str):
        raise BadRecord(f"has a part without text: {_shown(part)}")
    return text


def _marks(entry: Any) -> dict[str, bool | None]:
    """Read each mark of a turn or a part: whether to score it, or None if that is not clear."""
    marks: dict[str, bool | None] = {}
    for key, yes in _WEIGHTS.items() if isinstance(entry, dict) else ():
        value = entry.get(key)
        if value is None or (key == "label" and isinstance(value, str) and ":" in value):
            continue  # NeMo's label is a list of ratings, such as "quality:4".
        # A mask of 1 hides for some and scores for others, and a label of 0 may be a class.
        needs_bool = key == "mask" or (key == "label" and value != 1)
        is_clear = isinstance(value, bool) if needs_bool else value in (0, 1, "0", "1")
        marks[f"the {key} {_shown(value)}"] = int(value) == yes if is_clear else None
    return marks


def _is_weighted(turn: Message) -> bool:
    return False not in _marks(turn).values()


def _unclear_mark(turn: Message) -> str | None:
    for mark, is_scored in _marks(turn).items():
        if is_scored is None:
            return f"has {mark}. Write `weight: 0` to leave it unscored, or `weight: 1`"
    whole = "but an answer is scored whole or not at all. Give the message `weight: 0`"
    if key := next((key for key in _SPAN_MARKS if turn.get(key)), None):
        return f"has `{key}`, {whole}"
    for key in (*_CONTENT, *REASONING_KEYS, "tool_calls"):
        for part in turn[key] if isinstance(turn.get(key), list) else ():
            for mark, is_scored in _marks(part).items():
                if is_scored != _is_weighted(turn):
                    return f"has a part with {mark}, {whole}"
    return None


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"has a tool call without a name: {_shown(call)}")
    arguments = first_filled(function, "arguments", "parameters", "args", "input")
    arguments = parsed(arguments, f"calls {function['name']} with an `arguments` that")
    if not isinstance(arguments, dict | None):
        raise BadRecord(f"calls {function['name']} with {_shown(arguments)}, not named arguments")
    named = {"name": function["name"], "arguments": arguments or {}}
    return {**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": named}


def _tools(value: Any) -> Iterator[dict[str, Any]]:
    for tool in _items(value, "`tools`"):
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecord(f"a tool has no name: {_shown(tool)}")
        function = without_nulls(function, kept=("default", "const"))
        function.pop("type", None)
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        if "parameters" in function:
            function["parameters"] = parsed(function["parameters"], "a tool's `parameters`") or {}
        yield {"type": "function", "function": function}


def _items(value: Any, what: str) -> list[Any]:
    items = parsed(value, what) or []
    return [parsed(item, what) for item in items] if isinstance(items, list) else [items]


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Drop null values, which Arrow gives each object for the keys of all the others."""
    if isinstance(value, list):
        return [without_nulls(item, kept) for item in value]
    if isinstance(value, dict):
        return {k: without_nulls(v, kept) for k, v in value.items() if v is not None or k in kept}
    return value


def is_empty(value: Any) -> bool:
    return value in (None, []) or (isinstance(value, str) and not value.strip())


def first_filled(mapping: Message, *keys: str) -> Any:
    """Return the first value among `keys` that is not empty, or else the first that is set."""
    first = None
    for key in keys:
        if (value := mapping.get(key)) is not None:
            if not is_empty(value):
                return value
            first = value if first is None else first
    return first


def _shown(value: Any) -> str:
    return "null" if value is None else repr(value)[:80]
