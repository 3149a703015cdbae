"""Telling MLflow which files are tables. It keeps that in one tag, which holds about a hundred."""

import json
import math
import re

from mlflow import MlflowClient
from mlflow.entities import Run

from lilm_lightning.runs.mlflow.tags import TAG_LENGTH, set_tags

_TAG = "mlflow.loggedArtifacts"


def register_tables(client: MlflowClient, run: Run, files: list[str]) -> list[str]:
    """Register the tables among these artifacts, and give a note if the earliest do not fit."""
    # Those that are there stay: the user's own, or those from before a move to another machine.
    entries = {entry["path"]: entry for entry in json.loads(run.data.tags.get(_TAG, "[]"))}
    tables = [name for name in files if re.fullmatch(r"tables/.+\.json", name)]
    entries |= {name: {"path": name, "type": "table"} for name in tables}
    kept, length = [], 1
    for path in sorted(entries, key=lambda path: (-_step(path), path)):
        length += len(_compact(entries[path])) + 1
        if length <= TAG_LENGTH:
            kept.append(entries[path])
    if tables:
        set_tags(client, run, {_TAG: _compact(kept)})
    if len(kept) < len(entries):
        return ["MLflow shows only the latest tables as tables, and the earlier ones as JSON."]
    return []


def _step(path: str) -> float:
    return int(match[1]) if (match := re.search(r"step-(\d+)\.json$", path)) else math.inf


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
