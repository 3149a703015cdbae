import sys
from pathlib import Path

from lilm_lightning.errors import UserError
from lilm_lightning.runs.run_folder import RunFolder


def command(runs: list[Path], *, checkpoints: bool = False) -> None:
    """Send what MLflow lacks of some runs to MLFLOW_TRACKING_URI, or to mlflow.db.

    Args:
        runs: A run, or a folder of runs.
        checkpoints: Upload the checkpoints also of runs that did not set upload_checkpoints.
    """
    folders = []
    for path in runs:
        if not (found := [RunFolder(info.parent) for info in path.rglob("run.json")]):
            raise UserError(f"There is no run at {path}. Runs are in runs/<name>/<run>.")
        folders += found

    from lilm_lightning.runs.mlflow.sync import sync

    incomplete = 0
    # A folder's name begins with its time. Oldest first, so that a parent is there to be named.
    for folder in sorted(folders, key=lambda folder: folder.path.name):
        try:
            receipt = sync(folder, checkpoints=checkpoints or None)
        except UserError as error:  # One damaged run does not keep the others out.
            notes, is_whole = [str(error)], False
        else:
            print(f"{folder.path}: {receipt.link}", flush=True)
            notes, is_whole = receipt.notes, receipt.is_whole
        for note in notes:
            print(f"  {note}", file=sys.stderr)
        incomplete += not is_whole
    if incomplete:
        raise UserError(
            f"MLflow still lacks part of {incomplete} of {len(folders)} runs.\n"
            "Mend what is named above, then run this again."
        )
