"""runs/<name>/<run>/: everything that a run leaves behind.

A folder is a run once it has a run.json, and it has one writer at a time. Secrets are stripped as
its files are written.
"""

import copy
import json
import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from lilm_lightning import atomic
from lilm_lightning.atomic import explain_write_errors
from lilm_lightning.config.yaml_file import load_yaml
from lilm_lightning.errors import DamagedFile, UserError, warn_once
from lilm_lightning.locks import locked
from lilm_lightning.redaction import redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.metric_log import MetricLog
from lilm_lightning.runs.migrate import FORMAT, migrate_run_info

Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.ckpt")
# Long enough to outlast someone who only looks whether the run is alive.
_LOCK_WAIT_SECONDS = 2
_IF_DAMAGED = "Restore it, or delete the run's run.json and give a checkpoint as --ckpt_path."


@dataclass
class RunInfo:
    """The content of run.json."""

    name: str
    id: str = field(
        # Not from `random`, which follows the experiment's seed.
        default_factory=lambda: (
            time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(3)
        )
    )
    created: float = field(default_factory=time.time)
    status: Status = "RUNNING"
    #: The stored form of `facts`.
    tags: dict[str, str] = field(default_factory=dict)
    #: Why the run FAILED: the error's class, such as Diverged, and its message.
    failure: dict[str, str] | None = None
    #: When each resume began, in milliseconds. It tells which of two copies of a run is ahead.
    resumed_at: list[int] = field(default_factory=list)
    #: Set while the folder only reflects a run that another folder wrote: its record in MLflow.
    copy_of_record: int | None = None
    #: Known if the folder was fetched from MLflow, whatever the experiment that it is in.
    mlflow_run_id: str | None = None
    format: int = FORMAT

    @property
    def facts(self) -> RunFacts:
        return RunFacts.from_tags(self.tags)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        # Whatever is put here goes to MLflow under the same relative path.
        self.artifacts = path / "artifacts"
        self.metrics = MetricLog(path / "metrics.jsonl")
        self._info_path = path / "run.json"
        self._claim = ExitStack()

    @classmethod
    def create(cls, root: Path, info: RunInfo, settings: dict[str, Any]) -> Self:
        """Make a new run's folder, and claim it for this process."""
        run = cls(root / info.name / info.id)
        with explain_write_errors(run.path):
            run.path.mkdir(parents=True)
        run.claim()
        # A run that was killed in a save may never be resumed, and half a checkpoint is large.
        for folder in run.path.parent.glob("*/checkpoints"):
            atomic.remove_leftovers(folder)
        atomic.write_with_spare(run.config_path, redacted_yaml(settings))
        # Last, because run.json is what makes the folder a run.
        run.write_info(info)
        return run

    @classmethod
    def under(cls, folder: Path, pattern: str = "*") -> list[Self]:
        """List the runs whose folders match, oldest first. A damaged one is named and left out."""
        created = {}
        for path in folder.glob(f"{pattern}/run.json"):
            try:
                created[path.parent] = cls(path.parent).info().created
            except DamagedFile:
                warn_once(f"{path} is damaged, so that run is left out.")
        return [cls(path) for path in sorted(created, key=lambda path: created[path])]

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """Give the run at `path`, or the newest one if `path` is the folder of a name."""
        if (path / "run.json").is_file():
            return cls(path)
        if newest := max(path.glob("*/run.json"), default=None):  # Its name begins with its time.
            cls(newest.parent).info()  # If it is damaged, an older run must not stand in for it.
        runs = cls.under(path)
        return runs[-1] if runs else None

    @classmethod
    def owning(cls, checkpoint: Path) -> Self | None:
        folder = checkpoint.resolve().parent
        is_in_run = folder.name == "checkpoints" and (folder.parent / "run.json").is_file()
        return cls(folder.parent) if is_in_run else None

    def claim(self) -> None:
        """Become the run's only writer. The system lets go of the claim when the process dies."""
        with explain_write_errors(self.path):
            try:
                self._claim.enter_context(self.lock("writer", _LOCK_WAIT_SECONDS))
            except TimeoutError:
                raise UserError(
                    f"Another process is writing to the run {self.path}.\n"
                    "Wait for it or stop it, or leave out --ckpt_path to start a new run."
                ) from None
            for leftover in (self.path / "checkpoints").glob(".*.partial"):
                atomic.remove_scratch(leftover)

    def release(self) -> None:
        self._claim.close()

    def info(self) -> RunInfo:
        def parse(content: bytes) -> RunInfo:
            return RunInfo(**migrate_run_info(json.loads(content), self.path))

        return atomic.read_with_spare(self._info_path, parse, _IF_DAMAGED)

    def facts(self) -> RunFacts:
        return self.info().facts

    def settings(self) -> dict[str, Any]:
        return copy.deepcopy(atomic.read_with_spare(self.config_path, _parse_settings, _IF_DAMAGED))

    def update(
        self, status: Status, facts: RunFacts | None = None, error: BaseException | None = None
    ) -> None:
        """Set the status, and those of `facts` that are not None or empty."""
        info = self.info()
        info.status, info.copy_of_record = status, None
        info.failure = (
            {"kind": type(error).__name__, "message": redact(str(error))} if error else None
        )
        info.tags |= facts.to_tags() if facts else {}
        self.write_info(info)

    def rewind(self, step: int) -> None:
        """Begin a resume: forget what came after `step`, which is about to be trained again."""
        self.metrics.rewind(step)
        with explain_write_errors(self.path):
            for uploaded in self.upload_marks():
                if uploaded > step:
                    self.upload_mark(uploaded).unlink(missing_ok=True)
        info = self.info()
        info.resumed_at.append(max([int(time.time() * 1000), *info.resumed_at]) + 1)
        info.copy_of_record = None
        self.write_info(info)

    def write_info(self, info: RunInfo) -> None:
        atomic.write_with_spare(self._info_path, json.dumps(redact(asdict(info)), indent=2) + "\n")

    def status(self) -> Status:
        """Give the true status: a run that says RUNNING but has no writer was killed."""
        if (status := self.info().status) != "RUNNING":
            return status
        with ExitStack() as turn:
            # Two who look at once would take each other for the writer. But a lock that is not
            # ours to open, or that a suspended process holds, must not keep anyone from looking.
            with suppress(OSError):
                turn.enter_context(self.lock("look", _LOCK_WAIT_SECONDS))
            try:
                with self.lock("writer", timeout=0):
                    status = self.info().status
            except TimeoutError:
                return "RUNNING"
        return "KILLED" if status == "RUNNING" else status

    def write_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Write artifacts/tables/NAME.json, in the form that MLflow shows as a table."""
        columns = list(dict.fromkeys(column for row in rows for column in row))
        table = {"columns": columns, "data": [[row.get(key) for key in columns] for row in rows]}
        atomic.write_text(self.artifacts / "tables" / f"{name}.json", json.dumps(table))

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:07d}.ckpt"

    def checkpoints(self) -> dict[int, Path]:
        """List the checkpoints in the folder by step, oldest first."""
        paths = (self.path / "checkpoints").glob("*.ckpt")
        found = {int(m[1]): path for path in paths if (m := _CHECKPOINT_NAME.fullmatch(path.name))}
        return dict(sorted(found.items()))

    def upload_mark(self, step: int) -> Path:
        """Give the path of the mark that a checkpoint is in MLflow, and is to stay there."""
        return self.path / "uploaded" / self.checkpoint_path(step).stem

    def mark_uploaded(self, step: int, sha256: str, version: int) -> None:
        atomic.write_text(self.upload_mark(step), f"{sha256} {version}\n")

    def upload_marks(self) -> dict[int, tuple[str, int]]:
        marks = {}
        for mark in self.path.glob("uploaded/step-*"):
            with suppress(FileNotFoundError, ValueError):
                sha256, version = mark.read_text().split()
                marks[int(mark.name.removeprefix("step-"))] = sha256, int(version)
        return marks

    def checkpoint_version(self, step: int) -> int:
        try:
            return self.checkpoint_path(step).stat().st_mtime_ns
        except FileNotFoundError:
            return 0

    def saved_steps(self) -> list[int]:
        """List the steps that have a checkpoint here or in MLflow, oldest first."""
        return sorted(self.checkpoints().keys() | self.upload_marks().keys())

    def discard_checkpoint(self, step: int) -> None:
        """Delete a checkpoint. It leaves MLflow too, once a later one has arrived there."""
        self.checkpoint_path(step).unlink(missing_ok=True)
        self.upload_mark(step).unlink(missing_ok=True)

    def lock(self, purpose: str, timeout: float = math.inf) -> AbstractContextManager[None]:
        return locked(self.path / f".{purpose}.lock", timeout)


@lru_cache(maxsize=1024)  # `compare` asks each run several times, and YAML is slow to parse.
def _parse_settings(content: bytes) -> dict[str, Any]:
    return dict(load_yaml(content))


def redacted_yaml(settings: Any) -> str:
    return yaml.safe_dump(redact(settings), sort_keys=False, allow_unicode=True)
