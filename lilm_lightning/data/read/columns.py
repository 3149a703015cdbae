"""Decide what a row of a table says: text, token ids with a loss mask, or a conversation.

The names of the columns decide, whatever their case. `text` comes first, then `input_ids`, then the
published forms of conversations. A row that could be read in two ways is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple

from lilm_lightning.data.read.messages import (
    BadRecord,
    Conversation,
    Message,
    conversation_of,
    first_filled,
    holds_known_turns,
    holds_turns,
    is_empty,
    is_turn_list,
    parsed,
    role_of,
    text_of,
    turn_list,
)
from lilm_lightning.data.read.source import Source
from lilm_lightning.errors import UserError

_IDS = "input_ids"
_NO_LABEL = -100
_ATTENTION = "attention_mask"
_LABELS = ("labels", "label", "label_ids", "target_ids")
_TARGET_MASKS = (
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask"),
    *("completion_mask", "response_mask", "assistant_mask", "assistant_masks"),
    *("loss_weights", "loss_weight"),
)
_LIST_AS_TEXT = re.compile(r"\s*(\[\s*(-?\d|true|false)|-?\d+([,\s]+-?\d+){2})", re.IGNORECASE)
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
_ZERO = ("0", "0.0")


class Record(NamedTuple):
    """What one row of a table says."""

    #: Such as "a.jsonl, line 7".
    place: str
    #: Text, token ids or a `Conversation`, unless the row is at fault.
    content: Any
    #: For each id, whether it is a target. None where the row does not say.
    loss_mask: list[bool] | None = None


def _plain_column(found: Sequence[str], source: Source) -> str | None:
    if source.form not in (None, "text"):
        return None
    return _match(found, source.column) if source.column else _match(found, "text", _IDS)


def find_column(found: Sequence[str], source: Source) -> str | None:
    """Return the column that holds a table's content, or None if it has none."""
    form = Form.recognised(found, source)
    return _plain_column(found, source) or (form.content if form else None)


class Columns:
    """The columns of a table that bear on what is trained on."""

    #: The names of the columns that say which tokens are targets.
    label_columns: ClassVar[Sequence[str]] = (*_LABELS, *_TARGET_MASKS)

    def __init__(self, found: Sequence[str], source: Source, place: str) -> None:
        if (content := find_column(found, source)) is None:
            raise missing_columns(found, source, place)
        self.content = content
        #: Whether the columns show that each row is a conversation. If not, a value may show it.
        self.is_form = _plain_column(found, source) is None
        self._form = Form.recognised(found, source) if self.is_form or source.column else None
        self._may_hold_turns_as_text = _match([content], *TURN_COLUMNS, "chosen") is not None
        #: `datasets.map` leaves the text beside the ids that it made from it.
        self.ids = content if source.column else _match(found, _IDS) or content
        plain = self.ids.strip().casefold()
        # chosen_input_ids goes with chosen_labels.
        prefix = plain.removesuffix(_IDS) if plain.endswith(_IDS) else ""
        self._masks = {
            kind: name
            for kind in (_ATTENTION, *self.label_columns)
            if (name := _match(found, prefix + kind)) and name != self.ids
        }
        if self._masks.keys() <= {_ATTENTION}:
            self.ids = content
        if self.is_form:
            self.ids, self._masks = content, {}
        parts = self._form.names if self._form else []
        self.names = list(dict.fromkeys([content, self.ids, *self._masks.values(), *parts]))
        if repeated := [name for name in self.names if found.count(name) > 1]:
            raise UserError(
                f"{place}: several columns are called {repeated[0]!r}. Rename all but one."
            )
        self._has_ids = self.ids.strip().casefold().endswith(_IDS)
        #: A table that was joined from two has the columns of both, and each row fills one kind.
        self._other = None
        if not (source.column or source.form or self._has_ids):
            rest = [name for name in found if name != content and found.count(name) == 1]
            if other := Form.recognised(rest, source):
                self._other, self.names = other, list(dict.fromkeys(self.names + other.required))

    def record(self, row: dict[str, Any], place: str) -> Record:
        """Read one row. `place` names it in messages."""
        record = self._read(row, place)
        if self._other:
            self._refuse_other_kind(self._other, record, row)
        return record

    def _refuse_other_kind(self, other: "Form", record: Record, row: dict[str, Any]) -> None:
        """Refuse a row that would be skipped as blank, though other columns hold a conversation."""
        place, said = record.place, record.content
        is_blank = not said.messages if isinstance(said, Conversation) else is_empty(said)
        if is_blank and other.is_filled(row):
            raise UserError(
                f"{place}: `{self.content}` is empty, but `{other.content}` starts a "
                "conversation. Set the source's `form` to the kind of row to read, or list the "
                "source twice with a `form` for each kind."
            )

    def _read(self, row: dict[str, Any], place: str) -> Record:
        content, ids = row[self.content], row[self.ids]
        has_turns = holds_turns if self._may_hold_turns_as_text else is_turn_list
        if self._form and (self.is_form or has_turns(content)):
            return Record(place, self._form.conversation(row, place))
        if self._has_ids or isinstance(ids, list):
            self._refuse_lists_as_text(row, place)
        if not isinstance(ids, list) or not self._masks:
            return Record(place, content)
        ids, loss_mask = self._masked(ids, row, place)
        if self.ids == self.content:
            return Record(place, ids, loss_mask)
        if loss_mask and not all(loss_mask[1:]):
            raise UserError(
                f"{place} has both text and token ids of which only some are labelled. Set the "
                f"source's `column` to {self.ids} to train on those, or {self.content} for all."
            )
        return Record(place, content)

    def _refuse_lists_as_text(self, row: dict[str, Any], place: str) -> None:
        """Refuse lists stored as text: ids would be read as digits, and labels as a class."""
        as_text = [name for name in self._masks.values() if _is_list_as_text(row[name])]
        if self.ids == self.content and isinstance(ids := row[self.ids], str) and ids.strip():
            as_text.insert(0, self.ids)
        if as_text:
            raise UserError(
                f"{place}: {as_text[0]} is the text {row[as_text[0]][:40]!r}. Store it as a list "
                "of numbers, without quotes around it."
            )

    def _masked(
        self, ids: list[Any], row: dict[str, Any], place: str
    ) -> tuple[list[Any], list[bool] | None]:
        """Return the ids that are not padding, and the loss mask that all label columns give."""
        real: list[Any] = [True] * len(ids)
        loss_mask = None
        for kind, name in self._masks.items():
            if not isinstance(values := row[name], list):
                continue  # the class or weight of a whole row says nothing of its tokens
            if len(values) != len(ids):
                raise UserError(
                    f"{place}: {name} has {len(values)} values, but {self.ids} has {len(ids)}. "
                    "Give one value for each token, or remove that column."
                )
            if kind == _ATTENTION:
                real = values
                continue
            if kind in _LABELS:
                counted = _labelled(ids, values, f"{place}: {name}")
            elif all(value in (0, 1) for value in values):
                counted = list(map(bool, values))
            else:
                raise UserError(
                    f"{place}: {name} may hold only 0 and 1, since all targets weigh the same."
                )
            loss_mask = list(map(min, loss_mask, counted)) if loss_mask else counted
        return list(compress(ids, real)), loss_mask and list(compress(loss_mask, real))


def _is_list_as_text(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_LIST_AS_TEXT.match(cell))


def _labelled(ids: list[Any], labels: list[Any], place: str) -> list[bool]:
    for position, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, _NO_LABEL):
            shifted = all(a in (b, _NO_LABEL) for a, b in zip(labels, ids[1:], strict=False))
            hint = "The labels look shifted by one, which training does itself. " if shifted else ""
            raise UserError(
                f"{place} has {label!r} at position {position}, where the token is {token!r}. "
                f"{hint}A label must be its own token's id, or {_NO_LABEL} to leave the token "
                "unscored."
            )
    return [label != _NO_LABEL for label in labels]


def _match(found: Sequence[str], *wanted: str) -> str | None:
    """Return the first of the wanted columns that a table has, as the table spells it."""
    for name in wanted:
        if name in found:
            return name
        for column in found:
            if column.strip().casefold() == name.casefold():
                return column
    return None


class Form:
    """A published form of conversation: which column holds which part."""

    def __init__(self, found: Sequence[str], parts: dict[str, str], source: Source) -> None:
        self.required = list(parts.values())
        self.content = self.required[0]
        optional = _OPTIONAL | (_BESIDE_TURNS if "turns" in parts else _BESIDE_A_PROMPT)
        if "turns" in parts and not _match([self.content], *TURN_COLUMNS, "chosen"):
            # This may well be plain text, for which a column of images is not worth reading.
            optional = {part: _OPTIONAL[part] for part in ("system", "tools")}
        elif _match([self.content], "instruction"):
            optional |= _BESIDE_AN_INSTRUCTION
        others = [name for name in found if name not in self.required]
        self._parts = {part: [name] for part, name in parts.items()} | {
            part: present
            for part, names in optional.items()
            if (present := [name for wanted in names if (name := _match(others, wanted))])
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
            parts = {part: _match(found, *names) or "" for part, names in wanted.items()}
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
            if opening := context or turns:
                _add_system(opening, cells)
        except BadRecord as error:
            raise UserError(f"{place}: {error}.") from None
        if str(cells.get("weight")).strip() in _ZERO:
            context, turns = [*context, *turns], []
        return conversation_of(turns, cells.get("tools"), place, context)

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
            raise BadRecord("its last answer is in `chosen`. Set the source's `column` to that")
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


def _add_system(turns: list[Message], cells: dict[str, Any]) -> None:
    """Put the row's system message first. SmolTalk 2 has it among its template's arguments."""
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
    """Make the error for a table without a known column, with the likeliest fix."""
    listed = f"Columns found: {repr(list(found))[:500]}."
    if source.form in _REQUIRED and not source.column:
        needed = " and ".join(repr(names[0]) for names in _REQUIRED[source.form].values())
        return UserError(f"{place}: `form: {source.form}` needs {needed}. {listed}")
    fix = "Set the source's `column` to the one with the text."
    if chosen := _match(found, "chosen", "chosen_messages"):
        fix += f" For the preferred conversations, that is `{chosen}`"
        # Where it holds a text, `column` alone would train on answers without their questions.
        has_prompt = _match(found, "prompt", *_ONLY_IF_ASKED["prompt"])
        form = "alpaca" if _match(found, "instruction") else has_prompt and "prompt-completion"
        fix += f", with `form: {form}`." if form else "."
    elif not source.form and Form.recognised(found, replace(source, form="prompt-completion")):
        fix += " For questions and their answers, set `form: prompt-completion`."
    elif _match(found, "instruction", "prompt"):
        fix += " A conversation needs an answer too, in `output` or `completion`."
    elif not (source.column or source.form):
        fix += " Conversations need `messages`, or an `instruction` or `prompt` with its answer."
    return UserError(f"{place}: no column {source.column or 'text'!r}. {listed} {fix}")
