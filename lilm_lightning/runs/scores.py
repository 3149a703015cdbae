"""What a run knows of its scores beside their curves: which way is better, and each example's part.

Both lie in the run's scores/ folder. A run of an earlier release, or one that was fetched from
MLflow, has neither, and then a metric's name tells its direction.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.config.metrics import is_higher_by_name
from lilm_lightning.data.token_cache import read_record
from lilm_lightning.runs.run_folder import RunFolder

_TASK_ENDINGS = r"(-chat(-\w+)*)?(-\d+shot|-asked\d+)?(-cut\d+)?(-limit\d+)?"


@dataclass(frozen=True)
class Examples:
    """A metric by example: its value is sum(sums) / sum(counts).

    An example is a question, a conversation, or one of the equal blocks of a text.
    """

    sums: list[float]
    counts: list[float]


def write_examples(run: RunFolder, step: int, examples: Mapping[str, Examples]) -> None:
    _update(run, _examples_path(run, step), {key: asdict(each) for key, each in examples.items()})


def read_examples(run: RunFolder, step: int, metric: str) -> Examples | None:
    """Give the examples behind a metric at a step. Runs scored alike have them in one order."""
    found = (read_record(_examples_path(run, step)) or {}).get(metric)
    return Examples(**found) if found else None


def write_directions(run: RunFolder, higher_is_better: Mapping[str, bool]) -> None:
    _update(run, _directions_path(run), higher_is_better)


def higher_is_better(metric: str, runs: Iterable[RunFolder] = ()) -> bool | None:
    """Say which way is better, as a scorer or a task told these runs, or else as the name says."""
    for run in runs:
        if metric in (stated := read_record(_directions_path(run)) or {}):
            return bool(stated[metric])
    return is_higher_by_name(metric)


def with_endings(metric: str, known: Iterable[str]) -> list[str]:
    """Pick the known metrics that `metric` stands for. A task's name may leave out its endings."""
    task, _, leaf = metric.rpartition("/")
    endings = _TASK_ENDINGS if metric.startswith("eval/") else ""
    pattern = re.compile(re.escape(task) + endings + re.escape(f"/{leaf}"))
    return [name for name in known if name == metric or pattern.fullmatch(name)]


def logged_names(run: RunFolder, metric: str) -> list[str]:
    """Give the names under which a run logs a metric."""
    return with_endings(metric, read_record(_directions_path(run)) or {}) or [metric]


def _examples_path(run: RunFolder, step: int) -> Path:
    return run.path / "scores" / f"step-{step:07d}.json"


def _directions_path(run: RunFolder) -> Path:
    return run.path / "scores" / "higher-is-better.json"


def _update(run: RunFolder, path: Path, news: Mapping[str, Any]) -> None:
    if news:  # `evaluate` may add to a run that is still training.
        with explain_write_errors(path), run.lock("scores"):
            write_text(path, json.dumps((read_record(path) or {}) | dict(news)))
