"""metrics.jsonl: a line for each step and group of metrics."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from lilm_lightning.atomic import PARSE_ERRORS, explain_write_errors, replacing
from lilm_lightning.errors import warn_once

#: By metric and step, the value.
Curves = dict[str, dict[int, float]]


class Row(NamedTuple):
    step: int
    time: float
    metrics: dict[str, float]


class MetricLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        #: The curves that were asked for, as far as the byte at `_offset`.
        self._curves: Curves = {}
        self._offset = 0

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        with explain_write_errors(self.path), self.path.open("ab") as file:
            file.write(_line(Row(step, time.time(), dict(metrics))))

    def flush_to_disk(self) -> None:
        with explain_write_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in self.rows_from(0))

    def rows_from(self, offset: int) -> Iterator[tuple[Row, int]]:
        """Yield each row after a byte offset, with the offset of the next."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.strip():
                    continue
                try:
                    fields = json.loads(line)
                    step, moment = int(fields.pop("step")), float(fields.pop("time"))
                    metrics = {key: float(value) for key, value in fields.items()}
                except PARSE_ERRORS:
                    if not line.endswith(b"\n"):
                        return  # Still being written, or cut short by a kill.
                    warn_once(f"{self.path} has a damaged line, which is left out.")
                    continue
                yield Row(step, moment, metrics), file.tell()

    def curve(self, metric: str) -> dict[int, float]:
        """Give a metric by step. Every save asks, so asking again parses only the new lines."""
        if metric not in self._curves:
            self._curves[metric], self._offset = {}, 0
        for row, offset in self.rows_from(self._offset):
            self._offset = offset
            for name in self._curves.keys() & row.metrics.keys():
                self._curves[name][row.step] = row.metrics[name]
        return self._curves[metric]

    def curves(self) -> Curves:
        curves: Curves = {}
        for row in self.rows():
            for metric, value in row.metrics.items():
                curves.setdefault(metric, {})[row.step] = value
        return curves

    def final(self) -> dict[str, float]:
        """Give each metric's latest value, but no score that the last validation lacks."""
        rows = list(self.rows())
        scored = (row.step for row in rows if row.metrics.keys() & {"val/loss", "test/loss"})
        since = max(scored, default=0)
        return {
            key: value
            for row in rows
            for key, value in row.metrics.items()
            if row.step >= since or key.startswith("train/")
        }

    def rewind(self, step: int) -> None:
        """Forget the steps after `step`, which a resumed run is about to take again."""
        with replacing(self.path) as file:
            file.writelines(_line(row) for row in self.rows() if row.step <= step)
        self._curves.clear()


def _line(row: Row) -> bytes:
    # JSON has no NaN or infinity, so those go as the strings that float() reads back.
    values = {key: v if math.isfinite(v) else str(v) for key, v in row.metrics.items()}
    return json.dumps({"step": row.step, **values, "time": round(row.time, 3)}).encode() + b"\n"
