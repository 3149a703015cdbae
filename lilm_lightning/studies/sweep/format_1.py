"""Bringing a study's folder from format 1 to today's."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lilm_lightning.errors import UserError
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep.trial_dir import TrialDir

_LOG_TAIL_BYTES = 8192
_ERROR = re.compile(r"^(?:error: |([\w.]*(?:Error|Exception))\b:? ?)(.*)", re.MULTILINE)


def upgraded(index: dict[str, Any], study: Path) -> dict[str, Any]:
    for entry in (e for variant in index["variants"] for e in variant["runs"] + variant["trials"]):
        data = entry.pop("data")
        entry["tags"] = {f"data.{split}.fingerprint": json.dumps(data[split]) for split in data}
    with suppress(UserError):  # Someone else's study can still be read.
        _record_failures(study)
    runs = (RunFolder(path.parent) for path in sorted(study.glob("*/*/*/run.json")))
    old = (run.path.parents[1].name for run in runs if "experiment.id" not in run.info().tags)
    return index | {"format_1_versions": dict.fromkeys(old)}


def _record_failures(study: Path) -> None:
    """Format 1 told why a run failed only in its log."""
    for log in study.glob("*/*/output.log"):
        trial_dir = TrialDir(log.parent, {})
        if trial_dir.state() in ("finished", "running") or trial_dir.failure():
            continue
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            errors = _ERROR.findall(file.read().decode(errors="replace"))
        if errors:
            kind, message = errors[-1]
            has_diverged = message.startswith("Training diverged")
            trial_dir.record_failure(message, "Diverged" if has_diverged else kind or "UserError")
