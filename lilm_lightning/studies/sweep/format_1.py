"""Bringing a study's folder from format 1 to today's."""

import json
import re
from pathlib import Path
from typing import Any

from lilm_lightning.studies.sweep.trial_dir import TrialDir

_LOG_TAIL_BYTES = 8192
_ERROR = re.compile(r"^(?:error: |([\w.]*(?:Error|Exception))\b:? ?)(.*)", re.MULTILINE)


def upgrade_entries(variants: list[dict[str, Any]]) -> None:
    for entry in (entry for variant in variants for entry in variant["runs"] + variant["trials"]):
        data = entry.pop("data")
        entry["tags"] = {f"data.{split}.fingerprint": json.dumps(data[split]) for split in data}


def record_failures(study: Path) -> None:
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
