"""What --ckpt_path points to."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint_file import DamagedCheckpoint, read_checkpoint
from lilm_lightning.checkpoints.weights import newest_checkpoint
from lilm_lightning.errors import UserError
from lilm_lightning.runs.run_folder import RunFolder

_MLFLOW_RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})")


@dataclass
class Checkpoint:
    """A checkpoint to go on from."""

    path: Path
    step: int
    # The checkpoint's `lilm` and `experiment` entries. A plain Trainer writes only the first.
    module: dict[str, Any]
    experiment: dict[str, Any]
    config: dict[str, Any]
    # Set if the checkpoint is the last sound one of a run, which can then be continued.
    run: RunFolder | None = None

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        checkpoint = read_checkpoint(path)
        config = checkpoint["hyper_parameters"]["config"]
        experiment = checkpoint.get("experiment", {})
        return cls(path, checkpoint["global_step"], checkpoint["lilm"], experiment, config)

    @property
    def settings(self) -> dict[str, Any]:
        data = {key: self.module[key] for key in ("seq_len", "batch_size")}
        bare = {"model": {"config": self.config}, "data": data}
        settings: dict[str, Any] = self.experiment.get("settings", bare)
        return settings

    def require_still_newest(self) -> None:
        if self.run and not _is_newest(self.run, self.step):
            raise UserError(f"Another process has just written to {self.run.path}. Try again.")


def to_evaluate(ckpt_path: str, root: Path, name: str | None) -> Checkpoint:
    """`ckpt_path` may also be an MLflow run id, or `last`: the newest run, of `name` if given."""
    path = Path(ckpt_path)
    if ckpt_path == "last":
        path = root / name if name else _newest_run(root)
        if not RunFolder.find(path):
            raise UserError(f"There is no run in {path}. Check --name, or train first.")
    elif (run_id := _MLFLOW_RUN_ID.fullmatch(ckpt_path)) and not path.exists():
        from lilm_lightning.runs.lookup import folder_of_mlflow_run

        path = folder_of_mlflow_run(run_id[1], root).path
    elif (path / "study.json").is_file():
        raise UserError(
            f"{path} is a study.\nGive one of its runs, which `compare --format json` lists."
        )
    return Checkpoint.read(newest_checkpoint(path))


def _newest_run(root: Path) -> Path:
    runs = [RunFolder(path.parent) for path in root.glob("*/*/run.json")]
    if not (trained := [run for run in runs if run.checkpoints()]):
        raise UserError(f"No run in {root} has a checkpoint. Train first, or give a path.")
    return max(trained, key=lambda run: run.info().created).path


def to_resume(ckpt_path: str, runs_of_name: Path) -> tuple[Checkpoint | None, dict[str, Any]]:
    """The checkpoint, if there is one yet, and the settings that the run had."""
    path = runs_of_name if ckpt_path == "last" else Path(ckpt_path)
    if path.is_file():
        origin = Checkpoint.read(path)
        if (run := RunFolder.owning(path)) and _is_newest(run, origin.step):
            origin.run = run
        return origin, origin.settings
    run = RunFolder.find(path)
    if run is None:
        if ckpt_path == "last":
            return None, {}
        raise UserError(f"There is no checkpoint or run folder at {path}. Check --ckpt_path.")
    if not (saved := list(run.checkpoints().values())):
        # It ended before its first save, so it starts again from where it began.
        settings = run.settings()
        parent = settings.pop("ckpt_path", None)
        return Checkpoint.read(Path(parent)) if parent else None, settings
    while len(saved) > 1 and _is_damaged(saved[-1]):
        print(f"{saved.pop()} is damaged. Going back to {saved[-1].name}.", file=sys.stderr)
    origin = Checkpoint.read(saved[-1])
    origin.run = run
    return origin, origin.settings


def _is_newest(run: RunFolder, step: int) -> bool:
    return all(_is_damaged(path) for later, path in run.checkpoints().items() if later > step)


def _is_damaged(path: Path) -> bool:
    try:
        read_checkpoint(path)
    except DamagedCheckpoint:
        return True
    return False
