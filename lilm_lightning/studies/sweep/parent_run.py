"""The run that stands for a whole study in MLflow. It has the others as children."""

import shlex

from filelock import FileLock, Timeout

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.errors import UserError
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.background import BackgroundSync
from lilm_lightning.runs.run_folder import RunFolder, RunInfo, Status
from lilm_lightning.studies.sweep.study_folder import StudyFolder


class ParentRun:
    def __init__(self, folder: StudyFolder, *, use_mlflow: bool) -> None:
        self._folder, self._use_mlflow = folder, use_mlflow
        self._lock = FileLock(folder.path / ".sweep.lock")
        self._run: RunFolder | None = None
        self._sync: BackgroundSync | None = None
        self.id = ""

    def open(self, description: str) -> None:
        """Lock the study, and create or claim its run. `description` is the study's YAML."""
        path, name = self._folder.path, self._folder.name
        with explain_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise UserError(f"Another sweep is running {path}.\nWait for it.") from None
        if earlier := self._folder.parent_run():
            earlier.claim()
        info = RunInfo(name, tags=RunFacts(command="sweep", study=name).to_tags())
        run = self._run = earlier or RunFolder.create(path.parent, info, {"name": name})
        was_tracked = run.facts().study_uses_mlflow
        run.update("RUNNING", RunFacts(study_uses_mlflow=self._use_mlflow))
        self.id = run.info().id
        write_text(run.artifacts / "study.yaml", description)
        if self._use_mlflow:
            if not was_tracked:
                BackgroundSync(run).finish(hurry=False)  # It must be there before its first child.
            self._sync = BackgroundSync(run)

    def close(self, status: Status) -> list[str]:
        """End the run, and return a line on where the study is in MLflow."""
        assert self._run is not None
        try:
            self._run.update(status)
        finally:
            self._run.release()
            link = self._sync.finish(hurry=status == "KILLED") if self._sync else None
            self._lock.release()
        return [_describe_link(self._folder, link)] if self._sync else []


def send_artifacts(folder: StudyFolder) -> list[str]:
    run = folder.parent_run()
    # A running sweep sends them itself.
    if run is None or not run.facts().study_uses_mlflow or run.status() == "RUNNING":
        return []
    return [_describe_link(folder, BackgroundSync(run).finish(hurry=False))]


def _describe_link(folder: StudyFolder, link: str | None) -> str:
    command = shlex.join(["lightning", "sync", str(folder.path)])
    return f"MLflow: {link}" if link else f"MLflow lacks some of the study. Send it with: {command}"
