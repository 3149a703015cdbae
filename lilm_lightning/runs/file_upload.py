"""Sending a run's files to the artifact store, which can fail while the rest of MLflow works."""

import tempfile
from contextlib import suppress
from pathlib import Path

import yaml

from lilm_lightning.errors import UserError
from lilm_lightning.runs.checkpoint_upload import CheckpointUpload
from lilm_lightning.runs.destination import describe_failure
from lilm_lightning.runs.mlflow_store import artifact_store
from lilm_lightning.runs.run_folder import redacted_yaml
from lilm_lightning.runs.tracked_run import TrackedRun

# An earlier release let some secrets into these.
_SETTINGS_FILES = ("config.yaml", "study.yaml")


class FileUpload:
    def __init__(self, tracked: TrackedRun) -> None:
        self.tracked, self._folder = tracked, tracked.folder
        self._sent: dict[str, int] = {}
        self._checkpoints: CheckpointUpload | None = None

    def send_news(self, *, with_checkpoints: bool) -> None:
        """Tries every file, and then raises a UserError that names those that did not arrive."""
        failures = {}
        if with_checkpoints:
            try:
                self._checkpoints = self._checkpoints or CheckpointUpload(self.tracked)
                self._checkpoints.send_news()
            except Exception as error:  # Each kind of store fails in its own way.
                self._checkpoints, failures["some checkpoints"] = None, error
        news = self._changed_files()
        if news and not self.tracked.speaks_for_the_run(self._folder.info()):
            return
        for name, (path, version) in news.items():
            try:
                self._send(name, path)
                self._sent[name] = version
            except Exception as error:
                failures[name] = error
        if failures:
            names = ", ".join(list(failures)[:5]) + (" and more" if len(failures) > 5 else "")
            cause = describe_failure(next(iter(failures.values())))
            raise UserError(f"MLflow's artifact store lacks {names}: {cause}")

    def _changed_files(self) -> dict[str, tuple[Path, int]]:
        root, changed = self._folder.artifacts, {}
        files = {path.relative_to(root).as_posix(): path for path in root.rglob("[!.]*")}
        for name, path in ({"config.yaml": self._folder.config_path} | files).items():
            with suppress(FileNotFoundError):  # A callback may replace its files.
                if path.is_file() and self._sent.get(name) != (version := path.stat().st_mtime_ns):
                    changed[name] = path, version
        return changed

    def _send(self, name: str, path: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            if name in _SETTINGS_FILES:
                text = redacted_yaml(yaml.safe_load(path.read_bytes()))
                (path := Path(scratch, name)).write_bytes(text.encode())
            store = artifact_store(self.tracked.client, self.tracked.run)
            store.log_artifact(str(path), name.rpartition("/")[0] or None)
