"""Sending what MLflow lacks of a run folder. Repeating it does no harm.

Each part compares the folder with what has arrived, so a sync that failed or was killed is mended
by the next, and a part that fails keeps no other out. Syncs of one folder take turns. Checkpoints
have a turn of their own, so that another sync can send the metrics during a long upload.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Param, Run
from mlflow.utils.uri import is_local_uri

from lilm_lightning.config.yaml_file import read_yaml
from lilm_lightning.redaction import redact
from lilm_lightning.runs.mlflow import tracked_run, waiting
from lilm_lightning.runs.mlflow.checkpoints import send_checkpoints, upload_state
from lilm_lightning.runs.mlflow.client import artifact_store, connect, put_metric_first, retry
from lilm_lightning.runs.mlflow.colours import colour_runs
from lilm_lightning.runs.mlflow.curves import Curves
from lilm_lightning.runs.mlflow.data_sets import send_data_sets
from lilm_lightning.runs.mlflow.destination import Destination, describe_failure
from lilm_lightning.runs.mlflow.names import Keys, in_parts
from lilm_lightning.runs.mlflow.params import params_of
from lilm_lightning.runs.mlflow.run_list import LIST_TAG, list_name, read_list
from lilm_lightning.runs.mlflow.saved_view import save_view
from lilm_lightning.runs.mlflow.study_page import describe_study
from lilm_lightning.runs.mlflow.tables import register_tables
from lilm_lightning.runs.mlflow.tags import TAG_LENGTH, send_tags, set_tags
from lilm_lightning.runs.mlflow.tracked_run import FOLDER_TAG, PARENT_TAG, RESUMES_TAG, UPLOADED_TAG
from lilm_lightning.runs.run_folder import RunFolder, RunInfo, redacted_yaml

_SECONDS_FOR_A_TURN = 60
_PARAM_LENGTH = 6000  # MLflow's limit.
# Nothing rewrites these files, so they keep any secret that an earlier release let in.
_SETTINGS_FILES = ("config.yaml", "study.yaml")


@dataclass
class Receipt:
    run_id: str
    destination: Destination
    #: The run's own page, and that of the list which has it, if its view could be saved.
    page: str
    list_page: str | None = None
    is_study: bool = False
    #: For the user: what MLflow lacks, or has under another name.
    notes: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def link(self) -> str:
        """How to open the list, and on a second line the run."""
        if self.list_page is None:
            return self.destination.how_to_open(self.page)
        own = "The verdict" if self.is_study else "This run"
        address = self.destination.address_of(self.page)
        return f"{self.destination.how_to_open(self.list_page)}\n{own}: {address}"

    @contextmanager
    def noting_failure(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each kind of store fails in its own way.
            self.notes.append(f"MLflow lacks some {part}: {describe_failure(error)}")
            self.is_whole = False


@dataclass
class Cache:
    """What earlier syncs of a folder have sent. It only saves requests."""

    run_id: str | None = None
    #: By the MLflow run and the folder's resumes, since a resume rewrites metrics.jsonl.
    curves: dict[tuple[str, int], Curves] = field(default_factory=dict)
    #: The MLflow run, the name and the time of change of each file.
    files: set[tuple[str, str, int]] = field(default_factory=set)
    upload_state: object = None
    #: The state of the run when its list's view was saved, and the page of that view.
    view: tuple[object, str] | None = None


def sync(
    folder: RunFolder, *, checkpoints: bool | None = None, cache: Cache | None = None
) -> Receipt:
    """Bring MLflow up to date with a run, or raise a UserError if it cannot be reached.

    By default the run's own `upload_checkpoints` says whether its checkpoints go too.
    """
    mark = waiting.read_mark(folder)
    is_last = mark and checkpoints is not False and folder.status() != "RUNNING"
    destination = replace(Destination.from_environment(), **mark.get("destination", {}))
    receipt = _send(folder, destination, checkpoints, cache or Cache())
    if is_last and receipt.is_whole and waiting.read_mark(folder) == mark:  # No job has renewed it.
        waiting.remove_mark(folder)
    return receipt


def _send(
    folder: RunFolder, destination: Destination, checkpoints: bool | None, cache: Cache
) -> Receipt:
    with (
        destination.explain_errors(f"record {folder.path}"),
        folder.lock("sync", _SECONDS_FOR_A_TURN),
    ):
        client, info = connect(destination), folder.info()
        likely_id = cache.run_id or info.mlflow_run_id
        run = tracked_run.find_or_create_run(client, destination, info, likely_id)
        cache.run_id = run_id = run.info.run_id
        page = f"experiments/{run.info.experiment_id}/runs/{run_id}"
        receipt = Receipt(run_id, destination, page, is_study=info.facts.command == "sweep")
        if not tracked_run.may_overwrite(info, run):
            Curves(client, run, info).send_scores(folder.metrics)
            origin = run.data.tags.get(FOLDER_TAG, "another folder")
            receipt.notes.append(f"This is a copy of {origin}, so only its scores are sent.")
            _update_list(client, run_id, folder, cache, receipt)
            return receipt

        if destination.parent_run_id and not info.facts.study_run:
            receipt.notes.append("Each folder has its own MLflow run, here under MLFLOW_RUN_ID.")
        own_tags = _own_tags(client, run, folder, info)
        set_tags(client, run, own_tags)
        with receipt.noting_failure("tags"):
            reserved = [*own_tags, RESUMES_TAG, UPLOADED_TAG]
            receipt.notes += send_tags(client, run, info.tags, reserved)
        with receipt.noting_failure("params"):
            _send_params(client, run, folder)
        with receipt.noting_failure("data sets"):
            send_data_sets(client, run, redact(folder.settings()), info.facts)
        with receipt.noting_failure("metrics"):
            receipt.notes += _send_metrics_and_status(client, run, folder, info, cache)
        with receipt.noting_failure("files"):
            receipt.notes += register_tables(client, run, _send_files(client, run, folder, cache))
        _update_list(client, run_id, folder, cache, receipt)
        if receipt.is_study:
            with receipt.noting_failure("of the study's page"):
                describe_study(client, run, folder, receipt.list_page)
        if receipt.notes or "lilm.notes" in run.data.tags:
            set_tags(client, run, {"lilm.notes": "\n".join(receipt.notes)[:TAG_LENGTH]})

    if info.facts.upload_checkpoints if checkpoints is None else checkpoints:
        if is_local_uri(place := run.info.artifact_uri, is_tracking_or_registry_uri=False):
            receipt.notes.append(
                f"Checkpoints are lost with this machine unless {place} is shared."
            )
        with (
            receipt.noting_failure("checkpoints"),
            folder.lock("upload", _SECONDS_FOR_A_TURN),
        ):
            if (state := (run_id, upload_state(folder))) != cache.upload_state:
                receipt.notes += send_checkpoints(client, run, folder)
                cache.upload_state = state
    return receipt


def _own_tags(client: MlflowClient, run: Run, folder: RunFolder, info: RunInfo) -> dict[str, str]:
    """Give the tags that tie the MLflow run to its folder, its list, its parent and its study."""
    tags = tracked_run.identifying_tags(info) | {FOLDER_TAG: str(folder.path.resolve())}
    facts = info.facts
    if facts.command != "sweep":
        tags[LIST_TAG] = list_name(info)
    links = {"parent.mlflow_run_id": facts.parent_run, PARENT_TAG: facts.study_run}
    for link, folder_id in links.items():
        # The other run may arrive later than this one.
        if folder_id and link not in run.data.tags:
            for linked in tracked_run.runs_of_folder(client, run.info.experiment_id, folder_id)[:1]:
                tags[link] = linked.info.run_id
    return tags


def _send_params(client: MlflowClient, run: Run, folder: RunFolder) -> None:
    """Send the settings that are missing. MLflow cannot change a param, so resumes add tags."""
    keys, settings = Keys(), params_of(redact(folder.settings()))
    parts = [p for name in settings for p in in_parts(keys[name], settings[name], _PARAM_LENGTH)]
    missing = [Param(key, text) for key, text in parts if key not in run.data.params]
    client.log_batch(run.info.run_id, params=missing)


def _send_metrics_and_status(
    client: MlflowClient, run: Run, folder: RunFolder, info: RunInfo, cache: Cache
) -> list[str]:
    # Read first and set last, so that no run shows as ended before its last point has arrived.
    status, run_id = folder.status(), run.info.run_id
    key = run_id, max(info.resumed_at, default=0)
    # Out of the cache until it has worked, so that after a failure we ask what has arrived.
    curves = cache.curves.pop(key, None) or Curves(client, run, info)
    curves.send_all(folder.metrics, has_ended=status != "RUNNING")
    cache.curves = {key: curves}
    if status != "RUNNING":
        client.set_terminated(run_id, status, curves.last_trained_at)
    elif run.info.status != status:
        client.update_run(run_id, status)
    return curves.keys.describe_renamed("metric")


def _send_files(client: MlflowClient, run: Run, folder: RunFolder, cache: Cache) -> list[str]:
    """Send the files that have changed, and list all that MLflow now has from the folder."""
    store, root = artifact_store(client, run), folder.artifacts
    files = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("[!.]*"))}
    for name, path in ({"config.yaml": folder.config_path} | files).items():
        with suppress(FileNotFoundError):  # A callback may replace its files.
            version = run.info.run_id, name, path.stat().st_mtime_ns
            if version in cache.files or path.is_dir():
                continue
            if name in _SETTINGS_FILES:
                with tempfile.TemporaryDirectory() as scratch:
                    Path(scratch, name).write_bytes(redacted_yaml(read_yaml(path)).encode())
                    store.log_artifacts(scratch)
            else:
                store.log_artifact(str(path), name.rpartition("/")[0] or None)
            cache.files.add(version)
    return [name for run_id, name, _ in cache.files if run_id == run.info.run_id]


def _update_list(
    client: MlflowClient, run_id: str, folder: RunFolder, cache: Cache, receipt: Receipt
) -> None:
    """Renew the view of the run's list, if the run has begun, ended or gained a metric."""

    def renew(experiment: str) -> str:
        # A retry reads the list again, or it would undo the work of the run that came first.
        listed = read_list(client, experiment, folder)
        colour_runs(client, listed.runs)
        put_metric_first(client, run_id, listed.metrics[0])
        return save_view(client, experiment, listed, folder.facts())

    try:
        run = client.get_run(run_id)
        state = run_id, run.info.status, set(run.data.metrics)
        if cache.view is None or cache.view[0] != state:
            cache.view = state, retry(lambda: renew(run.info.experiment_id))
        receipt.list_page = cache.view[1]
    except Exception as error:  # The run itself is whole, also where views are not allowed.
        receipt.notes.append(f"MLflow's list of runs was not set up: {describe_failure(error)}")
