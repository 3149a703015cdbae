"""The MLflow run of a run folder, which is found by the folder's id in a tag.

Several copies of a folder may exist. The times of their resumes tell which one is ahead, and only
that one may change the MLflow run.
"""

import json
import re
from enum import IntEnum

from mlflow import MlflowClient
from mlflow.entities import Run

from lilm_lightning.errors import UserError
from lilm_lightning.runs.mlflow.client import experiment_id, get_if_exists, retry
from lilm_lightning.runs.mlflow.destination import Destination
from lilm_lightning.runs.run_folder import RunInfo

ID_TAG = "lilm.run"
FOLDER_TAG = "lilm.folder"
PARENT_TAG = "mlflow.parentRunId"
RESUMES_TAG = "lilm.resumed_at"
UPLOADED_TAG = "lilm.uploaded_step"
RUN_ID = re.compile(r"[\w-]+")
_RESUMES_IN_A_TAG = 300


class Standing(IntEnum):
    """How a folder stands to an MLflow run, which a copy of it may have written to since."""

    DIVERGED = 0
    BEHIND = 1
    CURRENT = 2


def get_fit_run(client: MlflowClient, run_id: str, needed_tags: set[str]) -> Run:
    """Give the run that a user has named, or refuse one that lacks these tags of ours."""
    run = client.get_run(run_id)
    if not needed_tags <= run.data.tags.keys():
        raise UserError(f"The MLflow run {run_id} is not from `lightning fit`. Check the id.")
    return run


def resumes_of(run: Run) -> list[int]:
    return [int(moment) for moment in run.data.tags.get(RESUMES_TAG, "").split()]


def uploaded_step(run: Run) -> int:
    return int(run.data.tags.get(UPLOADED_TAG, 0))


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
    likely = get_if_exists(client.get_run, likely_id) if likely_id else None
    if likely and likely.info.lifecycle_stage != "active":
        likely = None
    if likely and standing(info, likely) != Standing.DIVERGED:
        return likely
    experiment = likely.info.experiment_id if likely else experiment_id(client, destination)
    start = int(info.created * 1000)
    tags = json.loads(destination.context or "{}") | identifying_tags(info)
    if destination.parent_run_id and not info.facts.study_run:
        tags[PARENT_TAG] = destination.parent_run_id

    def create() -> Run:
        # By tag, so that neither a lost reply nor another store leads to a second copy.
        found = find_run(client, experiment, info)
        return found or client.create_run(experiment, start, tags, info.name[:250])

    return retry(create)


def find_run(client: MlflowClient, experiment: str, info: RunInfo) -> Run | None:
    found = runs_of_folder(client, experiment, info.id)
    best = max(found, key=lambda run: (standing(info, run), resumes_of(run)), default=None)
    return best if best and standing(info, best) != Standing.DIVERGED else None


def runs_of_folder(client: MlflowClient, experiment: str, folder_id: str) -> list[Run]:
    if not RUN_ID.fullmatch(folder_id):
        return []
    return list(client.search_runs([experiment], f"tags.`{ID_TAG}` = '{folder_id}'"))
