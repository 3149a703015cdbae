"""Keeping in MLflow's artifact store the checkpoints that the run folder keeps."""

import pickle
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow.utils.uri import is_local_uri

from lilm_lightning.redaction import redact
from lilm_lightning.runs.mlflow.client import artifact_store
from lilm_lightning.runs.mlflow.destination import describe_failure
from lilm_lightning.runs.mlflow.stored_run import Record, StoredFile, StoredRun, sha256_of
from lilm_lightning.runs.mlflow.tracked_run import UPLOADED_TAG, TrackedRun
from lilm_lightning.runs.run_folder import RunInfo, redacted_yaml


class CheckpointUpload:
    """Uploads the newest checkpoint first. After a failure, make a new one to ask what arrived."""

    def __init__(self, tracked: TrackedRun) -> None:
        self.tracked, self._folder = tracked, tracked.folder
        self._stored = StoredRun(artifact_store(tracked.client, tracked.run))
        found = self._stored.newest_record()
        self._record = found[1] if found else None
        self._unfit: set[tuple[int, int]] = set()
        self._seen: object = None
        if is_local_uri(place := tracked.run.info.artifact_uri, is_tracking_or_registry_uri=False):
            tracked.note(
                f"Checkpoints are copied to {place}, which outlives this machine only if it is on "
                "a shared disk."
            )

    def send_news(self) -> None:
        while (state := self._state_of_folder()) != self._seen:
            info = self._folder.info()
            if not self._is_current(info) or self._is_an_old_copy(info):
                self._seen = state
            elif (step := self._newest_missing()) is None:
                self._commit({})
                self._seen = state
            elif file := self._upload(step):
                self._commit({step: file})

    def _state_of_folder(self) -> object:
        info, folder = self._folder.info(), self._folder
        # While the run trains, its metrics go along with the next checkpoint.
        has_final_metrics = info.status != "RUNNING" and folder.metrics.path.exists()
        size = folder.metrics.path.stat().st_size if has_final_metrics else None
        return info, self._versions(), folder.upload_marks(), self._kept(), size

    def _versions(self) -> dict[int, int]:
        return {step: self._folder.checkpoint_version(step) for step in self._folder.checkpoints()}

    def _kept(self) -> list[str]:
        return sorted(mark.name for mark in self._folder.path.glob("kept/step-*"))

    def _is_current(self, info: RunInfo) -> bool:
        return self.tracked.speaks_for_the_run(info, self.tracked.read())

    def _is_an_old_copy(self, info: RunInfo) -> bool:
        if self._record is None or self._record.info.resumed_at != info.resumed_at:
            return False
        return self._record.last_step > max(self._folder.saved_steps(), default=0)

    def _listed(self) -> dict[int, StoredFile]:
        """Give the checkpoints in the store that the folder still wants there."""
        listed = self._record.checkpoints.items() if self._record else []
        marks = self._folder.upload_marks()
        return {
            step: file for step, file in listed if step in marks and marks[step][0] == file.sha256
        }

    def _newest_missing(self) -> int | None:
        marks, listed = self._folder.upload_marks(), self._listed()
        sent = {(step, version) for step, (_, version) in marks.items() if step in listed}
        return max(dict(self._versions().items() - sent - self._unfit), default=None)

    def _upload(self, step: int) -> StoredFile | None:
        path, version = self._folder.checkpoint_path(step), self._folder.checkpoint_version(step)
        staged = self._folder.path / ".uploading" / path.name
        shutil.rmtree(staged.parent, ignore_errors=True)
        staged.parent.mkdir()
        try:
            # The run may delete the checkpoint while it is on its way.
            if not _link_or_copy(path, staged):
                self._unfit.add((step, version))
                return None
            if fault := _why_not_to_upload(staged):
                self._unfit.add((step, version))
                self.tracked.note(f"{path} is not uploaded, since it {fault}.")
                return None
            file = self._add(step, staged)
        finally:
            shutil.rmtree(staged.parent, ignore_errors=True)
        self._folder.mark_uploaded(step, file.sha256, version)
        if not path.exists():
            self._folder.upload_mark(step).unlink(missing_ok=True)
        return file

    def _add(self, step: int, staged: Path) -> StoredFile:
        sha256 = sha256_of(staged)
        if (same := self._listed().get(step)) and same.sha256 == sha256:
            return same  # Only its date has changed.
        earlier = self._record.checkpoints.get(step) if self._record else None
        if earlier and earlier.name == staged.name:
            # A step can be saved again. What a record lists is not written over.
            staged = staged.rename(staged.with_stem(f"{staged.stem}-{sha256[:8]}"))
        self._stored.add_checkpoint(staged)
        return StoredFile(staged.name, staged.stat().st_size, sha256)

    def _commit(self, arrived: dict[int, StoredFile]) -> None:
        info, checkpoints = self._folder.info(), self._listed() | arrived
        before, last_step = self._record, max([0, *self._folder.saved_steps(), *arrived])
        # Wanted or not, the store's newest stays until a later one has arrived.
        for step, file in sorted(before.checkpoints.items() if before else [], reverse=True):
            if max(checkpoints, default=0) < step <= last_step:
                checkpoints[step] = file
        if not checkpoints or not self._is_current(info):
            return
        metrics = self._folder.metrics.path
        record = Record(
            info,
            redacted_yaml(self._folder.settings()).encode(),
            metrics.read_bytes() if metrics.exists() else b"",
            checkpoints,
            self._kept(),
            last_step,
        )
        ignored: Any = {"metrics": b""} if info.status == "RUNNING" else {}
        if before is None or replace(record, **ignored) != replace(before, **ignored):
            self._stored.add_record(record)
            self._record = record
        self.tracked.client.set_tag(self.tracked.id, UPLOADED_TAG, str(max(checkpoints)))
        try:
            self._stored.delete_all_but(record)
        except Exception as error:  # Some stores, and some accounts, cannot delete.
            self.tracked.note(f"Old checkpoints stay in MLflow: {describe_failure(error)}")


def _link_or_copy(source: Path, target: Path) -> bool:
    try:
        try:
            target.hardlink_to(source.resolve())
        except OSError:  # Not every file system has links.
            shutil.copyfile(source, target)
    except FileNotFoundError:
        return False
    return True


def _why_not_to_upload(checkpoint: Path) -> str | None:
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            if archive.testzip():
                return "is damaged"
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                experiment = _PlainValues(file).load().get("experiment", {})
    except Exception:  # A flipped bit in a zip's index can raise nearly anything.
        return "is damaged"
    settings = experiment.get("settings")
    # An earlier release let some secrets into its checkpoints.
    return None if repr(redact(settings)) == repr(settings) else "may hold a secret"


class _Anything(dict[Any, Any]):
    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = append = extend = __init__


class _PlainValues(pickle.Unpickler):
    """Reads a checkpoint without torch, and without running or importing what it names."""

    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, pid: Any) -> None:
        return None
