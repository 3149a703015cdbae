"""runs/<name>/<run>/: everything that a run leaves behind."""

import json
import re
import secrets
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from filelock import FileLock, Timeout

from lilm_lightning.atomic import PARTIAL_SUFFIX, explain_write_errors, write_text
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.runs.metric_log import MetricLog

FORMAT = 2
Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.ckpt")
# Long enough to outlast someone who only looks whether the run is alive.
_LOCK_WAIT_SECONDS = 2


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
    tags: dict[str, str] = field(default_factory=dict)
    #: Why the run FAILED: the error's class, such as Diverged, and its message.
    failure: dict[str, str] | None = None
    format: int = FORMAT


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        # Whatever is put here goes to MLflow under the same relative path.
        self.artifacts = path / "artifacts"
        self.metrics = MetricLog(path / "metrics.jsonl")
        self._info_path = path / "run.json"
        self._lock = FileLock(path / ".writer.lock")

    @classmethod
    def create(cls, root: Path, info: RunInfo, settings: dict[str, Any]) -> Self:
        """A new run, claimed by this process."""
        run = cls(root / info.name / info.id)
        with explain_write_errors(run.path):
            run.path.mkdir(parents=True)
        run.claim()
        text = yaml.safe_dump(redact(settings), sort_keys=False, allow_unicode=True)
        write_text(run.config_path, text)
        # Last, because run.json is what makes the folder a run.
        run._write_info(info)
        return run

    @classmethod
    def named(cls, root: Path, name: str) -> list[Self]:
        """The runs of a name, oldest first."""
        runs = [cls(path.parent) for path in (root / name).glob("*/run.json")]
        return sorted(runs, key=lambda run: run.info().created)

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The run at `path`, or the newest one if `path` is the folder of a name."""
        if (path / "run.json").is_file():
            return cls(path)
        runs = cls.named(path.parent, path.name)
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
                self._lock.acquire(timeout=_LOCK_WAIT_SECONDS)
            except Timeout:
                raise UserError(
                    f"Another process is writing to the run {self.path}.\n"
                    "Wait for it or stop it, or leave out --ckpt_path to start a new run."
                ) from None
            for leftover in (self.path / "checkpoints").glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()

    def release(self) -> None:
        self._lock.release()

    def info(self) -> RunInfo:
        try:
            fields = json.loads(self._info_path.read_bytes())
            if fields["format"] > FORMAT:
                raise UserError(f"{self.path} is from a newer lilm_lightning. Upgrade to open it.")
            return RunInfo(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._info_path} is damaged ({error}). Restore it.") from error

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = yaml.safe_load(self.config_path.read_bytes())
        return settings

    def update(
        self, status: Status, tags: dict[str, str] | None = None, error: BaseException | None = None
    ) -> None:
        info = self.info()
        info.status, info.format = status, FORMAT
        info.failure = (
            {"kind": type(error).__name__, "message": redact(str(error))} if error else None
        )
        info.tags.update(tags or {})
        self._write_info(info)

    def _write_info(self, info: RunInfo) -> None:
        write_text(self._info_path, json.dumps(redact(asdict(info)), indent=2) + "\n")

    def status(self) -> Status:
        """The true status: a run that says RUNNING but has no writer was killed."""
        if (status := self.info().status) != "RUNNING":
            return status
        try:
            with self._lock.acquire(blocking=False):
                status = self.info().status
        except Timeout:
            return "RUNNING"
        return "KILLED" if status == "RUNNING" else status

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:07d}.ckpt"

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        paths = (self.path / "checkpoints").glob("*.ckpt")
        found = {int(m[1]): path for path in paths if (m := _CHECKPOINT_NAME.fullmatch(path.name))}
        return dict(sorted(found.items()))
