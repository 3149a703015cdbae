"""Making a run folder from what an artifact store holds, or bringing one up to date."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from mlflow.entities import Run

from lilm_lightning.atomic import explain_write_errors, replacing, write_text
from lilm_lightning.errors import UserError
from lilm_lightning.runs.metric_log import Row
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.runs.stored_run import Record, StoredRun
from lilm_lightning.runs.tracked_run import resumes_of


def rebuild(folder: RunFolder, run: Run, stored: StoredRun, number: int, record: Record) -> None:
    """run.json comes last: until then there is no run, or one that is still behind the store."""
    step = _fetch_newest_sound(folder, run, stored, record)
    if step not in record.checkpoints:  # The folder's own checkpoint is the later one.
        follow(folder, folder.info(), run, number)
        return
    scores = [row for row in folder.metrics.rows() if _is_scores(row)]
    for path, content in (
        (folder.config_path, record.config),
        (folder.metrics.path, record.metrics),
    ):
        with replacing(path) as output:
            output.write(content)
    arrived = [(row.step, row.metrics.keys()) for row in folder.metrics.rows() if _is_scores(row)]
    folder.metrics.rewind(sys.maxsize)  # The run may have been in the middle of a line.
    for row in scores:
        if (row.step, row.metrics.keys()) not in arrived:
            folder.metrics.append(row.step, row.metrics)
    for name in record.kept:
        write_text(folder.path / "kept" / name, "")
    for gone in folder.upload_marks().keys() - record.checkpoints.keys():
        folder.upload_mark(gone).unlink()
    # The earlier checkpoints stay in the store, for as long as the run would have kept them.
    for earlier, file in record.checkpoints.items():
        if earlier <= step:
            folder.mark_uploaded(earlier, file.sha256, folder.checkpoint_version(earlier))
    info = record.info
    if info.status == "RUNNING" or step < record.last_step:
        info = replace(info, status="KILLED", failure=None)
    follow(folder, info, run, number)


def follow(folder: RunFolder, info: RunInfo, run: Run, record_number: int) -> None:
    """Have a resume from this folder go on as the MLflow run `run`."""
    resumes = {key: text for key, text in run.data.tags.items() if key.startswith("resume.")}
    info.tags = info.tags | {key: text for key, text in resumes.items() if key.count(".") == 1}
    info.resumed_at = max(resumes_of(run), info.resumed_at, key=lambda moments: moments[-1:])
    info.copy_of_record, info.mlflow_run_id = record_number, run.info.run_id
    folder.write_info(info)


def _is_scores(row: Row) -> bool:
    return all(name.startswith("eval/") for name in row.metrics)


def _fetch_newest_sound(folder: RunFolder, run: Run, stored: StoredRun, record: Record) -> int:
    is_run = (folder.path / "run.json").exists()
    own_step = max(folder.checkpoints(), default=0) if is_run else 0
    scratch = folder.path / ".downloading"
    try:
        for step, file in sorted(record.checkpoints.items(), reverse=True):
            if step <= own_step:
                break
            target = folder.checkpoint_path(step)
            print(f"Fetching {target} from MLflow.", file=sys.stderr)
            if fetched := stored.fetch_checkpoint(file, scratch):
                _move(fetched, target)
                return step
            print(f"MLflow's copy of {target.name} is damaged.", file=sys.stderr)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if not own_step:
        raise UserError(
            f"No checkpoint of the MLflow run {run.info.run_id} is whole in its artifact store.\n"
            "If the run's folder still exists, copy it here or run `lightning sync` on it."
        )
    return own_step


def _move(source: Path, target: Path) -> None:
    with explain_write_errors(target), source.open("r+b") as file:
        os.fsync(file.fileno())
    with explain_write_errors(target):
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
