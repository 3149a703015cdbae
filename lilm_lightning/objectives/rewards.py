"""Calling a scorer or a reward, which is `def score(answer: str, record: dict) -> float`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from lilm_lightning.data.read.messages import Message
from lilm_lightning.redaction import redact

Scorer = Callable[[str, "Record"], Any]


class Record(dict[str, Any]):
    """A table's row, with what was read from it whatever its form.

    Attributes:
        parse: Turns an answer into a message, with its `content` and any `tool_calls`.
    """

    def __init__(
        self, row: Mapping[str, Any], expected: str | None, parse: Callable[[str], Message]
    ):
        super().__init__(row)
        self._expected, self.parse = expected, parse

    @property
    def expected(self) -> str:
        """The row's own answer, as the model would write it."""
        if self._expected is None:
            raise ValueError(
                "the record is a prompt without an answer. To read one, set the source's "
                "`form: prompt-completion`, with `column` for the answer"
            )
        return self._expected


def call_scorer(scorer: Scorer, answer: str, record: Record) -> float | str:
    """Give the score, or else what went wrong."""
    try:
        value = scorer(answer, record)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            return f"it returned {redact(repr(value)):.80}, which is no finite number"
        return float(value)
    except (Exception, SystemExit) as error:  # A scorer may run the code that the model wrote.
        return str(redact(f"{type(error).__name__}: {error}"))[:300]
