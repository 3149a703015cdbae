"""Read the two forms that are for preferences and rewards: a pair of answers, and a prompt alone.

Both come out as a `Conversation`. A pair is its chosen side, which carries the rejected answer. A
prompt ends with an empty answer.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from lilm_lightning.data.read.forms import TURN_COLUMNS, Form
from lilm_lightning.data.read.messages import (
    BadRecord,
    Conversation,
    Message,
    holds_known_turns,
    is_empty,
    role_of,
    turn_list,
)
from lilm_lightning.data.read.source import Source, match_column
from lilm_lightning.errors import UserError

_PROMPTS = ("prompt", "instruction", "question", "query", "problem", *TURN_COLUMNS, "input")
# Anthropic's pairs spell out their turns in one text.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_NO_ANSWER = "(no answer)"


def form_of(found: Sequence[str], source: Source) -> "Form | PairForm | PromptForm | None":
    """Return the form that these columns make up, if any. A whole conversation comes first."""
    if form := Form.recognised(found, source):
        return form
    is_open = not (source.form or source.column)
    chosen, rejected = (match_column(found, s, f"{s}_response") for s in ("chosen", "rejected"))
    prompt = match_column(found, *([source.column] if source.column else _PROMPTS))
    if chosen and rejected and (is_open or source.form == "pairs"):
        return PairForm(found, prompt, chosen, rejected, source)
    if prompt and (source.form == "prompts" or (is_open and match_column(found, "prompt"))):
        return PromptForm(found, prompt, source)
    return None


class PromptForm:
    def __init__(self, found: Sequence[str], prompt: str, source: Source) -> None:
        # A label or a weight beside a prompt is for the reward to read.
        beside = [name for name in found if not match_column([name], "label", "weight")]
        self._form = Form(beside, {"prompt": prompt, "answer": _NO_ANSWER}, source)
        self.content = prompt
        self.names = [name for name in self._form.names if name != _NO_ANSWER]

    def conversation(self, row: dict[str, Any], place: str) -> Conversation:
        conversation = self._form.conversation(row | {_NO_ANSWER: ""}, place)
        asked = conversation.messages[:-1]
        if asked and asked[-1]["role"] == "assistant":
            raise UserError(f"{place}: `{self.content}` ends with an answer, so it is no prompt.")
        return _last_answer_only(conversation)._replace(is_prompt=True)


class PairForm:
    def __init__(
        self, found: Sequence[str], prompt: str | None, chosen: str, rejected: str, source: Source
    ) -> None:
        self.content, self._prompt, self._sides = chosen, prompt, (chosen, rejected)
        self._whole = {side: Form(found, {"turns": side}, source) for side in self._sides}
        self._answers = {
            side: Form(found, {"prompt": prompt, "answer": side}, source)
            for side in self._sides
            if prompt
        }
        forms = *self._whole.values(), *self._answers.values()
        self.names = list(dict.fromkeys(name for form in forms for name in form.names))

    def conversation(self, row: dict[str, Any], place: str) -> Conversation:
        prompt = row[self._prompt] if self._prompt else None
        cells = [row[side] for side in self._sides]
        if is_empty(prompt) and all(map(is_empty, cells)):
            return Conversation([], [], [], place)
        if is_empty(prompt) and not any(map(holds_known_turns, cells)):
            row = row | dict(
                zip(self._sides, _implied_turns(cells[0], cells[1], place), strict=True)
            )
        chosen, rejected = (self._side(row, side, prompt, place) for side in self._sides)
        for name, side in zip(self._sides, (chosen, rejected), strict=True):
            if len(side.messages) < 2 or side.messages[-1]["role"] != "assistant":
                raise UserError(f"{place}: `{name}` does not end with an answer to a prompt.")
        chosen = _last_answer_only(chosen)._replace(rejected=rejected.messages[-1])
        # Published sets have a few such pairs. They are counted when the rows are packed.
        if chosen.messages[:-1] != rejected.messages[:-1]:
            return chosen._replace(loss_mask=[False] * len(chosen.messages))
        return chosen

    def _side(self, row: dict[str, Any], side: str, prompt: Any, place: str) -> Conversation:
        is_whole = is_empty(prompt) or (_opens_a_chat(row[side]) and not holds_known_turns(prompt))
        return (self._whole if is_whole else self._answers)[side].conversation(row, place)


def _last_answer_only(conversation: Conversation) -> Conversation:
    last = len(conversation.messages) - 1
    return conversation._replace(loss_mask=[number == last for number in range(last + 1)])


def _opens_a_chat(cell: Any) -> bool:
    try:
        return holds_known_turns(cell) and role_of(next(turn_list(cell))) != "assistant"
    except (BadRecord, StopIteration):  # Its form says what is wrong with it.
        return False


def _implied_turns(chosen: Any, rejected: Any, place: str) -> list[list[Message]]:
    """Turn two whole texts into turns. The prompt is the words that they both start with."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        raise UserError(f"{place}: a pair needs two texts, or two lists of turns.")
    if _SPEAKER.match(chosen) and _SPEAKER.match(rejected):
        return [_spelt_out_turns(text) for text in (chosen, rejected)]
    start = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are no paths)
    shared = re.match(r"(.*\S)\s", start, re.DOTALL)
    if not shared:
        raise UserError(
            f"{place}: the pair has no prompt, and its two texts start differently.\n"
            "Give it a `prompt`, or set the source's `column` to the one that holds it."
        )
    asked = {"role": "user", "content": shared[1]}
    answers = (text[shared.end() :] for text in (chosen, rejected))
    return [[asked, {"role": "assistant", "content": answer}] for answer in answers]


def _spelt_out_turns(text: str) -> list[Message]:
    parts = _SPEAKER.split(text)[1:]
    return [{"role": r, "content": said} for r, said in zip(parts[::2], parts[1::2], strict=True)]
