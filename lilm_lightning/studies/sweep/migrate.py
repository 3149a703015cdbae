"""Reading a study of an older format. migrate_versions.py gives its folders to today's variants."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lilm_lightning.errors import UserError
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep.trial_dir import TrialDir

FORMAT = 2
_ERROR = re.compile(r"^(?:error: |([\w.]*(?:Error|Exception))\b:? ?)(.*)", re.MULTILINE)


def upgrade_index(index: dict[str, Any] | None, study: Path) -> dict[str, Any]:
    """Bring the content of study.json up to date. A folder without one may be of any format."""
    index = index or {"format": 1, "variants": []}
    if index["format"] > FORMAT:
        raise UserError(f"{study} is from a newer lilm_lightning. Upgrade to open it.")
    if index["format"] == FORMAT:
        return index
    for variant in index["variants"]:
        for entry in variant["runs"] + variant["trials"]:
            entry["tags"] = RunFacts(fingerprints=entry.pop("data")).to_tags()
    with suppress(UserError):  # Someone else's study can still be read.
        _record_failures(study)
    runs = RunFolder.under(study, "*/*/*")
    folders = [run.path.parents[1].name for run in runs if not run.facts().experiment_id]
    return index | {"format_1_versions": dict.fromkeys(folders)}


def _record_failures(study: Path) -> None:
    """Record why each run failed, which format 1 told only in the log."""
    for log in study.glob("*/*/output.log"):
        trial_dir = TrialDir(log.parent)
        if trial_dir.state() in ("finished", "running") or trial_dir.failure():
            continue
        if errors := _ERROR.findall(log.read_text(errors="replace")[-8192:]):
            kind, message = errors[-1]
            has_diverged = message.startswith("Training diverged")
            trial_dir.record_failure(message, "Diverged" if has_diverged else kind or "UserError")


def flops_curve(
    tokens: dict[int, float], flops_per_token: int, parent: dict[str, dict[int, float]], start: int
) -> dict[int, float]:
    """The FLOPs by step, which format 1 did not log. The run left `parent`'s curves at `start`."""

    def at_start(metric: str) -> float:
        counts = {0: 0.0} | parent.get(metric, {})
        return float(np.interp(start, list(counts), list(counts.values())))

    old_tokens, old_flops = at_start("train/tokens"), at_start("train/flops")
    return {step: old_flops + (n - old_tokens) * flops_per_token for step, n in tokens.items()}
