"""Sending what MLflow lacks of a run folder. Repeating it does no harm.

A sync has two halves: the record (tags, params, metrics and status), then the files. Each compares
the folder with what has arrived, so a sync that failed or was killed is mended by the next. Only
the holder of the folder's `sync` lock sends.
"""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml
from filelock import Timeout
from mlflow.entities import Param, Run, RunTag

from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.mlflow.checkpoints import CheckpointUpload
from lilm_lightning.runs.mlflow.client import artifact_store
from lilm_lightning.runs.mlflow.curves import CurveUpload
from lilm_lightning.runs.mlflow.destination import Destination, describe_failure
from lilm_lightning.runs.mlflow.names import Keys, in_parts
from lilm_lightning.runs.mlflow.tracked_run import (
    FOLDER_TAG,
    RESUMES_TAG,
    UPLOADED_TAG,
    TrackedRun,
    identifying_tags,
)
from lilm_lightning.runs.run_folder import RunFolder, RunInfo, redacted_yaml

_SECONDS_FOR_ANOTHER_SENDER = 20
# MLflow's limits.
_PARAM_LENGTH = 6000
_TAG_LENGTH = 8000
# Nothing rewrites these files, so they keep any secret that an earlier release let in.
_SETTINGS_FILES = ("config.yaml", "study.yaml")


@dataclass
class Receipt:
    run_id: str
    #: How to open the run.
    link: str
    #: For the user: what MLflow lacks, or has under another name.
    notes: list[str]
    #: False if something is missing that another try may deliver.
    is_whole: bool


def sync(folder: RunFolder, *, checkpoints: bool = False) -> Receipt:
    """Bring MLflow up to date with a run, or raise a UserError if it cannot be reached.

    With `checkpoints`, upload them even if the run did not set `upload_checkpoints`.
    """
    folder = RunFolder(folder.path)  # The writer's own handle would not see that it is writing.
    destination = Destination.from_environment()
    with destination.explain_errors(f"record {folder.path}"):
        is_running = folder.status() == "RUNNING"
        try:
            lock = folder.lock("sync").acquire(0 if is_running else _SECONDS_FOR_ANOTHER_SENDER)
        except Timeout:
            tracked = TrackedRun(folder, destination, may_create=False)
            notes = ["The run's own process is still sending it."]
            return Receipt(tracked.id, tracked.link, notes, is_whole=is_running)
        with lock:
            sender = Sender(folder, destination)
            tracked = sender.send_record()
            try:
                sender.send_files(checkpoints=checkpoints)
            except UserError as error:
                return Receipt(tracked.id, tracked.link, [*tracked.notes, str(error)], False)
    return Receipt(tracked.id, tracked.link, tracked.notes, is_whole=not tracked.setback)


class Sender:
    """The two halves of a sync, which two threads may repeat side by side.

    It remembers what has arrived only to save requests, and asks again after a failure.
    """

    def __init__(self, folder: RunFolder, destination: Destination) -> None:
        self.tracked: TrackedRun | None = None
        self._folder, self._destination = folder, destination
        self._curves: CurveUpload | None = None
        self._checkpoints: CheckpointUpload | None = None
        #: The MLflow run, the name and the time of change of each file that has arrived.
        self._sent_files: set[tuple[str, str, int]] = set()

    def send_record(self) -> TrackedRun:
        # Read first, so that no run shows as ended before its last point has arrived.
        status, info = self._folder.status(), self._folder.info()
        curves, self._curves = self._curves, None
        tracked = curves.tracked if curves else TrackedRun(self._folder, self._destination)
        self.tracked, arrived = tracked, tracked.read()
        # A resume rewrites metrics.jsonl.
        if curves is None or curves.resumed_at != max(info.resumed_at, default=0):
            curves = CurveUpload(tracked, info, arrived)
        if tracked.speaks_for_the_run(info, arrived):
            _set_tags(tracked, arrived, _tags(tracked, arrived, info))
            _send_params(tracked, arrived)
            curves.send_all(has_ended=status != "RUNNING")
            if tracked.notes:
                _set_tags(tracked, arrived, {"lilm.notes": "\n".join(tracked.notes)[:_TAG_LENGTH]})
            if status != "RUNNING":
                tracked.client.set_terminated(tracked.id, status, curves.last_trained_at)
            elif arrived.info.status != status:
                tracked.client.update_run(tracked.id, status)
        else:
            curves.send_scores()
        if not tracked.setback:
            self._curves = curves
        return tracked

    def send_files(self, *, checkpoints: bool = False) -> None:
        """Try every file, then raise a UserError that names those that did not arrive."""
        if (tracked := self.tracked) is None:
            return  # There is no MLflow run to put them in yet.
        failures = {}
        if checkpoints or self._folder.facts().upload_checkpoints:
            try:
                self._send_checkpoints(tracked)
            except Exception as error:  # Each kind of store fails in its own way.
                failures["some checkpoints"] = error
        changed = self._changed_files(tracked)
        if changed and not tracked.speaks_for_the_run(self._folder.info(), tracked.read()):
            return
        for name, (path, version) in changed.items():
            try:
                _send_file(tracked, name, path)
                self._sent_files.add((tracked.id, name, version))
            except Exception as error:
                failures[name] = error
        if failures:
            names = ", ".join(list(failures)[:5]) + (" and more" if len(failures) > 5 else "")
            cause = describe_failure(next(iter(failures.values())))
            raise UserError(f"MLflow's artifact store lacks {names}: {cause}")

    def _send_checkpoints(self, tracked: TrackedRun) -> None:
        upload, self._checkpoints = self._checkpoints, None
        if upload is None or upload.tracked.id != tracked.id:
            upload = CheckpointUpload(tracked)
        upload.tracked = tracked
        upload.send_news()
        self._checkpoints = upload

    def _changed_files(self, tracked: TrackedRun) -> dict[str, tuple[Path, int]]:
        root, changed = self._folder.artifacts, {}
        files = {path.relative_to(root).as_posix(): path for path in root.rglob("[!.]*")}
        for name, path in ({"config.yaml": self._folder.config_path} | files).items():
            with suppress(FileNotFoundError):  # A callback may replace its files.
                version = path.stat().st_mtime_ns if path.is_file() else None
                if version is not None and (tracked.id, name, version) not in self._sent_files:
                    changed[name] = path, version
        return changed


def _tags(tracked: TrackedRun, arrived: Run, info: RunInfo) -> dict[str, str]:
    """Give the run's tags under keys that MLflow takes, and those that link it to others."""
    own = identifying_tags(info) | {FOLDER_TAG: str(tracked.folder.path.resolve())}
    facts = info.facts
    links = {"parent.mlflow_run_id": facts.parent_run, "mlflow.parentRunId": facts.study_run}
    for link, folder_id in links.items():
        # The other run may arrive later than this one.
        if folder_id and link not in arrived.data.tags:
            for linked in tracked.search(arrived.info.experiment_id, str(folder_id))[:1]:
                own[link] = linked.info.run_id
    keys = Keys(also_allowed=":")
    keys |= {f"ours {key}": key for key in (*own, RESUMES_TAG, UPLOADED_TAG)}
    # Names that need no change get their key first.
    for name in sorted(info.tags, key=lambda name: Keys(":")[name] != name):
        if keys[name] != name:
            tracked.note(f"In MLflow the tag {name!r} is called {keys[name]!r}.")
    return own | {keys[name]: text for name, text in info.tags.items()}


def _set_tags(tracked: TrackedRun, arrived: Run, tags: dict[str, str]) -> None:
    parts = {k: v for key in tags for k, v in in_parts(key, tags[key], _TAG_LENGTH).items()}
    changed = {key: text for key, text in parts.items() if arrived.data.tags.get(key) != text}
    tracked.log("tags", {key: [RunTag(key, text)] for key, text in changed.items()})
    for key in arrived.data.tags.keys() - parts.keys():
        if re.sub(r"\.part\d+$", "", key) in tags:  # Of a value that was longer before.
            tracked.client.delete_tag(tracked.id, key)


def _send_params(tracked: TrackedRun, arrived: Run) -> None:
    """Send the settings that are missing. MLflow cannot change a param, so resumes add tags."""
    keys, missing = Keys(), {}
    for name, value in flatten(redact(tracked.folder.settings())).items():
        parts = [Param(*part) for part in in_parts(keys[name], value, _PARAM_LENGTH).items()]
        # By the last part, as a failure may have come between two.
        if parts[-1].key not in arrived.data.params:
            missing[name] = parts
    tracked.log("params", missing)


def _send_file(tracked: TrackedRun, name: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if name in _SETTINGS_FILES:
            text = redacted_yaml(yaml.safe_load(path.read_bytes()))
            (path := Path(scratch, name)).write_bytes(text.encode())
        store = artifact_store(tracked.client, tracked.run)
        store.log_artifact(str(path), name.rpartition("/")[0] or None)
