"""The MLflow run of a run folder, which is found by the folder's id in a tag.

Several copies of a folder may exist. The times of their resumes tell which one is ahead, and only
that one may change the MLflow run.
"""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from lilm_lightning.errors import UserError
from lilm_lightning.runs.mlflow.client import connect, experiment_id
from lilm_lightning.runs.mlflow.destination import Destination, describe_failure
from lilm_lightning.runs.run_folder import RunFolder, RunInfo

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


def identifying_tags(info: RunInfo) -> dict[str, str]:
    resumes = " ".join(map(str, info.resumed_at[-_RESUMES_IN_A_TAG:]))
    return {ID_TAG: info.id} | ({RESUMES_TAG: resumes} if resumes else {})


class TrackedRun:
    def __init__(
        self, folder: RunFolder, destination: Destination, may_create: bool = True
    ) -> None:
        self.folder = folder
        self.client = connect(destination)
        #: For the user: what MLflow lacks, or has under another name.
        self.notes: list[str] = []
        #: Why something is missing that another try may deliver.
        self.setback: Exception | None = None
        self._refused: set[tuple[str, str]] = set()
        self.run = self._find_or_create(folder.info(), destination, may_create)
        self.id: str = self.run.info.run_id
        self.link = destination.how_to_open(self.run.info.experiment_id, self.id)

    def _find_or_create(self, info: RunInfo, destination: Destination, may_create: bool) -> Run:
        known = _active_run(self.client, info.mlflow_run_id)
        experiment = known.info.experiment_id if known else experiment_id(self.client, destination)
        # By tag, so that neither a lost reply nor another store leads to a second copy.
        found = self.search(experiment, info.id)
        best = max(found, key=lambda run: (standing(info, run), resumes_of(run)), default=None)
        if best and standing(info, best) != Standing.DIVERGED:
            return best
        if not may_create:
            raise UserError(
                f"Another process is sending {self.folder.path}, and {destination} does not have "
                "it yet.\nRun this again in a moment, or once the run has ended."
            )
        if best:
            self.note(
                f"Another copy of this run has gone on as the MLflow run {best.info.run_id}, "
                "so this one gets an MLflow run of its own."
            )
        start = int(info.created * 1000)
        return self.client.create_run(experiment, start, identifying_tags(info), info.name[:250])

    def search(self, experiment: str, folder_id: str) -> list[Run]:
        if not RUN_ID.fullmatch(folder_id):
            return []
        return list(self.client.search_runs([experiment], f"tags.`{ID_TAG}` = '{folder_id}'"))

    def read(self) -> Run:
        """Ask MLflow for the run as it is now."""
        if (run := _active_run(self.client, self.id)) is None:
            raise MlflowException(f"The run {self.id} was deleted.")
        return run

    def speaks_for_the_run(self, info: RunInfo, run: Run) -> bool:
        """Whether the folder may replace what MLflow has, which an older copy may not."""
        if standing(info, run) != Standing.CURRENT:
            elsewhere = run.data.tags.get(FOLDER_TAG, "another folder")
            self.note(f"The run has gone on in {elsewhere}, so only scores are sent from here.")
            return False
        return info.copy_of_record is None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def log(self, kind: str, entries: Mapping[str, Sequence[Any]]) -> None:
        """Log `tags`, `params` or `metrics` by name. One that fails keeps no other out."""
        names = [name for name in entries if (kind, name) not in self._refused]
        batch: Any = {kind: [entry for name in names for entry in entries[name]]}
        try:
            self.client.log_batch(self.id, **batch)
            return
        except Exception as error:  # Each kind of store refuses in its own way.
            failure = error
        # If this fails too, the fault is not in the entries.
        self.client.set_tag(self.id, ID_TAG, self.run.data.tags[ID_TAG])
        if len(names) > 1:
            for half in names[: len(names) // 2], names[len(names) // 2 :]:
                self.log(kind, {name: entries[name] for name in half})
        else:
            self._refused.add((kind, names[0]))
            self.note(f"MLflow refused the {kind[:-1]} {names[0]!r}: {describe_failure(failure)}")
            if getattr(failure, "error_code", None) != "INVALID_PARAMETER_VALUE":
                self.setback = failure


def _active_run(client: MlflowClient, run_id: str | None) -> Run | None:
    try:
        run = client.get_run(run_id) if run_id else None
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run and run.info.lifecycle_stage == "active" else None
