"""What rounding the weights cost: each held-out score before and after."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from lilm_lightning.escaping import aligned, markdown_text
from lilm_lightning.runs.scores import Examples

_COLUMNS = ("metric", "before", "after", "change", "standard error", "measured on")


class Change(NamedTuple):
    before: float
    after: float
    #: Of the difference, from the choice of examples. A single example has none.
    stderr: float | None
    measured_on: str

    @classmethod
    def between(cls, before: Examples, after: Examples, measured_on: str) -> Self:
        """Compare two scores of the same examples, in pairs."""
        total, number = sum(before.counts), len(before.counts)
        old, new = sum(before.sums) / total, sum(after.sums) / total
        pairs = zip(before.sums, after.sums, before.counts, strict=True)
        squares = sum((b - a - (new - old) * count) ** 2 for a, b, count in pairs)
        stderr = math.sqrt(squares * number / (number - 1)) / total if number > 1 else None
        return cls(old, new, stderr, measured_on)


@dataclass
class Cost:
    #: By metric. They name no source, as they go into the export.
    changes: dict[str, Change] = field(default_factory=dict)
    #: What could not be measured, and why. They may name files, so they are only printed.
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        table = aligned([_COLUMNS, *self._rows()], "<>>>><")
        title = ["The cost of quantising, on held-out text:"]
        return [*(title + [f"  {row}" for row in table] if self.changes else []), *self.notes]

    def markdown(self) -> str:
        if not self.changes:
            return "The cost of quantising was not measured."
        rows = [_COLUMNS, ["---"] * len(_COLUMNS)]
        rows += [[markdown_text(metric), *cells] for metric, *cells in self._rows()]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"The cost of quantising, on held-out text:\n\n{table}"

    def metadata(self) -> dict[str, float | str]:
        """Give a GGUF's keys. They are rounded, so that a second export is the same file."""
        return {
            f"lilm.quantisation_cost.{metric}.{key}": (
                round(value, 4) if isinstance(value, float) else value
            )
            for metric, change in self.changes.items()
            for key, value in change._asdict().items()
            if value is not None
        }

    def _rows(self) -> list[list[str]]:
        rows = []
        for metric, (before, after, stderr, measured_on) in self.changes.items():
            figures = f"{before:.4f}", f"{after:.4f}", f"{after - before:+.4f}"
            rows.append([metric, *figures, "" if stderr is None else f"{stderr:.4f}", measured_on])
        return rows
