"""What goes under a comparison's table: one legend, and a few lines about the variants."""

from collections.abc import Sequence

from lilm_lightning.studies.compare import ladder
from lilm_lightning.studies.compare.comparison import Comparison, Row
from lilm_lightning.studies.compare.statistics import FALSE_WINNERS
from lilm_lightning.studies.sweep.labels import label
from lilm_lightning.studies.sweep.study import Settings, flat_key

#: Whom a line is about, and its text.
Line = tuple[str, str]


def legend(comparisons: Sequence[Comparison]) -> str:
    """Say which way is better, and what the table's intervals mean."""
    directions = {c.metric: "higher" if c.higher_is_better else "lower" for c in comparisons}
    text = _by_metric({metric: f"{word} is better" for metric, word in directions.items()})
    text = f"{text[0].upper()}{text[1:]}."
    if not (sources := {c.metric: over for c in comparisons if (over := _noise_sources(c))}):
        return text
    rows, tests = [row for c in comparisons for row in c.rows], comparisons[0].tests
    levels = ["95% for a mean"] if any(row.interval for row in rows) else []
    if any(row.difference and row.difference.interval for row in rows):
        gaps = f"the {tests} differences together" if tests > 1 else "the difference"
        levels.append(f"{1 - FALSE_WINNERS:.0%} for {gaps}")
    return f"{text} Intervals are {_by_metric(sources)}: {', '.join(levels)}."


def _noise_sources(comparison: Comparison) -> str:
    """Say what a metric's intervals are over. Empty if it has none."""
    gaps = [row.difference for row in comparison.rows if row.difference]
    means = [row for row in comparison.rows if row.interval]
    found = ["seeds"] if any(len(row.scores) > 1 for row in means) else []
    if any(g.example_errors and g.interval for g in gaps) or any(r.example_errors for r in means):
        found.append("questions" if comparison.asks_questions else "examples")
    return f"over {' and '.join(found)}" if found else ""


def _by_metric(phrases: dict[str, str]) -> str:
    """Give the phrase of all metrics, or else each phrase with the metrics that it holds for."""
    metrics: dict[str, list[str]] = {}
    for metric, phrase in phrases.items():
        metrics.setdefault(phrase, []).append(metric)
    if len(metrics) == 1:
        return next(iter(metrics))
    return ", and ".join(f"{phrase} for {', '.join(own)}" for phrase, own in metrics.items())


def sections(comparisons: Sequence[Comparison]) -> dict[str, list[Line]]:
    """Give the lines under each heading that has any. A ladder's are about the first metric."""
    first = comparisons[0]
    rows, rungs = first.rows, len(first.rungs)
    settings = [(row, label(own)) for row in rows if (own := _unsaid_settings(row, rows))]
    chosen = [(row, label(own)) for row in rows if (own := _choice(row, rows))]
    notes = [(row, note) for c in comparisons for row in c.rows for note in row.notes]
    found = ladder.sections(first) if first.is_ladder else {}
    remarks = found.pop("Notes", [])
    found |= {
        "Settings that differ": _named(settings, rungs),
        "Chosen by tuning": _named(chosen, rungs),
        "Notes": [*_named(notes, rungs), *remarks, *_seeds_needed(first)],
    }
    everyone = {row.variant.name for row in rows}
    return {heading: _merged(lines, everyone) for heading, lines in found.items() if lines}


def _choice(row: Row, rows: Sequence[Row]) -> Settings:
    """Give what tuning chose for a row: by its own trials, or by those of another rung."""
    if row.variant.trials:
        return next((trial.choice for trial in row.variant.trials if trial.is_chosen), {})
    trials = (t for r in rows if r.variant.name == row.variant.name for t in r.variant.trials)
    tuned = {flat_key(key) for trial in trials for key in trial.choice}
    return {key: value for key, value in row.settings.items() if key in tuned}


def _unsaid_settings(row: Row, rows: Sequence[Row]) -> Settings:
    """Give a row's differing settings, without those that its tuning or its name shows."""
    tuned, name = set(map(flat_key, _choice(row, rows))), f", {row.variant.name}, "

    def is_in_name(text: str) -> bool:
        return f", {text}, " in name or f", {text.removesuffix('.0')}, " in name

    return {
        key: value
        for key, value in row.settings.items()
        if key not in tuned and not is_in_name(label({key: value}))
    }


def _seeds_needed(comparison: Comparison) -> list[Line]:
    counts = [
        f"{row.difference.seeds_needed} for {row.variant.title}"
        for row in comparison.rows
        if row.difference and row.difference.seeds_needed
    ]
    text = f"to show such a difference in {comparison.metric}, about {'; '.join(counts)}."
    return [("seeds needed", text)] if counts else []


def _named(lines: list[tuple[Row, str]], rungs: int) -> list[Line]:
    """Name each line's variant, with its rung unless the line holds at every rung."""
    found = dict.fromkeys((row.variant.name, row.variant.title, text) for row, text in lines)
    plain = [(name, text) for name, _, text in found]
    return [
        (name if plain.count((name, text)) >= rungs else title, text) for name, title, text in found
    ]


def _merged(lines: list[Line], everyone: set[str]) -> list[Line]:
    """Give each text once, with all the names that have it."""
    names: dict[str, list[str]] = {}
    for name, text in dict.fromkeys(lines):
        names.setdefault(text, []).append(name)
    return [
        ("all variants" if len(own) > 2 and set(own) == everyone else "; ".join(own), text)
        for text, own in names.items()
    ]
