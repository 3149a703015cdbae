"""The MLflow run of a run folder, which is found by the folder's id in a tag.

Several copies of a folder may exist. The times of their resumes tell which one is ahead, and only
that one may change the MLflow run.
"""

import re
from enum import IntEnum

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from lilm_lightning.runs.mlflow.client import experiment_id
from lilm_lightning.runs.mlflow.destination import Destination
from lilm_lightning.runs.run_folder import RunInfo

ID_TAG = "lilm.run"
FOLDER_TAG = "lilm.folder"
RESUMES_TAG = "lilm.resumed_at"
UPLOADED_TAG = "lilm.uploaded_step"
RUN_ID = re.compile(r"[\w-]+")
_RESUMES_IN_A_TAG = 300


class Standing(IntEnum):
    """How a folder stands to an MLflow run, which a copy of it may have written to since."""

    DIVERGED = 0
    BEHIND = 1
    CURRENT = 2


def resumes_of(run: Run) -> list[int]:
    return [int(moment) for moment in run.data.tags.get(RESUMES_TAG, "").split()]


def standing(info: RunInfo, run: Run) -> Standing:
    ours, theirs = info.resumed_at, resumes_of(run)
    if not theirs or theirs[-1] in ours:
        return Standing.CURRENT
    return Standing.BEHIND if not ours or ours[-1] in theirs else Standing.DIVERGED


def may_overwrite(info: RunInfo, run: Run) -> bool:
    """Whether the folder may replace what MLflow has, which an old or a fetched copy may not."""
    return standing(info, run) == Standing.CURRENT and info.copy_of_record is None


def identifying_tags(info: RunInfo) -> dict[str, str]:
    resumes = " ".join(map(str, info.resumed_at[-_RESUMES_IN_A_TAG:]))
    return {ID_TAG: info.id} | ({RESUMES_TAG: resumes} if resumes else {})


def find_or_create_run(
    client: MlflowClient, destination: Destination, info: RunInfo, likely_id: str | None
) -> Run:
    """Give the folder's MLflow run. A copy that has diverged from it gets one of its own."""
    likely = _active_run(client, likely_id)
    if likely and standing(info, likely) != Standing.DIVERGED:
        return likely
    experiment = likely.info.experiment_id if likely else experiment_id(client, destination)
    # By tag, so that neither a lost reply nor another store leads to a second copy.
    found = runs_of_folder(client, experiment, info.id)
    best = max(found, key=lambda run: (standing(info, run), resumes_of(run)), default=None)
    if best and standing(info, best) != Standing.DIVERGED:
        return best
    start = int(info.created * 1000)
    return client.create_run(experiment, start, identifying_tags(info), info.name[:250])


def runs_of_folder(client: MlflowClient, experiment: str, folder_id: str) -> list[Run]:
    if not RUN_ID.fullmatch(folder_id):
        return []
    return list(client.search_runs([experiment], f"tags.`{ID_TAG}` = '{folder_id}'"))


def _active_run(client: MlflowClient, run_id: str | None) -> Run | None:
    try:
        run = client.get_run(run_id) if run_id else None
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run and run.info.lifecycle_stage == "active" else None
