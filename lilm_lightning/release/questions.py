"""Read a file of conversations to answer, with the readers of training data."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lilm_lightning.data.read.files import describe_file
from lilm_lightning.data.read.forms import TURN_COLUMNS
from lilm_lightning.data.read.messages import Conversation, conversation_of
from lilm_lightning.data.read.records import Columns, Record
from lilm_lightning.data.read.source import Source, match_column
from lilm_lightning.data.read.tables import TABLE_READERS
from lilm_lightning.errors import UserError

_QUESTIONS = ("prompt", "instruction")
# The readers expect an answer beside a question, so each row gets a placeholder.
_PLACEHOLDER = {"output": "-"}
# Its own answer, and what is said of that, play no part.
_IGNORED = (
    *("completion", "output", "response", "answer", "chosen"),
    *("label", "kto_tag", "text", "input_ids"),
)


class _QuestionColumns(Columns):
    """The columns of a table whose questions need not have answers."""

    def __init__(self, found: Sequence[str], source: Source, place: str) -> None:
        has_turns = match_column(found, *TURN_COLUMNS)
        if not (has_turns or match_column(found, *_QUESTIONS)):
            raise UserError(
                f"{place}: no column holds a question. Columns found: {repr(list(found))[:500]}. "
                "Name it `prompt` for a user's text, or `messages` for a conversation."
            )
        self._added = {} if has_turns else _PLACEHOLDER
        asked = [name for name in found if not match_column([name], *_IGNORED)]
        super().__init__([*asked, *self._added], source, place)
        self.names = [name for name in self.names if name not in self._added]

    def record(self, row: dict[str, Any], place: str) -> Record:
        return super().record(row | self._added, place)


def read_questions(path: Path) -> list[Conversation]:
    """Read each row without the answers that end it. In a text file, each line is a question."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a folder or a pipe. Save the questions in one file.")
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    questions = []
    for place, content in _rows(path):
        if isinstance(content, str):
            content = conversation_of([{"role": "user", "content": content}], None, place)
        if not isinstance(content, Conversation):
            raise UserError(f"{place}: expected a conversation, but found {content!r:.80}.")
        while content.messages and content.messages[-1]["role"] == "assistant":
            content.messages.pop()
            content.loss_mask.pop()
        questions.append(content)
    if not questions:
        raise UserError(f"{path} holds no questions.")
    return questions


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    source = Source(str(path))
    file = describe_file(source.path, source, size=None, stamp="")
    if file.format in TABLE_READERS:
        for record in TABLE_READERS[file.format](file, source, _QuestionColumns):
            yield record.place, record.content
        return
    with file.open_text(None) as text:
        for number, line in enumerate(text, 1):
            if line.strip():
                yield f"{path}, line {number}", line.rstrip("\n")
