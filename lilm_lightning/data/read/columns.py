"""What a row of a table says: text, a conversation, or token ids and which are targets."""

import re
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from lilm_lightning.data.read.forms import TURN_COLUMNS, Form, missing_columns, spelling
from lilm_lightning.data.read.messages import Conversation, holds_turns, is_empty, is_turn_list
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
_SPELT_LIST = re.compile(r"\s*(\[\s*(-?\d|true|false)|-?\d+([,\s]+-?\d+){2})", re.IGNORECASE)


class OnceMisread(UserError):
    """The first readers accepted this row, so a run that began under them goes on with them."""


class BadLabels(OnceMisread):
    """A row's labels cannot be followed."""


class Record(NamedTuple):
    #: Such as "a.jsonl, line 7".
    place: str
    #: Text, token ids or a `Conversation`, unless the row is at fault.
    content: Any
    #: For each id, whether it is a target. None where the row does not say.
    scored: list[bool] | None = None


def _plain_column(found: Sequence[str], source: Source) -> str | None:
    if source.form not in (None, "text"):
        return None
    return spelling(found, source.column) if source.column else spelling(found, "text", _IDS)


def find_column(found: Sequence[str], source: Source) -> str | None:
    form = Form.recognised(found, source)
    return _plain_column(found, source) or (form.content if form else None)


class Columns:
    """Those of a table's columns that bear on what is trained on."""

    def __init__(self, found: Sequence[str], source: Source, place: str) -> None:
        if (content := find_column(found, source)) is None:
            raise missing_columns(found, source, place)
        self.content = content
        #: Whether the columns show that each row is a conversation. If not, a value may show it.
        self.is_form = _plain_column(found, source) is None
        self._form = Form.recognised(found, source) if self.is_form or source.column else None
        self._may_spell_turns = spelling([content], *TURN_COLUMNS, "chosen") is not None
        #: `datasets.map` leaves the text beside the ids that it made from it.
        self.ids = content if source.column else spelling(found, _IDS) or content
        plain = self.ids.strip().casefold()
        # chosen_input_ids goes with chosen_labels.
        prefix = plain.removesuffix(_IDS) if plain.endswith(_IDS) else ""
        labels = () if source.readers_version == 1 else (*_LABELS, *_TARGET_MASKS)
        self._companions = {
            kind: name
            for kind in (_ATTENTION, *labels)
            if (name := spelling(found, prefix + kind)) and name != self.ids
        }
        if self._companions.keys() <= {_ATTENTION}:
            self.ids = content
        if self.is_form:
            self.ids, self._companions = content, {}
        parts = self._form.names if self._form else []
        self.names = list(dict.fromkeys([content, self.ids, *self._companions.values(), *parts]))
        if repeated := [name for name in self.names if found.count(name) > 1]:
            raise UserError(
                f"{place}: several columns are called {repeated[0]!r}. Rename all but one."
            )
        self._is_strict = source.readers_version != 1
        self._has_ids = self.ids.strip().casefold().endswith(_IDS)
        #: A table that was joined from two has the columns of both, and each row fills one kind.
        self._other = None
        if self._is_strict and not (source.column or source.form or self._has_ids):
            rest = [name for name in found if name != content and found.count(name) == 1]
            if other := Form.recognised(rest, source):
                self._other, self.names = other, list(dict.fromkeys(self.names + other.required))

    def record(self, row: dict[str, Any], place: str) -> Record:
        record = self._read(row, place)
        said = record.content
        is_blank = not said.messages if isinstance(said, Conversation) else is_empty(said)
        if self._other and is_blank and self._other.is_filled(row):
            raise OnceMisread(
                f"{place}: `{self.content}` is empty, but `{self._other.content}` starts a "
                "conversation. Set the source's `form` to the kind of row to read, or list the "
                "source twice with a `form` for each kind."
            )
        return record

    def _read(self, row: dict[str, Any], place: str) -> Record:
        content, ids = row[self.content], row[self.ids]
        has_turns = holds_turns if self._may_spell_turns else is_turn_list
        if self._form and (self.is_form or has_turns(content)):
            return Record(place, self._form.conversation(row, place))
        if self._is_strict and (self._has_ids or isinstance(ids, list)):
            self._refuse_spelt_lists(row, place)
        if not isinstance(ids, list) or not self._companions:
            return Record(place, content)
        ids, scored = self._masked(ids, row, place)
        if self.ids == self.content:
            return Record(place, ids, scored)
        if scored and not all(scored[1:]):
            raise BadLabels(
                f"{place} has both text and token ids of which only some are labelled. Set the "
                f"source's `column` to {self.ids} to train on those, or {self.content} for all."
            )
        return Record(place, content)

    def _refuse_spelt_lists(self, row: dict[str, Any], place: str) -> None:
        """Ids would be read as digits, and labels as the class of the whole row."""
        spelt = [name for name in self._companions.values() if _is_spelt_list(row[name])]
        if self.ids == self.content and isinstance(ids := row[self.ids], str) and ids.strip():
            spelt.insert(0, self.ids)
        if spelt:
            raise OnceMisread(
                f"{place}: {spelt[0]} is the text {row[spelt[0]][:40]!r}. Store it as a list of "
                "numbers, without quotes around it."
            )

    def _masked(
        self, ids: list[Any], row: dict[str, Any], place: str
    ) -> tuple[list[Any], list[bool] | None]:
        """The ids that are not padding, and which of them every column of labels counts."""
        real: list[Any] = [True] * len(ids)
        scored = None
        for kind, name in self._companions.items():
            if not isinstance(values := row[name], list):
                continue  # the class or weight of a whole row says nothing of its tokens
            if len(values) != len(ids):
                raise BadLabels(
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
                raise BadLabels(
                    f"{place}: {name} may hold only 0 and 1, since all targets weigh the same."
                )
            scored = list(map(min, scored, counted)) if scored else counted
        return list(compress(ids, real)), scored and list(compress(scored, real))


def _is_spelt_list(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_SPELT_LIST.match(cell))


def _labelled(ids: list[Any], labels: list[Any], place: str) -> list[bool]:
    for position, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, _NO_LABEL):
            shifted = all(a in (b, _NO_LABEL) for a, b in zip(labels, ids[1:], strict=False))
            raise BadLabels(
                f"{place} has {label!r} at position {position}, where the token is {token!r}. "
                + "The labels look shifted by one, which training does itself. " * shifted
                + f"A label must be its own token's id, or {_NO_LABEL} to leave the token unscored."
            )
    return [label != _NO_LABEL for label in labels]
