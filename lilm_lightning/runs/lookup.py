"""From a run in MLflow to its folder on this machine, which is fetched if need be."""

import sys
from collections.abc import Iterator
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from lilm_lightning.atomic import explain_write_errors
from lilm_lightning.errors import UserError
from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.mlflow_store import artifact_store, connect
from lilm_lightning.runs.rebuild import follow, rebuild
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.stored_run import StoredRun
from lilm_lightning.runs.tracked_run import (
    FOLDER_TAG,
    ID_TAG,
    RUN_ID,
    UPLOADED_TAG,
    Standing,
    standing,
)


def folder_of_mlflow_run(run_id: str, root: Path) -> RunFolder:
    """Where it was when it was last sent, or else under `root`."""
    destination = Destination.from_environment()
    if (database := destination.sqlite_file) and not database.is_file():
        raise UserError(
            f"There is no MLflow store {database} to look the run {run_id} up in.\n"
            "Set MLFLOW_TRACKING_URI, or go to the folder that holds mlflow.db."
        )
    with destination.explain_errors(f"find the run {run_id}"):
        client = connect(destination)
        run = client.get_run(run_id)
        if not {FOLDER_TAG, ID_TAG} <= run.data.tags.keys():
            raise UserError(f"The MLflow run {run_id} is not from `lightning fit`. Check the id.")
        recorded = RunFolder(Path(run.data.tags[FOLDER_TAG]))
        if _holds(recorded, run) and _is_up_to_date(recorded, run):
            return recorded
        under_root = _place_under(root, run)
        if _holds(recorded, run) and UPLOADED_TAG not in run.data.tags:
            under_root = under_root if _holds(under_root, run) else recorded
        return _bring_up_to_date(under_root, client, run)


def fetch_newest_run(name: str, root: Path) -> RunFolder | None:
    """The newest run of that name that has uploaded a checkpoint. Raises if MLflow cannot say."""
    destination = Destination.from_environment()
    if (database := destination.sqlite_file) and not database.is_file():
        return None
    with destination.explain_errors(f"look for a run named {name}"):
        client = connect(destination)
        for run in _runs_with_uploads(client, destination):
            if _name_of(run) == name:
                return _bring_up_to_date(_place_under(root, run), client, run)
    return None


def catch_up(folder: RunFolder) -> None:
    """Before a resume: fetch what the run has done on other machines since it left this folder."""
    destination, info = Destination.from_environment(), folder.info()
    if (database := destination.sqlite_file) and not database.is_file():
        return
    try:
        with destination.explain_errors("look for later checkpoints"):
            client = connect(destination)
            known = [client.get_run(info.mlflow_run_id)] if info.mlflow_run_id else []
            for run in known or _runs_with_uploads(client, destination):
                if _holds(folder, run) and standing(info, run) != Standing.DIVERGED:
                    _bring_up_to_date(folder, client, run)
                    return
    except UserError as error:
        # Training does not depend on a server, but it must not start again from nothing.
        if folder.saved_steps() and not folder.checkpoints():
            raise
        print(f"{str(error).splitlines()[0]}\nGoing on with {folder.path}.", file=sys.stderr)


def _runs_with_uploads(client: MlflowClient, destination: Destination) -> Iterator[Run]:
    """Newest first."""
    experiment, page_token = client.get_experiment_by_name(destination.experiment), None
    while experiment:
        page = client.search_runs(
            [experiment.experiment_id],
            f"tags.`{UPLOADED_TAG}` != ''",
            max_results=100,
            order_by=["attributes.start_time DESC"],
            page_token=page_token,
        )
        yield from page
        if not (page_token := page.token):
            return


def _name_of(run: Run) -> str:
    """Not MLflow's name for it, which people edit."""
    return Path(run.data.tags.get(FOLDER_TAG, "").replace("\\", "/")).parent.name


def _place_under(root: Path, run: Run) -> RunFolder:
    name, folder_id = _name_of(run), run.data.tags.get(ID_TAG, "")
    if name in ("", "..") or not RUN_ID.fullmatch(folder_id):
        raise UserError(f"The `lilm.` tags of the MLflow run {run.info.run_id} were edited.")
    return RunFolder(root / name / folder_id)


def _holds(folder: RunFolder, run: Run) -> bool:
    try:
        return bool(folder.info().id == run.data.tags.get(ID_TAG))
    except OSError:
        return False


def _is_up_to_date(folder: RunFolder, run: Run) -> bool:
    info = folder.info()
    if standing(info, run) != Standing.CURRENT:
        return False
    if UPLOADED_TAG not in run.data.tags:
        return True
    has_newest = max(folder.checkpoints(), default=0) >= int(run.data.tags[UPLOADED_TAG])
    return info.copy_of_record is None and (has_newest or folder.status() == "RUNNING")


def _bring_up_to_date(folder: RunFolder, client: MlflowClient, run: Run) -> RunFolder:
    if UPLOADED_TAG not in run.data.tags and not _holds(folder, run):
        raise UserError(
            f"The checkpoints of the MLflow run {run.info.run_id} are in "
            f"{run.data.tags[FOLDER_TAG]}, which is not here, and none was uploaded.\n"
            f"Copy that folder into {folder.path.parent}, or give its path."
        )
    if _holds(folder, run) and _is_up_to_date(folder, run):
        return folder
    with explain_write_errors(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    # Of several ranks, the first fetches and the others find that there is nothing left to do.
    with folder.lock("fetch"):
        info = folder.info() if _holds(folder, run) else None
        if info and standing(info, run) == Standing.DIVERGED:
            raise UserError(
                f"{folder.path} and the MLflow run {run.info.run_id} have each gone on without "
                "the other.\nGive the folder's path to use it, or move it away to fetch the other."
            )
        stored = StoredRun(artifact_store(client, run))
        number, record = (UPLOADED_TAG in run.data.tags and stored.newest_record()) or (0, None)
        is_current = info and standing(info, run) == Standing.CURRENT and folder.checkpoints()
        if info and is_current and info.copy_of_record == number:
            return folder
        if record is None and not (info and folder.checkpoints()):
            raise UserError(
                f"The MLflow run {run.info.run_id} has no checkpoint in {run.info.artifact_uri}.\n"
                "Make that place reachable from this machine, or copy the run's folder here."
            )
        folder.claim()
        try:
            if record:
                rebuild(folder, run, stored, number, record)
            else:
                follow(folder, folder.info(), run, number)
        finally:
            folder.release()
    return folder
