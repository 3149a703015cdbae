"""The run that stands for a whole study in MLflow. It has the others as children."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lilm_lightning.atomic import explain_write_errors, write_text
from lilm_lightning.errors import Stopped, UserError
from lilm_lightning.locks import locked
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.background import BackgroundSync
from lilm_lightning.runs.run_folder import RunFolder, RunInfo, Status
from lilm_lightning.studies.sweep.progress import log_progress
from lilm_lightning.studies.sweep.study_folder import StudyFolder
from lilm_lightning.studies.sweep.trial_dir import FAILED


@contextmanager
def parent_run(folder: StudyFolder, description: str, *, use_mlflow: bool) -> Iterator[str]:
    """Lock the study, create or claim its run, and give its id. `description` is its YAML."""
    with ExitStack() as held:
        with explain_write_errors(folder.path):
            try:
                held.enter_context(locked(folder.path / ".sweep.lock", timeout=0))
            except TimeoutError:
                raise UserError(f"Another sweep is running {folder.path}.\nWait for it.") from None
        if run := folder.parent_run():
            run.claim()
        else:
            info = RunInfo(folder.name, tags=RunFacts(command="sweep", study=folder.name).to_tags())
            run = RunFolder.create(folder.path.parent, info, {"name": folder.name})
        was_tracked = run.facts().study_uses_mlflow
        run.update("RUNNING", RunFacts(study_uses_mlflow=use_mlflow))
        write_text(run.artifacts / "study.yaml", description)
        if use_mlflow and not was_tracked:
            BackgroundSync(run).finish()  # It must be there before its first child.
        sync = BackgroundSync(run) if use_mlflow else None
        status: Status = "FAILED"
        try:
            yield run.info().id
            status = "FINISHED"
        except Stopped:
            status = "KILLED"
            raise
        finally:
            with suppress(UserError):  # It must not hide the error that has ended the sweep.
                _record_totals(folder, run)
            run.update(status)
            run.release()
            if sync:
                log_progress(*sync.finish(hurry=run.info().status == "KILLED").splitlines())


def _record_totals(folder: StudyFolder, run: RunFolder) -> None:
    """Log how the study stands, if that has changed. MLflow takes the time as the study's end."""
    variants = folder.index().variants
    trial_dirs = [folder.trial_dir(entry) for v in variants for entry in v.runs + v.trials]
    states = [trial_dir.state() for trial_dir in trial_dirs]
    totals: dict[str, float] = {
        "study/runs": len(states),
        "study/runs_finished": states.count("finished"),
        "study/runs_failed": sum(state in FAILED for state in states),
    }
    runs = [found for trial_dir in trial_dirs if (found := trial_dir.run())]
    rows = list(run.metrics.rows())
    # An edited study can have as many runs as before.
    is_new = bool(rows) and any(found.info().created > rows[-1].time for found in runs)
    if not rows or is_new or rows[-1].metrics != totals:
        run.metrics.append(len(rows), totals)


def send_artifacts(folder: StudyFolder) -> list[str]:
    run = folder.parent_run()
    # A running sweep sends them itself.
    if run is None or not run.facts().study_uses_mlflow or run.status() == "RUNNING":
        return []
    return [BackgroundSync(run).finish()]
