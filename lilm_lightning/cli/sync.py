import sys
from pathlib import Path

from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.errors import UserError
from lilm_lightning.runs.mlflow import waiting
from lilm_lightning.runs.run_folder import RunFolder


def command(runs: list[Path] | None = None, *, checkpoints: bool = False) -> None:
    """Send what MLflow lacks of some runs to MLFLOW_TRACKING_URI, or to mlflow.db.

    Args:
        runs: A run, or a folder of runs. By default, those that SLURM jobs have left waiting.
        checkpoints: Upload the checkpoints also of runs that did not set upload_checkpoints.
    """
    folders = [] if runs else waiting.folders()
    for path in runs or []:
        if not (found := [RunFolder(info.parent) for info in path.rglob("run.json")]):
            raise UserError(f"There is no run at {path}. Runs are in runs/<name>/<run>.")
        folders += found
    if not folders:
        print("No run waits to be sent. To send others, name them or their folder.")
        return

    with heavy_imports():
        from lilm_lightning.runs.mlflow.client import connected
        from lilm_lightning.runs.mlflow.sync import sync

    with connected("record runs") as client:  # Or each run would wait for a server that is down.
        client.search_experiments(max_results=1)
    incomplete, lists = 0, {}
    # A folder's name begins with its time. Oldest first, so that a parent is there to be named.
    for folder in sorted(folders, key=lambda folder: folder.path.name):
        try:
            receipt = sync(folder, checkpoints=checkpoints or None)
        except UserError as error:  # One damaged run does not keep the others out.
            notes, is_whole = [str(error)], False
        else:
            destination = receipt.destination
            print(f"{folder.path}: {destination.address_of(receipt.page)}", flush=True)
            page = receipt.list_page or receipt.page
            lists[page] = destination.how_to_open(page)
            notes, is_whole = receipt.notes, receipt.is_whole
        for note in notes:
            print(f"  {note}", file=sys.stderr)
        incomplete += not is_whole
    for link in lists.values():
        print(f"MLflow: {link}", flush=True)
    if incomplete:
        raise UserError(
            f"MLflow still lacks part of {incomplete} of {len(folders)} runs.\n"
            "Mend what is named above, then run this again."
        )
