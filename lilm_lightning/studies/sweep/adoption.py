"""Finding a variant's runs among those of format 1, which named its versions by another hash."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config.identity import SEED, Identity
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.flat_settings import flatten
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep.trial_dir import TrialDir
from lilm_lightning.studies.sweep.variants import CheckedVariant, speed_settings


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
