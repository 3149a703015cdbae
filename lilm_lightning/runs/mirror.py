"""A process beside the training that keeps MLflow up to date.

Being a process, it never holds the trainer up, it can be ended whatever the server does, and it
outlives a killed trainer long enough to say that the run was killed.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lilm_lightning.redaction import redact
from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.run_folder import RunFolder

_SECONDS_BETWEEN_UPLOADS = 5
_SECONDS_AFTER_THE_TRAINER = 120


class Mirror:
    """The trainer's handle on the process."""

    def __init__(self, folder: RunFolder) -> None:
        self._process = subprocess.Popen(
            # -P, so that a file in the working folder cannot stand in for a library.
            [sys.executable, "-P", "-m", __name__, str(folder.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        )

    def finish(self, *, hurry: bool) -> str | None:
        """Wait a bounded time for the last upload. Gives how to open the run if all arrived."""
        is_local = Destination.from_environment().sqlite_file is not None
        patience = 20 if hurry or not is_local else _SECONDS_AFTER_THE_TRAINER
        try:
            output, _ = self._process.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()
            return None
        return output.strip() if self._process.returncode == 0 else None


def upload_lock(folder: RunFolder) -> FileLock:
    """Held while uploading, so that two senders do not both add a point."""
    return FileLock(folder.path / ".upload.lock")


def describe_failure(error: Exception) -> str:
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    return str(redact(str(cause) or type(cause).__name__)).splitlines()[0][:300]


def _follow(folder: RunFolder) -> int:
    trainer_gone = threading.Event()

    def watch_trainer() -> None:
        os.read(sys.stdin.fileno(), 1)  # Ends when the trainer closes the pipe, or dies.
        trainer_gone.set()
        threading.Event().wait(_SECONDS_AFTER_THE_TRAINER)
        os._exit(1)

    threading.Thread(target=watch_trainer, daemon=True).start()
    gc.disable()  # Scanning what MLflow imports would take time from the training's cores.
    from lilm_lightning.runs.upload import Upload

    gc.freeze()
    gc.enable()
    destination = Destination.from_environment()
    upload, failing = None, False
    with upload_lock(folder):
        while True:
            is_last = trainer_gone.is_set()
            try:
                upload = upload or Upload(folder, destination)
                upload.send_news()
                failing = False
            except Exception as error:  # Each kind of store fails in its own way.
                if not failing:
                    problem = describe_failure(error)
                    print(f"Cannot send to MLflow at {destination}: {problem}", file=sys.stderr)
                upload, failing = None, True
            if is_last:
                break
            trainer_gone.wait(_SECONDS_BETWEEN_UPLOADS)
    if upload is None:
        return 1
    with suppress(BrokenPipeError):  # A killed trainer is not listening.
        link = destination.how_to_open(upload.experiment_id, upload.run_id)
        os.write(sys.stdout.fileno(), link.encode())
    return 0


if __name__ == "__main__":
    # A scheduler signals every process of a job, and this one has to report how the job ended.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    sys.exit(_follow(RunFolder(Path(sys.argv[1]))))
