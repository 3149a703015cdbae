"""Comparisons as text: for a terminal, for Markdown, and for programs."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from lilm_lightning.escaping import aligned, markdown_text, printable
from lilm_lightning.studies.compare import ladder, notes, tables
from lilm_lightning.studies.compare.comparison import Comparison, Row
from lilm_lightning.studies.compare.latex import as_latex
from lilm_lightning.studies.sweep.labels import label


def as_terminal(comparisons: Sequence[Comparison]) -> str:
    columns = tables.columns(comparisons)
    lines = aligned(tables.lines(columns), ["<" if column.is_text else ">" for column in columns])
    lines += ["", printable(notes.legend(comparisons))]
    for heading, entries in notes.sections(comparisons).items():
        lines += [f"{heading}:", *(printable(f"  {name}: {text}") for name, text in entries)]
    return "\n".join(lines) + "\n"


def as_markdown(comparisons: Sequence[Comparison]) -> str:
    columns = tables.columns(comparisons)
    header, *body = [list(map(markdown_text, line)) for line in tables.lines(columns)]
    rule = ["---" if column.is_text else "---:" for column in columns]
    lines = [f"| {' | '.join(line)} |" for line in (header, rule, *body)]
    lines += ["", markdown_text(notes.legend(comparisons))]
    for heading, entries in notes.sections(comparisons).items():
        lines += ["", f"{heading}:", ""]
        lines += [f"- {markdown_text(f'{name}: {text}')}" for name, text in entries]
    return "\n".join(lines) + "\n"


def _record(row: Row, comparison: Comparison) -> dict[str, Any]:
    gap = row.difference
    low, high = row.interval or (None, None)
    gap_low, gap_high = (gap and gap.interval) or (None, None)
    return {
        **({"rung": row.variant.rung} if comparison.is_ladder else {}),
        "variant": row.variant.name,
        "metric": comparison.metric,
        "mean": row.mean,
        "mean_low": low,
        "mean_high": high,
        "difference": gap and gap.mean,
        "difference_low": gap_low,
        "difference_high": gap_high,
        "p_value": gap and gap.p_value,
        "verdict": row.verdict,
        "overlap": comparison.overlap(row),
        "seeds": len(row.scores),
        "seeds_needed": gap and gap.seeds_needed,
        "parameters": row.parameters,
        "tokens": row.tokens,
        "flops": row.flops,
        "tokens_per_second": row.average("perf/tokens_per_second"),
        "settings": row.settings,
        "notes": row.notes,
        "includes_seeds": not gap.is_single if gap and gap.interval else None,
        "includes_examples": bool(gap.example_errors) if gap and gap.interval else None,
    }


def _records(comparisons: Sequence[Comparison]) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Give flat fields for each metric of each row. A ladder's trend is for the first metric."""
    first = comparisons[0]
    across = ladder.records(first) if first.is_ladder else {}
    for comparison in comparisons:
        for row in comparison.rows:
            trend = across.get(row.variant.name, {})
            trend = trend if comparison is first else dict.fromkeys(trend)
            yield row, _record(row, comparison) | trend


def as_json(comparisons: Sequence[Comparison]) -> str:
    records = [
        record
        | {
            "scores": row.scores,
            "runs": {run.seed: str(run.path) for run in row.variant.runs},
            "missing": [asdict(run) for run in row.missing],
            "trials": [asdict(trial) for trial in row.variant.trials],
        }
        for row, record in _records(comparisons)
    ]
    return json.dumps(records, indent=2) + "\n"


def _cell(value: Any) -> Any:
    """Escape text that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else value


def as_csv(comparisons: Sequence[Comparison]) -> str:
    records = [
        record | {"settings": label(row.settings), "notes": " ".join(row.notes)}
        for row, record in _records(comparisons)
    ]
    text = io.StringIO()
    # Text is quoted, so that it stays one cell where the separator is a semicolon.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(records[0])
    writer.writerows(map(_cell, record.values()) for record in records)
    return text.getvalue()


FORMATS: dict[str, Callable[[Sequence[Comparison]], str]] = {
    "table": as_terminal,
    "json": as_json,
    "csv": as_csv,
    "markdown": as_markdown,
    "latex": as_latex,
}
