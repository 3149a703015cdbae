"""What a row of a table says: its text, or its token ids and which of them are targets."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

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
_CONVERSATIONS = ("messages", "conversations", "conversation")


class Record(NamedTuple):
    #: Such as "a.jsonl, line 7".
    place: str
    #: Text or token ids, unless the row is at fault.
    content: Any
    #: For each id, whether it is a target. None where the row does not say.
    scored: list[bool] | None = None


def _spelling(found: Sequence[str], wanted: str) -> str | None:
    if wanted in found:
        return wanted
    return next((name for name in found if name.strip().casefold() == wanted.casefold()), None)


def find_column(found: Sequence[str], source: Source) -> str | None:
    if source.column:
        return _spelling(found, source.column)
    return _spelling(found, "text") or _spelling(found, _IDS)


class Columns:
    """Those of a table's columns that bear on what is trained on."""

    def __init__(self, found: Sequence[str], source: Source, place: str) -> None:
        if (content := find_column(found, source)) is None:
            if not source.column and (name := next(filter(found.count, _CONVERSATIONS), None)):
                raise _conversations(f"{place}, column {name!r}")
            raise UserError(
                f"{place}: no column {source.column or 'text'!r}. Columns found: "
                f"{repr(list(found))[:500]}. Set the source's `column` to the one with the text."
            )
        self.content = content
        #: `datasets.map` leaves the text beside the ids that it made from it.
        self.ids = content if source.column else _spelling(found, _IDS) or content
        plain = self.ids.strip().casefold()
        # chosen_input_ids goes with chosen_labels.
        prefix = plain.removesuffix(_IDS) if plain.endswith(_IDS) else ""
        self._companions = {
            kind: name
            for kind in (_ATTENTION, *_LABELS, *_TARGET_MASKS)
            if (name := _spelling(found, prefix + kind)) and name != self.ids
        }
        if self._companions.keys() <= {_ATTENTION}:
            self.ids = content
        self.names = list(dict.fromkeys([content, self.ids, *self._companions.values()]))
        if repeated := [name for name in self.names if found.count(name) > 1]:
            raise UserError(
                f"{place}: several columns are called {repeated[0]!r}. Rename all but one."
            )

    def record(self, row: dict[str, Any], place: str) -> Record:
        content, ids = row[self.content], row[self.ids]
        if isinstance(content, list) and content and isinstance(content[0], dict):
            raise _conversations(f"{place}, column {self.content!r}")
        if not isinstance(ids, list) or not self._companions:
            return Record(place, content)
        ids, scored = self._masked(ids, row, place)
        if self.ids == self.content:
            return Record(place, ids, scored)
        if scored and not all(scored[1:]):
            raise UserError(
                f"{place} has both text and token ids of which only some are labelled. Set the "
                f"source's `column` to {self.ids} to train on those, or {self.content} for all."
            )
        return Record(place, content)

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
            scored = list(map(min, scored, counted)) if scored else counted
        return list(compress(ids, real)), scored and list(compress(scored, real))


def _labelled(ids: list[Any], labels: list[Any], place: str) -> list[bool]:
    for position, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, _NO_LABEL):
            shifted = all(a in (b, _NO_LABEL) for a, b in zip(labels, ids[1:], strict=False))
            raise UserError(
                f"{place} has {label!r} at position {position}, where the token is {token!r}. "
                + "The labels look shifted by one, which training does itself. " * shifted
                + f"A label must be its own token's id, or {_NO_LABEL} to leave the token unscored."
            )
    return [label != _NO_LABEL for label in labels]


def _conversations(place: str) -> UserError:
    return UserError(
        f"{place}: conversations cannot be trained on as they are. Apply a chat template, and "
        "save the result as a `text` column, or as `input_ids` and `labels`."
    )
