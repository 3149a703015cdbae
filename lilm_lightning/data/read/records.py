"""Decide what a row of a table holds, whatever the file's format.

A row is text, token ids with a loss mask, or a conversation. The names of its columns decide:
`text` comes first, then `input_ids`, then the `forms`. A row that reads in two ways is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple, get_args

from lilm_lightning.data.read.forms import TURN_COLUMNS, Form
from lilm_lightning.data.read.messages import Conversation, holds_turns, is_empty, is_turn_list
from lilm_lightning.data.read.pairs_and_prompts import form_of
from lilm_lightning.data.read.source import FormName, Source, match_column
from lilm_lightning.data.read.splits import split_named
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


class Record(NamedTuple):
    """What one row of a table says."""

    #: Such as "a.jsonl, line 7".
    place: str
    #: Text, token ids or a `Conversation`, unless the row is at fault.
    content: Any
    #: For each id, whether it is a target. None where the row does not say.
    loss_mask: list[bool] | None = None
    #: "train", "validation" or "test", if a `split` column says so.
    split: str = ""


def _plain_column(found: Sequence[str], source: Source) -> str | None:
    if source.form not in (None, "text"):
        return None
    return match_column(found, *([source.column] if source.column else ["text", _IDS]))


def content_column(found: Sequence[str], source: Source) -> str | None:
    """Return the column that holds a table's content, or None if it has none."""
    if plain := _plain_column(found, source):
        return plain
    form = form_of(found, source)
    return form.content if form else None


def _other_form(found: Sequence[str], content: str, source: Source) -> tuple[Form | None, str]:
    """Find a conversation beside a table's content, and the `form` that would read it."""
    is_text = match_column([content], "text")
    rest = [name for name in found if (is_text or name != content) and found.count(name) == 1]
    for name in get_args(FormName):
        if form := Form.recognised(rest, replace(source, form=name)):
            return form, name
    return None, ""


class Columns:
    """The columns of a table that bear on what is trained on."""

    #: The names of the columns that say which tokens are targets.
    label_columns: ClassVar[Sequence[str]] = (*_LABELS, *_TARGET_MASKS)
    #: Whether to refuse what can be read in two ways. A run that began without that goes on so.
    is_strict: ClassVar[bool] = True

    def __init__(self, found: Sequence[str], source: Source, place: str) -> None:
        if (content := content_column(found, source)) is None:
            wanted = f"for `form: {source.form}`" if source.form else repr(source.column or "text")
            raise UserError(
                f"{place}: no column {wanted}. Columns found: {repr(list(found))[:500]}. Set the "
                "source's `column` to the one with the text or the turns. For questions and their "
                "answers, set `form: prompt-completion`, with `column` for the answer."
            )
        self.content = content
        #: Whether the columns show that each row is a conversation. If not, a value may show it.
        self.is_form = _plain_column(found, source) is None
        self._form = form_of(found, source) if self.is_form or source.column else None
        self._may_hold_turns_as_text = match_column([content], *TURN_COLUMNS, "chosen") is not None
        #: `datasets.map` leaves the text beside the ids that it made from it.
        self.ids = content if source.column else match_column(found, _IDS) or content
        plain = self.ids.strip().casefold()
        # chosen_input_ids goes with chosen_labels.
        prefix = plain.removesuffix(_IDS) if plain.endswith(_IDS) else ""
        self._masks = {
            kind: name
            for kind in (_ATTENTION, *self.label_columns)
            if (name := match_column(found, prefix + kind)) and name != self.ids
        }
        if self._masks.keys() <= {_ATTENTION}:
            self.ids = content
        if self.is_form:
            self.ids, self._masks = content, {}
        self.has_ids = self.ids.strip().casefold().endswith(_IDS)
        self._other: Form | None = None
        self._split_column = None
        if self.is_strict and not (source.column or source.form or self.has_ids):
            self._other, self._other_name = _other_form(found, content, source)
        if self.is_strict and not source.split:
            self._split_column = match_column(found, "split")
        parts = self._form.names if self._form else []
        others = self._other.required if self._other else []
        names = content, self.ids, *self._masks.values(), *parts, *others, self._split_column
        self.names = list(dict.fromkeys(filter(None, names)))
        if repeated := [name for name in self.names if found.count(name) > 1]:
            raise UserError(
                f"{place}: several columns are called {repeated[0]!r}. Rename all but one."
            )

    def record(self, row: dict[str, Any], place: str) -> Record:
        """Read one row. `place` names it in messages."""
        record = self._read(row, place)
        if self._other and self._other.is_filled(row):
            self._refuse_other_form(self._other, record, row)
        if self._split_column:
            return record._replace(split=split_named(str(row[self._split_column])))
        return record

    def _refuse_other_form(self, other: Form, record: Record, row: dict[str, Any]) -> None:
        """Refuse a row whose other columns hold a conversation that its content leaves out."""
        place, said = record.place, record.content
        if not said.messages if isinstance(said, Conversation) else is_empty(said):
            raise UserError(
                f"{place}: `{self.content}` is empty, but `{other.content}` starts a "
                "conversation. Set the source's `form` to the kind of row to read, or list the "
                "source twice with a `form` for each kind."
            )
        if not isinstance(said, str):
            return
        # Many tables have their conversation once more, laid out in `text`.
        cells = dict.fromkeys(other.names) | {name: row[name] for name in other.required}
        turns = other.conversation(cells, place).messages
        text = "".join(said.split())
        if any("".join(turn["content"].split()) not in text for turn in turns):
            raise UserError(
                f"{place}: reading `{self.content}` alone would leave out a conversation in "
                f"`{'` and `'.join(other.required)}`.\nSet the source's `form: text` for that, or "
                f"`form: {self._other_name}` to train on the conversation. Any other column that "
                "is part of its question must then be named `input`."
            )

    def _read(self, row: dict[str, Any], place: str) -> Record:
        content, ids = row[self.content], row[self.ids]
        has_turns = holds_turns if self._may_hold_turns_as_text else is_turn_list
        if self._form and (self.is_form or has_turns(content)):
            return Record(place, self._form.conversation(row, place))
        if self.is_strict and (self.has_ids or isinstance(ids, list)):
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
                # The class or weight of a whole row says nothing of its tokens.
                if self.is_strict and "mask" in kind and not is_empty(values):
                    raise UserError(f"{place}: {name} is {values!r}. Give a 0 or 1 for each token.")
                continue
            if len(values) != len(ids):
                raise UserError(
                    f"{place}: {name} has {len(values)} values, but {self.ids} has {len(ids)}. "
                    "Give one value for each token, or remove that column."
                )
            if kind == _ATTENTION and (not self.is_strict or _is_binary(values)):
                real = values
                continue
            if kind in _LABELS:
                counted = _labelled(ids, values, f"{place}: {name}")
            elif _is_binary(values):
                counted = list(map(bool, values))
            else:
                raise UserError(f"{place}: {name} may hold only 0 and 1. Mend or remove it.")
            loss_mask = list(map(min, loss_mask, counted)) if loss_mask else counted
        return list(compress(ids, real)), loss_mask and list(compress(loss_mask, real))


class EveryColumn(Columns):
    """Reads the columns that training has no use for too, and keeps the row."""

    def __init__(self, found: Sequence[str], source: Source, place: str) -> None:
        super().__init__(found, source, place)
        self.names = [name for name in found if found.count(name) == 1]

    def record(self, row: dict[str, Any], place: str) -> Record:
        record = super().record(row, place)
        if isinstance(record.content, Conversation):
            cells = {name.strip(): cell for name, cell in row.items()}  # As in "prompt, city".
            return record._replace(content=record.content._replace(row=cells))
        return record


def _is_binary(values: list[Any]) -> bool:
    return all(value in (0, 1) for value in values)


def _is_list_as_text(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_LIST_AS_TEXT.match(cell))


def _labelled(ids: list[Any], labels: list[Any], place: str) -> list[bool]:
    for position, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, _NO_LABEL):
            raise UserError(
                f"{place} has {label!r} at position {position}, where the token is {token!r}. A "
                f"label must be its own token's id, not shifted, or {_NO_LABEL} for no target."
            )
    return [label != _NO_LABEL for label in labels]
