"""Bringing a study's folder from format 1 to today's."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config.identity import SEED, Identity
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.flat_settings import flatten
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep.trial_dir import TrialDir
from lilm_lightning.studies.sweep.variants import CheckedVariant, speed_settings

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


def adoptable(
    folders: Collection[Path], name: str, checked: CheckedVariant, keys_of_all: Collection[str]
) -> Path | None:
    """The folder of its runs. `keys_of_all` are those that any variant of the study names."""
    runs_in = {
        folder: [run for path in folder.glob("*/") if (run := TrialDir(path, {}).run())]
        for folder in folders
    }
    # Under another name, it may be that of a variant that differs only in a speed setting.
    for is_renamed, keys in ((False, checked.own_keys), (True, keys_of_all)):
        for folder, runs in runs_in.items():
            is_named = is_renamed or name in (run.info().tags["study.variant"] for run in runs)
            if runs and is_named and all(_is_run_of(run, checked, keys) for run in runs):
                return folder
    return None


def _is_run_of(run: RunFolder, checked: CheckedVariant, keys: Collection[str]) -> bool:
    settings, info = run.settings(), run.info()
    then = speed_settings(flatten(redact(settings)), keys)
    if then != speed_settings({k: v for k, v in checked.resolved.items() if k in then}, keys):
        return False
    if Identity.of(settings, info.tags).differences(checked.identity, ignoring=SEED):
        return False
    # The record knows the first weights only by their path.
    if start := checked.resolved["model.init_from"]:
        files = [*Path(start).glob("*.safetensors")] or [Path(start)]
        if any(file.stat().st_mtime > info.created for file in files):
            return False
    # It has the precision that was used, and only a checkpoint the one that was asked for.
    with suppress(UserError):
        asked_for = Checkpoint.find(run.path).settings["trainer"]["precision"]
        return str(asked_for) == str(checked.resolved["trainer.precision"])
    return True
