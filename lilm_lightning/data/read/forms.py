"""Read a conversation from a table's row, in any published form.

The names of the columns say which form it is, whatever their case. A row that could be read in two
ways is refused.
"""

import re
from collections.abc import Sequence
from typing import Any

from lilm_lightning.data.read.messages import (
    BadRecord,
    Conversation,
    Message,
    conversation_of,
    first_filled,
    holds_known_turns,
    holds_turns,
    is_empty,
    parsed,
    role_of,
    text_of,
    turn_list,
)
from lilm_lightning.data.read.source import Source, match_column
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
    "prompt": ("question", "query", "problem", "input", "inputs", "text"),
    "answer": ("solution", "target", "targets"),
}
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_OPTIONAL = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "weight": ("weight", "loss_weight", "sample_weight"),
    "extras": ("chat_template_kwargs",),
    **{name: (name,) for name in ("label", "kto_tag", *_MEDIA)},
}
_BESIDE_A_PROMPT = {name: (name,) for name in ("input", "context", "history")}
_BESIDE_AN_INSTRUCTION = {"question": ("question", "query", "prompt")}
_BESIDE_TURNS = {
    "question": ("prompt", *TURN_COLUMNS),
    "chosen": ("chosen",),
    # An `answer` there is the result that a grader expects, and nothing that was said.
    "answer": ("completion", "response", "output"),
}
#: SmolTalk 2 has these among its template's arguments.
_READ_AS_SYSTEM = ("custom_instructions", "xml_tools", "python_tools")
_ZERO = ("0", "0.0")
_YES_OR_BLANK = re.compile(r"1(\.0*)?|true|none|nan|")
_POSITIVE = re.compile(r"(?=[0.]*[1-9])\d*\.?\d*(e[-+]?\d+)?")


class Form:
    """A published form of conversation: which column holds which part."""

    def __init__(self, found: Sequence[str], parts: dict[str, str], source: Source) -> None:
        self.required = list(parts.values())
        self.content = self.required[0]
        optional = _OPTIONAL | (_BESIDE_TURNS if "turns" in parts else _BESIDE_A_PROMPT)
        if "turns" in parts and not match_column([self.content], *TURN_COLUMNS, "chosen"):
            # This may well be plain text, for which a column of images is not worth reading.
            optional = {part: _OPTIONAL[part] for part in ("system", "tools")}
        elif match_column([self.content], "instruction"):
            optional |= _BESIDE_AN_INSTRUCTION
        others = [name for name in found if name not in self.required]
        self._parts = {part: [name] for part, name in parts.items()} | {
            part: present
            for part, names in optional.items()
            if (present := [name for wanted in names if (name := match_column(others, wanted))])
        }
        self.names = [name for names in self._parts.values() for name in names]
        self._answer = parts.get("answer", "").strip().casefold()
        # In any other table than KTO's, a label of 0 is more likely a class.
        self._may_be_kto = self._answer == "completion" and not source.column

    @classmethod
    def recognised(cls, found: Sequence[str], source: Source) -> "Form | None":
        """Return the form that these columns make up, if any."""
        for form in [source.form] if source.form else _REQUIRED:
            wanted = _REQUIRED.get(form, {})
            if source.form == "prompt-completion":
                wanted = {part: (*names, *_ONLY_IF_ASKED[part]) for part, names in wanted.items()}
            if source.column:  # which names the turns, or else the answer
                wanted = wanted | dict.fromkeys(list(wanted)[-1:], (source.column,))
            parts = {part: match_column(found, *names) or "" for part, names in wanted.items()}
            if parts and all(parts.values()):
                return cls(found, parts, source)
        return None

    def is_filled(self, row: dict[str, Any]) -> bool:
        if "turns" in self._parts:
            return holds_turns(row[self.content])
        return not any(is_empty(row[name]) for name in self.required)

    def conversation(self, row: dict[str, Any], place: str) -> Conversation:
        cells = {part: first_filled(row, *names) for part, names in self._parts.items()}
        try:
            for part in _MEDIA:
                if cells.get(part) not in (None, "", "[]", []):
                    raise BadRecord(f"it has {self._named(part)}, but only text can be read")
            self._refuse_bad_answer(cells)
            context, turns = (
                self._from_turns(cells) if "turns" in cells else self._from_prompt(cells)
            )
            arguments = parsed(cells.get("extras"), "`chat_template_kwargs`")
            if opening := context or turns:
                _add_system(opening, cells.get("system"), arguments)
        except BadRecord as error:
            raise UserError(f"{place}: {error}.") from None
        if str(cells.get("weight")).strip() in _ZERO:
            context, turns = [*context, *turns], []
        if isinstance(arguments, dict):
            arguments = {k: v for k, v in arguments.items() if k not in _READ_AS_SYSTEM}
        conversation = conversation_of(turns, cells.get("tools"), place, context)
        unclear = self._unclear_mark(cells) or conversation.unclear_mark
        return conversation._replace(chat_template_kwargs=arguments, unclear_mark=unclear)

    def _unclear_mark(self, cells: dict[str, Any]) -> str:
        for part in "weight", "kto_tag", *["label"] * self._may_be_kto:
            mark = str(cells.get(part)).strip().casefold()
            is_weight = part == "weight" and _POSITIVE.fullmatch(mark)
            if not (is_weight or mark in _ZERO or _YES_OR_BLANK.fullmatch(mark)):
                return f"its {self._named(part)} is {cells[part]!r:.80}. Write 0 or 1"
        return ""

    def _refuse_bad_answer(self, cells: dict[str, Any]) -> None:
        for part in "label", "kto_tag":
            mark = str(cells.get(part)).strip().casefold()
            if mark == "false" or (mark in _ZERO and (part == "kto_tag" or self._may_be_kto)):
                fix = "Remove such records"
                if part == "label" and mark in _ZERO:
                    fix += ". If it is a class, set `form: prompt-completion, column: completion`"
                raise BadRecord(f"its {self._named(part)} marks the answer as a bad one. {fix}")

    def _from_turns(self, cells: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        """Return the context and the scored turns of a row that holds a list of turns."""
        turns = list(turn_list(cells["turns"]))
        # The `chosen` of a preference set may hold the answer alone.
        if turns and role_of(turns[0]) == "assistant" and cells.get("question"):
            return self._turns(cells, "question", "user"), turns
        if turns and role_of(turns[-1]) != "assistant" and cells.get("chosen"):
            raise BadRecord(
                "its last answer is in `chosen`. Set the source's `column` to that, or its "
                "`form` to pairs"
            )
        if turns and role_of(turns[-1]) != "assistant" and not is_empty(cells.get("answer")):
            return _continued(turns, self._turns(cells, "answer", "assistant"))
        return [], turns

    def _from_prompt(self, cells: dict[str, Any]) -> tuple[list[Message], list[Message]]:
        """Return the context and the scored turns of a row that holds a prompt and an answer."""
        if all(cell in (None, "") for part, cell in cells.items() if part != "weight"):
            return [], []
        answer = self._turns(cells, "answer", "assistant")
        if holds_known_turns(cells["prompt"]):
            return _continued(self._turns(cells, "prompt", "user"), answer)
        if any(role_of(turn) == "user" and cells["prompt"] in turn.values() for turn in answer):
            return [], answer  # It is the whole conversation, as `chosen` often is.
        if isinstance(text := cells["answer"], str) and self._answer in _ANSWERS:
            # A CSV cell spells out a list of answers. Other JSON is what the question asked for.
            is_listed = text.lstrip().startswith("[") and role_of(answer[0]) == "assistant"
            answer = answer if is_listed else [{"role": "assistant", "content": text}]
        asked = {"role": "user", "content": self._question(cells)}
        return [], [*_history(cells.get("history")), asked, *answer]

    def _question(self, cells: dict[str, Any]) -> str:
        material = "context" if is_empty(cells.get("input")) else "input"
        given = [part for part in ("prompt", material) if not is_empty(cells.get(part))]
        texts = [self._text(cells, part) for part in given]
        for more in cells.get("context"), cells.get("question"):
            if isinstance(more, str) and more.strip() and not _repeats(more, texts):
                texts.append(more)
        return "\n\n".join(texts) or self._text(cells, "prompt")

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
            raise BadRecord(f"{self._named(part)} {error}") from None

    def _named(self, part: str) -> str:
        return " or ".join(f"`{name}`" for name in self._parts[part])


def _continued(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], list[Message]]:
    return prompt, answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer


def _repeats(more: str, texts: list[str]) -> bool:
    """Say whether a text only repeats a part of the instruction, or wraps it in a template."""
    new, *old = (" ".join(text.split()) for text in (more, *texts))
    return bool(old) and (new in " ".join(old) or old[0] in new or holds_known_turns(more))


def _add_system(turns: list[Message], system: Any, arguments: Any) -> None:
    """Put the row's system message first."""
    arguments = arguments if isinstance(arguments, dict) else {}
    instructions, *tools = map(arguments.get, _READ_AS_SYSTEM)
    system, tools = system or instructions, list(filter(None, tools))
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
