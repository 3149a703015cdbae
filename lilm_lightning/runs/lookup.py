"""From an MLflow run id to the run's folder, and failures of MLflow in plain words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lilm_lightning.errors import UserError
from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.mirror import describe_failure
from lilm_lightning.runs.mlflow_store import connect
from lilm_lightning.runs.run_folder import RunFolder


@contextmanager
def explain_mlflow_errors(action: str, destination: Destination) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each kind of store fails in its own way.
        raise UserError(
            f"Cannot {action} in MLflow at {destination}: {describe_failure(error)}\n"
            "Check MLFLOW_TRACKING_URI and the server, then run this again."
        ) from error


def folder_of_mlflow_run(run_id: str, root: Path) -> RunFolder:
    """Where it was when it was last sent, or else under `root`, where it may have been copied."""
    destination = Destination.from_environment()
    if (database := destination.sqlite_file) and not database.is_file():
        raise UserError(
            f"There is no MLflow store {database} to look the run {run_id} up in.\n"
            "Set MLFLOW_TRACKING_URI, or go to the folder that holds mlflow.db."
        )
    with explain_mlflow_errors(f"find the run {run_id}", destination):
        tags = connect(destination).get_run(run_id).data.tags
    if "lilm.folder" not in tags:
        raise UserError(f"The MLflow run {run_id} is not from `lightning fit`. Check the id.")
    recorded = Path(tags["lilm.folder"])
    for path in (recorded, root / recorded.parent.name / recorded.name):
        if (run := RunFolder.find(path)) and run.info().id == tags.get("lilm.run"):
            return run
    raise UserError(
        f"The checkpoints of the MLflow run {run_id} are in {recorded}, which is not here.\n"
        f"Copy that folder into {root / recorded.parent.name}, or give its path."
    )
