"""Finding the run that a user means by a name, a folder, `last` or an MLflow run id."""

import re
from pathlib import Path

from lilm_lightning.checkpoints.checkpoint_file import is_damaged
from lilm_lightning.errors import UserError, warn_once
from lilm_lightning.runs.mlflow.destination import Destination
from lilm_lightning.runs.run_folder import RunFolder

RUNS = Path("runs")
_IF_LOST = "Copy its run's folder here, or drop --ckpt_path to train from step 0."
_MLFLOW_RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})/?")


class NoCheckpoint(UserError):
    """There is no checkpoint yet. `run` is the run that has not saved one, if there is a run."""

    def __init__(self, message: str, run: RunFolder | None = None) -> None:
        super().__init__(message)
        self.run = run


def find_run(
    given: str, root: Path, name: str | None, fetches: bool, newest_anywhere: bool
) -> RunFolder:
    """Find the run. `Checkpoint.find` explains the arguments."""
    if given == "last":
        return _last_run(root, name, fetches, newest_anywhere)
    path = Path(given).expanduser()
    if run_id := mlflow_run_id(given):
        from lilm_lightning.runs.mlflow.fetch import folder_of_mlflow_run

        return folder_of_mlflow_run(run_id, root)
    for folder in (path, root / path, root / "studies" / path):
        if (folder / "study.json").is_file():
            raise UserError(
                f"{folder} is a study.\nGive one of its runs, which `compare --format json` lists."
            )
        if run := _newest_run(folder.parent if folder.name == "checkpoints" else folder):
            return run
    raise UserError(
        f"There is no checkpoint or run folder at {given}.\n"
        "Check the path. Give an MLflow run as runs:/ID."
    )


def mlflow_run_id(given: str) -> str | None:
    """Give the id, if `given` names an MLflow run."""
    found = _MLFLOW_RUN_ID.fullmatch(given)
    return found[1] if found and not Path(given).exists() else None


def newest_checkpoint(run: RunFolder, *, asks_mlflow: bool) -> Path:
    """Give the run's newest checkpoint that is not damaged."""
    if asks_mlflow and _is_in_mlflow(run):
        from lilm_lightning.runs.mlflow.fetch import catch_up

        catch_up(run)
    for path in reversed(saved := run.checkpoints().values()):
        if not is_damaged(path):
            return path
        warn_once(f"{path} is damaged, and is passed over.")
    if saved and run.upload_marks():
        raise UserError(f"Delete the damaged checkpoints of {run.path}, so `fit` fetches MLflow's.")
    raise NoCheckpoint(f"The run {run.path} has no {'sound ' * bool(saved)}checkpoint yet.", run)


def saved_checkpoint(run: RunFolder, step: int) -> Path:
    """Give a checkpoint that the run has saved, from MLflow if it is only there."""
    path = run.checkpoint_path(step)
    if not path.exists() and step in run.upload_marks() and _has_mlflow():
        from lilm_lightning.runs.mlflow.fetch import fetch_checkpoint

        fetch_checkpoint(run, step)
    if not path.exists():
        raise UserError(f"{path} is not here, and cannot be fetched from MLflow.\n{_IF_LOST}")
    return path


def branch_point(run: RunFolder, *, fetches: bool) -> tuple[RunFolder, int] | None:
    """Give the run and the step that a run branched from, also if the runs have moved since."""
    recorded = Path(run.facts().parent_checkpoint or "")
    if not (step := re.fullmatch(r"step-(\d+)\.ckpt", recorded.name)):
        return None
    beside = run.path.resolve().parents[1].joinpath(*recorded.parts[-4:])
    parent = RunFolder.owning(recorded) or RunFolder.owning(beside)
    is_here = recorded.exists() or (parent and int(step[1]) in parent.saved_steps())
    if fetches and not is_here and _is_in_mlflow(run):
        from lilm_lightning.runs.mlflow.fetch import fetch_parent

        if not (parent := fetch_parent(run) or parent):
            raise UserError(f"{recorded} is not here, nor is its run in MLflow.\n{_IF_LOST}")
    return (parent, int(step[1])) if parent else None


def _has_mlflow() -> bool:
    return not Destination.from_environment().is_missing


def _is_in_mlflow(run: RunFolder) -> bool:
    return bool(run.facts().upload_checkpoints) and _has_mlflow()


def _last_run(root: Path, name: str | None, fetches: bool, newest_anywhere: bool) -> RunFolder:
    run = _newest_run(root / name) if name else _newest_trained_run(root)
    may_be_elsewhere = (newest_anywhere and _is_in_mlflow(run)) if run else _has_mlflow()
    if name and fetches and may_be_elsewhere:
        from lilm_lightning.runs.mlflow.fetch import fetch_newest_run

        run = fetch_newest_run(name, root) or run
    if not run:
        folder = root / (name or "")
        raise NoCheckpoint(f"There is no run in {folder}. Check --name, or train first.")
    return run


def _newest_run(path: Path) -> RunFolder | None:
    """Give the run at `path`, or the newest one in the folder of a name.

    A run that died before its first save gives way to one that has been trained on since.
    """
    run = RunFolder.find(path)
    if run is None or run.path == path or run.checkpoints():
        return run

    def last_trained(other: RunFolder) -> float:
        times = (row.time for row in other.metrics.rows() if "train/tokens" in row.metrics)
        return max([other.info().created, *times])

    return max(RunFolder.under(path), key=last_trained)


def _newest_trained_run(root: Path) -> RunFolder | None:
    runs = reversed(RunFolder.under(root, "*/*"))
    return next((run for run in runs if run.facts().command == "fit" and run.checkpoints()), None)
