"""Finding the folder of an MLflow run on this machine, and fetching it if need be.

A fetched folder gets the run's record and its newest sound checkpoint. Earlier checkpoints and
parent runs follow when a command needs them. A folder that has gone on by itself is never written
over.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from lilm_lightning.atomic import (
    explain_write_errors,
    replacing,
    scratch_beside,
    sha256_of,
    write_text,
    write_with_spare,
)
from lilm_lightning.errors import UserError, warn_once
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.metric_log import Row
from lilm_lightning.runs.mlflow.client import artifact_store, connected, find_experiment
from lilm_lightning.runs.mlflow.curves import SCORES
from lilm_lightning.runs.mlflow.destination import Destination
from lilm_lightning.runs.mlflow.stored_run import Record, download, newest_record
from lilm_lightning.runs.mlflow.tags import facts_of
from lilm_lightning.runs.mlflow.tracked_run import (
    FOLDER_TAG,
    ID_TAG,
    RUN_ID,
    UPLOADED_TAG,
    Standing,
    find_run,
    get_fit_run,
    may_overwrite,
    resumes_of,
    runs_of_folder,
    standing,
    uploaded_step,
)
from lilm_lightning.runs.run_folder import RunFolder, RunInfo


def folder_of_mlflow_run(run_id: str, root: Path) -> RunFolder:
    """Give the run's folder where it was last sent from, or else fetch it into `root`."""
    Destination.from_environment().require_store(run_id)
    with connected(f"find the run {run_id}") as client:
        run = get_fit_run(client, run_id, {FOLDER_TAG, ID_TAG})
        recorded = RunFolder(Path(run.data.tags[FOLDER_TAG]))
        if _is_up_to_date(recorded, run):
            return recorded
        return _bring_up_to_date(_place_under(root, run), client, run)


def fetch_newest_run(name: str, root: Path) -> RunFolder | None:
    """Fetch the newest run of a name. If some are here, only they and their branches count."""
    here = {folder.path.name: folder.info().created for folder in RunFolder.under(root / name)}
    runs = []
    with _going_on(if_mlflow_fails=bool(here)), connected(f"look for a run named {name}") as client:
        runs = _uploaded_runs(client, name)
    if not (runs := _descending_from(set(here), runs) if here else runs):
        return None
    newest = runs[0]
    if not uploaded_step(newest):  # It gives way to a run that was resumed since.
        newest = max(runs, key=lambda run: max([run.info.start_time, *resumes_of(run)]))
    folder = _place_under(root, newest)
    if newest.info.start_time < int(max(here.values(), default=0) * 1000):
        return None
    with connected(f"fetch {folder.path}") as client:
        return folder if folder.path.name in here else _bring_up_to_date(folder, client, newest)


def catch_up(folder: RunFolder) -> None:
    """Fetch what the run has done on other machines since it left this folder."""
    # Training does not depend on a server, but it must not start again from nothing.
    can_go_on = bool(folder.checkpoints()) or not folder.saved_steps()
    with _going_on(if_mlflow_fails=can_go_on), connected("look for later checkpoints") as client:
        if run := _run_of(client, folder):
            _bring_up_to_date(folder, client, run)


def fetch_checkpoint(folder: RunFolder, step: int) -> None:
    """Download an earlier checkpoint of a run, if the store has it whole."""
    with connected(f"fetch step {step} of {folder.path}") as client, folder.lock("fetch"):
        if step not in folder.checkpoints() and (run := _run_of(client, folder)):
            record = newest_record(store := artifact_store(client, run))
            if record and step in record.checkpoints:
                _download(folder, store, record, step)


def fetch_parent(folder: RunFolder) -> RunFolder | None:
    """Fetch the run that a run branched from, into the same runs folder."""
    with connected(f"fetch the parent of {folder.path}") as client:
        if run := _run_of(client, folder):
            parent_id = folder.facts().parent_run or ""
            for parent in runs_of_folder(client, run.info.experiment_id, parent_id):
                root = folder.path.resolve().parents[1]
                return _bring_up_to_date(_place_under(root, parent), client, parent)
    return None


@contextmanager
def _going_on(*, if_mlflow_fails: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not if_mlflow_fails:
            raise
        warn_once(f"{str(error).splitlines()[0]}\nGoing on with what is on this machine.")


def _run_of(client: MlflowClient, folder: RunFolder) -> Run | None:
    info = folder.info()
    if info.mlflow_run_id:
        run = client.get_run(info.mlflow_run_id)
        return run if standing(info, run) != Standing.DIVERGED else None
    experiment = find_experiment(client, Destination.from_environment())
    return find_run(client, experiment.experiment_id, info) if experiment else None


def _uploaded_runs(client: MlflowClient, name: str) -> list[Run]:
    """List the runs of a name that have uploaded a record, newest first."""
    if not (experiment := find_experiment(client, Destination.from_environment())):
        return []
    # In LIKE, _ is any one character. The name stands before a slash and an id of 22.
    folder = "%" + re.sub(r"\W", "_", name) + "_" * 23
    query = f"tags.`{UPLOADED_TAG}` != '' and tags.`{FOLDER_TAG}` LIKE '{folder}'"
    runs = client.search_runs([experiment.experiment_id], query, order_by=["start_time DESC"])
    return [run for run in runs if _name_of(run) == name]


def _descending_from(folder_ids: set[str], runs: list[Run]) -> list[Run]:
    for run in reversed(runs):
        if facts_of(run).parent_run in folder_ids:
            folder_ids.add(run.data.tags[ID_TAG])
    return [run for run in runs if run.data.tags[ID_TAG] in folder_ids]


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
    has_newest = max(folder.checkpoints(), default=0) >= uploaded_step(run)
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
            is_ahead = step not in (0, *record.checkpoints)  # Its own checkpoint is the later one.
            info = folder.info() if is_ahead else _rebuild(folder, record, step)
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
    return is_current and bool(folder.checkpoints() or not record.checkpoints)


def _rebuild(folder: RunFolder, record: Record, step: int) -> RunInfo:
    """Write the stored run into the folder, and give its run.json. Scores made here stay."""
    scores = [row for row in folder.metrics.rows() if _is_scores(row)]
    write_with_spare(folder.config_path, record.config.decode())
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
    resumes = facts_of(run).resumes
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
    for step in sorted(record.checkpoints, reverse=True):
        if step > own_step and _download(folder, store, record, step):
            return step
    if not own_step and uploaded_step(run):
        raise UserError(
            f"No checkpoint of the MLflow run {run.info.run_id} is whole in its artifact store.\n"
            "If the run's folder still exists, copy it here or run `lightning sync` on it."
        )
    return own_step


def _download(folder: RunFolder, store: ArtifactRepository, record: Record, step: int) -> bool:
    file, target = record.checkpoints[step], folder.checkpoint_path(step)
    print(f"Fetching {target} from MLflow.", file=sys.stderr)
    with scratch_beside(folder.path / "download") as scratch:
        scratch.mkdir()
        fetched = download(store, f"checkpoints/{file.name}", scratch)
        if sha256_of(fetched) != file.sha256:
            print(f"MLflow's copy of {target.name} is damaged.", file=sys.stderr)
            return False
        target.parent.mkdir(exist_ok=True)
        fetched.replace(target)
    folder.mark_uploaded(step, file.sha256, folder.checkpoint_version(step))
    return True
