"""Finding the folder of an MLflow run on this machine, and fetching it if need be.

A fetched folder gets the run's record and its newest sound checkpoint. A folder that has gone on by
itself is never written over.
"""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from lilm_lightning.atomic import explain_write_errors, replacing, write_text
from lilm_lightning.errors import UserError
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.metric_log import Row
from lilm_lightning.runs.mlflow.client import artifact_store, connect
from lilm_lightning.runs.mlflow.curves import SCORES
from lilm_lightning.runs.mlflow.destination import Destination
from lilm_lightning.runs.mlflow.stored_run import Record, download, newest_record, sha256_of
from lilm_lightning.runs.mlflow.tracked_run import (
    FOLDER_TAG,
    ID_TAG,
    RUN_ID,
    UPLOADED_TAG,
    Standing,
    may_overwrite,
    resumes_of,
    standing,
)
from lilm_lightning.runs.run_folder import RunFolder, RunInfo


def folder_of_mlflow_run(run_id: str, root: Path) -> RunFolder:
    """Give the run's folder where it was last sent from, or else fetch it into `root`."""
    destination = Destination.from_environment()
    if destination.is_missing:
        raise UserError(
            f"There is no MLflow store {destination.sqlite_file} to look the run {run_id} up in.\n"
            "Set MLFLOW_TRACKING_URI, or go to the folder that holds mlflow.db."
        )
    with destination.explain_errors(f"find the run {run_id}"):
        client = connect(destination)
        run = client.get_run(run_id)
        if not {FOLDER_TAG, ID_TAG} <= run.data.tags.keys():
            raise UserError(f"The MLflow run {run_id} is not from `lightning fit`. Check the id.")
        recorded = RunFolder(Path(run.data.tags[FOLDER_TAG]))
        if _is_up_to_date(recorded, run):
            return recorded
        return _bring_up_to_date(_place_under(root, run), client, run)


def fetch_newest_run(name: str, root: Path) -> RunFolder | None:
    """Fetch the newest run of a name that has uploaded a checkpoint, or raise if MLflow is down."""
    destination = Destination.from_environment()
    if destination.is_missing:
        return None
    with destination.explain_errors(f"look for a run named {name}"):
        client = connect(destination)
        for run in _runs_with_uploads(client, destination):
            if _name_of(run) == name:
                return _bring_up_to_date(_place_under(root, run), client, run)
    return None


def catch_up(folder: RunFolder) -> None:
    """Fetch what the run has done on other machines since it left this folder."""
    destination, info = Destination.from_environment(), folder.info()
    if destination.is_missing:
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
    """List the runs that have uploaded a checkpoint, newest first."""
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
    """Give the name of the run's folder, since people edit the name that MLflow shows."""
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
    """Whether the folder holds the run, and MLflow has nothing to add to it."""
    if not _holds(folder, run):
        return False
    if UPLOADED_TAG not in run.data.tags:
        return True
    has_newest = max(folder.checkpoints(), default=0) >= int(run.data.tags[UPLOADED_TAG])
    return may_overwrite(folder.info(), run) and (has_newest or folder.status() == "RUNNING")


def _bring_up_to_date(folder: RunFolder, client: MlflowClient, run: Run) -> RunFolder:
    if _is_up_to_date(folder, run):
        return folder
    if UPLOADED_TAG not in run.data.tags:
        raise UserError(
            f"The checkpoints of the MLflow run {run.info.run_id} are in "
            f"{run.data.tags[FOLDER_TAG]}, which is not here, and none was uploaded.\n"
            f"Copy that folder into {folder.path.parent}, or give its path."
        )
    with explain_write_errors(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    # Of several ranks, the first fetches and the others find that there is nothing left to do.
    with folder.lock("fetch"):
        store = artifact_store(client, run)
        if (record := newest_record(store)) is None:
            raise UserError(
                f"The MLflow run {run.info.run_id} has no checkpoint in {run.info.artifact_uri}.\n"
                "Make that place reachable from this machine, or give the path of the run's folder."
            )
        if _holds(folder, run) and _is_copy_of(folder, run, record):
            return folder
        folder.claim()
        try:
            step = _fetch_newest_sound(folder, run, store, record)
            # The folder's own checkpoint may be the later one.
            info = _rebuild(folder, record, step) if step in record.checkpoints else folder.info()
            # run.json comes last, so that half a fetch is no run.
            _follow(folder, info, run, record.number)
        finally:
            folder.release()
    return folder


def _is_copy_of(folder: RunFolder, run: Run, record: Record) -> bool:
    """Whether the folder has fetched this record already. Refuses one that has diverged."""
    info = folder.info()
    if standing(info, run) == Standing.DIVERGED:
        raise UserError(
            f"{folder.path} and the MLflow run {run.info.run_id} have each gone on without "
            "the other.\nGive the folder's path to use it, or move it away to fetch the other."
        )
    is_current = standing(info, run) == Standing.CURRENT and info.copy_of_record == record.number
    return is_current and bool(folder.checkpoints())


def _rebuild(folder: RunFolder, record: Record, step: int) -> RunInfo:
    """Write the stored run into the folder, and give its run.json. Scores made here stay."""
    scores = [row for row in folder.metrics.rows() if _is_scores(row)]
    write_text(folder.config_path, record.config.decode())
    with replacing(folder.metrics.path) as output:
        output.write(record.metrics)
    arrived = [(row.step, row.metrics.keys()) for row in folder.metrics.rows() if _is_scores(row)]
    folder.metrics.rewind(sys.maxsize)  # The run may have been in the middle of a line.
    for row in scores:
        if (row.step, row.metrics.keys()) not in arrived:
            folder.metrics.append(row.step, row.metrics)
    for name in record.kept:
        write_text(folder.path / "kept" / name, "")
    for gone in folder.upload_marks().keys() - record.checkpoints.keys():
        folder.upload_mark(gone).unlink()
    # The earlier checkpoints stay in the store, for as long as the run would have kept them.
    for earlier, file in record.checkpoints.items():
        if earlier <= step:
            folder.mark_uploaded(earlier, file.sha256, folder.checkpoint_version(earlier))
    if record.info.status == "RUNNING" or step < record.last_step:
        return replace(record.info, status="KILLED", failure=None)
    return record.info


def _follow(folder: RunFolder, info: RunInfo, run: Run, record_number: int) -> None:
    """Have a resume from this folder go on as the MLflow run `run`."""
    resumes = RunFacts.from_tags(run.data.tags).resumes
    numbered = {number: changed for number, changed in resumes.items() if number.isdigit()}
    info.tags = info.tags | RunFacts(resumes=numbered).to_tags()
    info.resumed_at = max(resumes_of(run), info.resumed_at, key=lambda moments: moments[-1:])
    info.copy_of_record, info.mlflow_run_id = record_number, run.info.run_id
    folder.write_info(info)


def _is_scores(row: Row) -> bool:
    return all(name.startswith(SCORES) for name in row.metrics)


def _fetch_newest_sound(
    folder: RunFolder, run: Run, store: ArtifactRepository, record: Record
) -> int:
    """Download the newest undamaged checkpoint, unless the folder has a later. Gives its step."""
    is_run = (folder.path / "run.json").exists()
    own_step = max(folder.checkpoints(), default=0) if is_run else 0
    scratch = folder.path / ".downloading"
    scratch.mkdir(exist_ok=True)
    try:
        for step, file in sorted(record.checkpoints.items(), reverse=True):
            if step <= own_step:
                break
            target = folder.checkpoint_path(step)
            print(f"Fetching {target} from MLflow.", file=sys.stderr)
            fetched = download(store, f"checkpoints/{file.name}", scratch)
            if sha256_of(fetched) == file.sha256:
                target.parent.mkdir(exist_ok=True)
                fetched.replace(target)
                return step
            print(f"MLflow's copy of {target.name} is damaged.", file=sys.stderr)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if not own_step:
        raise UserError(
            f"No checkpoint of the MLflow run {run.info.run_id} is whole in its artifact store.\n"
            "If the run's folder still exists, copy it here or run `lightning sync` on it."
        )
    return own_step
