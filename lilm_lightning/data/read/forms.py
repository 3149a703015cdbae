"""The forms in which conversations are published, each known by its columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lilm_lightning.data.read.messages import (
    BadRecord,
    Conversation,
    Message,
    conversation_of,
    holds_known_turns,
    holds_turns,
    parsed,
    role_of,
    text_of,
    turn_list,
)
from lilm_lightning.data.read.source import Source
from lilm_lightning.errors import UserError

TURN_COLUMNS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response", "answer")
#: For each form, the parts that it must have, and the columns that may hold each.
_REQUIRED: dict[str, dict[str, tuple[str, ...]]] = {
    "messages": {"turns": TURN_COLUMNS},
    "sharegpt": {"turns": ("conversations", *TURN_COLUMNS)},
    "alpaca": {"prompt": ("instruction",), "answer": ("output", "response", *_ANSWERS)},
    "prompt-completion": {"prompt": ("prompt",), "answer": _ANSWERS},
}
# Tables with these are often not whole without another column, such as a question's choices.
_ONLY_IF_ASKED = {
    "prompt": ("question", "query", "problem", "input", "inputs"),
    "answer": ("solution", "target", "targets"),
}
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_OPTIONAL = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
    "extras": ("chat_template_kwargs",),
    **{name: (name,) for name in _MEDIA},
}
_BESIDE_A_PROMPT = {
    "input": ("input", "context"),
    "history": ("history",),
}
_BESIDE_TURNS = {"question": ("prompt", *TURN_COLUMNS), "chosen": ("chosen",)}


def spelling(found: Sequence[str], *wanted: str) -> str | None:
    """The first of the wanted columns that a table has, as the table spells it."""
    for name in wanted:
        if name in found:
            return name
        for column in found:
            if column.strip().casefold() == name.casefold():
                return column
    return None


class Form:
    """Which column holds which part of a conversation."""

    def __init__(self, found: Sequence[str], parts: dict[str, str]) -> None:
        self.content = next(iter(parts.values()))
        optional = _OPTIONAL | (_BESIDE_TURNS if "turns" in parts else _BESIDE_A_PROMPT)
        if "turns" in parts and not spelling([self.content], *TURN_COLUMNS, "chosen"):
            # This may well be plain text, for which a column of images is not worth reading.
            optional = {part: _OPTIONAL[part] for part in ("system", "tools")}
        others = [name for name in found if name not in parts.values()]
        self._parts = parts | {
            part: name for part, names in optional.items() if (name := spelling(others, *names))
        }
        self.names = list(self._parts.values())

    @classmethod
    def recognised(cls, found: Sequence[str], source: Source) -> "Form | None":
        for form in [source.form] if source.form else _REQUIRED:
            wanted = _REQUIRED.get(form, {})
            if source.form == "prompt-completion":
                wanted = {part: (*names, *_ONLY_IF_ASKED[part]) for part, names in wanted.items()}
            if source.column:  # which names the turns, or else the answer
                wanted = wanted | dict.fromkeys(list(wanted)[-1:], (source.column,))
            parts = {part: spelling(found, *names) or "" for part, names in wanted.items()}
            if parts and all(parts.values()):
                return cls(found, parts)
        return None

    def conversation(self, row: dict[str, Any], place: str) -> Conversation:
        cells = {part: row.get(name) for part, name in self._parts.items()}
        try:
            for part in _MEDIA:
                if cells.get(part) not in (None, "", "[]", []):
                    raise BadRecord(f"it has `{self._parts[part]}`, but only text can be read")
            if str(cells.get("label")).strip().casefold() == "false":
                name = self._parts["label"]
                raise BadRecord(f"its `{name}` marks the answer as a bad one. Remove such records")
            context, turns = self._listed(cells) if "turns" in cells else self._exchange(cells)
            if opening := context or turns:
                _add_system(opening, cells)
        except BadRecord as error:
            raise UserError(f"{place}: {error}.") from None
        return conversation_of(turns, cells.get("tools"), place, context)

    def _listed(self, cells: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        turns = list(turn_list(cells["turns"]))
        # The `chosen` of a preference set may hold the answer alone.
        if turns and role_of(turns[0]) == "assistant" and cells.get("question"):
            return self._turns(cells, "question", "user"), turns
        if turns and role_of(turns[-1]) != "assistant" and cells.get("chosen"):
            raise BadRecord("its last answer is in `chosen`. Set the source's `column` to that")
        return [], turns

    def _exchange(self, cells: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        if all(cell in (None, "") for cell in cells.values()):
            return [], []
        answer = self._turns(cells, "answer", "assistant")
        if holds_known_turns(cells["prompt"]):
            prompt = self._turns(cells, "prompt", "user")
            return prompt, answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer
        if any(role_of(turn) == "user" and cells["prompt"] in turn.values() for turn in answer):
            return [], answer  # It is the whole conversation, as `chosen` often is.
        given = [part for part in ("prompt", "input") if cells.get(part) not in (None, "")]
        texts = [self._text(cells, part) for part in given or ["prompt"]]
        asked = "\n\n".join(texts[:1] + [text for text in texts[1:] if text.strip()])
        return [], [*_history(cells.get("history")), {"role": "user", "content": asked}, *answer]

    def _turns(self, cells: dict[str, Any], part: str, role: str) -> list[Message]:
        if holds_known_turns(cells[part]):
            return list(turn_list(cells[part]))
        return [{"role": role, "content": self._text(cells, part)}]

    def _text(self, cells: dict[str, Any], part: str) -> str:
        try:
            if isinstance(cells[part], list):  # of several answers, say, which must not be joined
                raise BadRecord("holds a list where text should be")
            return text_of(cells[part])
        except BadRecord as error:
            raise BadRecord(f"`{self._parts[part]}` {error}") from None


def _add_system(turns: list[Message], cells: dict[str, Any]) -> None:
    """SmolTalk 2 has it among the arguments of its template, with the tools described in prose."""
    extras = parsed(cells.get("extras"), "`chat_template_kwargs`")
    extras = extras if isinstance(extras, dict) else {}
    system = cells.get("system") or extras.get("custom_instructions")
    tools = [extras[key] for key in ("xml_tools", "python_tools") if extras.get(key)]
    if role_of(turns[0]) == "system":
        if not tools:
            return
        first = turns.pop(0)
        system = first.get("content") or first.get("value")
    if parts := [part for part in (system, *tools) if part]:
        content = "\n\n".join(map(text_of, parts)) if tools else system
        turns.insert(0, {"role": "system", "content": content})


def _history(cell: Any) -> list[Message]:
    pairs = parsed(cell, "`history`") or []
    if holds_turns(pairs):
        return list(turn_list(pairs))
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise BadRecord("`history` must be a list of [question, answer] pairs")
    roles = "user", "assistant"
    return [{"role": r, "content": text} for p in pairs for r, text in zip(roles, p, strict=True)]


def missing_columns(found: Sequence[str], source: Source, place: str) -> UserError:
    listed = f"Columns found: {repr(list(found))[:500]}."
    if source.form in _REQUIRED and not source.column:
        needed = " and ".join(repr(names[0]) for names in _REQUIRED[source.form].values())
        return UserError(f"{place}: `form: {source.form}` needs {needed}. {listed}")
    fix = "Set the source's `column` to the one with the text."
    if chosen := spelling(found, "chosen", "chosen_messages"):
        fix += f" For the preferred conversations, that is `{chosen}`"
        # Where it holds a text, `column` alone would train on answers without their questions.
        has_prompt = spelling(found, "prompt", *_ONLY_IF_ASKED["prompt"])
        form = "alpaca" if spelling(found, "instruction") else has_prompt and "prompt-completion"
        fix += f", with `form: {form}`." if form else "."
    elif not source.form and Form.recognised(found, replace(source, form="prompt-completion")):
        fix += " For questions and their answers, set `form: prompt-completion`."
    elif spelling(found, "instruction", "prompt"):
        fix += " A conversation needs an answer too, in `output` or `completion`."
    elif not (source.column or source.form):
        fix += " Conversations need `messages`, or an `instruction` or `prompt` with its answer."
    return UserError(f"{place}: no column {source.column or 'text'!r}. {listed} {fix}")
