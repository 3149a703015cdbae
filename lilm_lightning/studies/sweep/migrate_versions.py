"""Which variant takes over a folder of a study of format 1.

Format 1 named a variant's folder by another hash, and recorded too little to work out today's. So
its folders are listed as free when the index is loaded, and each goes, for good, to the first
variant whose runs it proves to hold.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.errors import UserError
from lilm_lightning.runs.identity import SEED, Experiment, differences
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.studies.sweep.trial_dir import TrialDir
from lilm_lightning.studies.sweep.variants import CheckedVariant, speed_settings


def version_folder(
    study: Path,
    old_folders: dict[str, str | None],
    version: str,
    checked: CheckedVariant,
    keys_of_all: Collection[str],
) -> str:
    """The name of the folder that has a version's runs: its own, or an old one that it takes over.

    `old_folders` is the index's list, which is updated. `keys_of_all` are those that any variant of
    the study sets.
    """
    for folder, owner in old_folders.items():
        if owner == version:
            return folder
    if (study / version).exists():
        return version
    runs_in = {
        folder: [run for path in (study / folder).glob("*/") if (run := TrialDir(path).run())]
        for folder, owner in old_folders.items()
        if owner is None
    }
    # Under another name, it may be that of a variant that differs only in a speed setting.
    for is_renamed, keys in ((False, checked.own_keys), (True, keys_of_all)):
        for folder, runs in runs_in.items():
            is_named = is_renamed or checked.name in (run.facts().study_variant for run in runs)
            if runs and is_named and all(_is_run_of(run, checked, keys) for run in runs):
                old_folders[folder] = version
                return folder
    return version


def _is_run_of(run: RunFolder, checked: CheckedVariant, keys: Collection[str]) -> bool:
    stored = Experiment.of_run(run)
    then = speed_settings(flatten(stored.stored_settings), keys)
    if then != speed_settings({k: v for k, v in checked.resolved.items() if k in then}, keys):
        return False
    checked_below = ("init_from.fingerprint", "trainer.precision")
    if differences(stored, checked.experiment, ignoring=(*SEED, *checked_below)):
        return False
    # The record knows the first weights only by their path.
    old, new = stored.settings["model"].get("init_from"), checked.resolved["model.init_from"]
    if old or new:
        if not (old and new and Path(new).is_relative_to(old)):
            return False
        files = [*Path(new).glob("*.safetensors")] or [Path(new)]
        if any(file.stat().st_mtime > run.info().created for file in files):
            return False
    # It has the precision that was used, and only a checkpoint the one that was asked for.
    wanted = checked.resolved["trainer.precision"]
    with suppress(UserError):
        return str(Checkpoint.find(run.path).settings["trainer"]["precision"]) == str(wanted)
    return wanted in (None, stored.settings["trainer"]["precision"])
