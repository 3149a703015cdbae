"""The mixers that the user has named before, in a run of their own."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.saved_mixers import mixer_paths
from lilm_lightning.config import inheritance
from lilm_lightning.runs.run_folder import RunFolder


def own_mixers(
    run: RunFolder | None, settings: dict[str, Any], tags: Mapping[str, str], root: Path
) -> Collection[str]:
    """From the settings, which are signed. The config beside the weights is not."""
    try:
        paths = mixer_paths(settings["model"]["config"]["layer_types"])
    except (KeyError, TypeError):
        return ()
    # Runs without these marks are older than class paths.
    is_own = paths and "owner.user" in tags and inheritance.is_own(run, settings, tags, root)
    return paths if is_own else ()


def mixers_of_own(checkpoint: Checkpoint | None, root: Path) -> Collection[str]:
    if checkpoint is None:
        return ()
    return own_mixers(checkpoint.run, checkpoint.settings, checkpoint.tags, root)
