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
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lilm_lightning.errors import UserError
from lilm_lightning.runs.destination import Destination, describe_failure
from lilm_lightning.runs.run_folder import RunFolder

_SECONDS_BETWEEN_UPLOADS = 5
_SECONDS_BETWEEN_LOOKS_FOR_FILES = 1
_LONGEST_PAUSE_AFTER_FAILURES = 30
# How long the end of a run waits for MLflow.
_SECONDS_FOR_A_SERVER = 20
_SECONDS_FOR_A_DATABASE = 120
_SECONDS_FOR_CHECKPOINTS = 600
_SECONDS_FOR_CHECKPOINTS_IN_A_HURRY = 60
_LAST_TRIES_FOR_CHECKPOINTS = 3
# A process that holds a GPU can take seconds to die.
_SECONDS_TO_DIE = 30


class Mirror:
    """The trainer's handle on the process."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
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
        patience = _SECONDS_FOR_A_DATABASE if is_local and not hurry else _SECONDS_FOR_A_SERVER
        if self._folder.info().uploads_checkpoints and self._folder.checkpoints():
            patience = _SECONDS_FOR_CHECKPOINTS_IN_A_HURRY if hurry else _SECONDS_FOR_CHECKPOINTS
            _say(f"Waiting up to {patience} seconds for the last checkpoint to reach MLflow.")
        try:
            output, _ = self._process.communicate("\n", timeout=patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()
            return None
        return output.strip() if self._process.returncode == 0 else None


def _say(text: str) -> None:
    with suppress(OSError, ValueError):  # The terminal, or the reader of a pipe, may be gone.
        if sys.stderr:
            print(text, file=sys.stderr, flush=True)


class _Follower:
    """Files go in a thread of their own, so that no checkpoint holds up the metrics."""

    def __init__(self, folder: RunFolder, trainer_gone: threading.Event) -> None:
        gc.disable()  # Scanning what MLflow imports would take time from the training's cores.
        from lilm_lightning.runs.file_upload import FileUpload
        from lilm_lightning.runs.upload import Upload

        gc.freeze()
        gc.enable()
        self._folder, self._destination = folder, Destination.from_environment()
        self._trainer_gone, self._metrics_done = trainer_gone, threading.Event()
        self._new_upload, self._new_file_upload = Upload, FileUpload
        self._upload: Upload | None = None
        self._files: FileUpload | None = None
        self._said: set[str] = set()

    def follow(self) -> str | None:
        """Gives how to open the run if all arrived."""
        with ThreadPoolExecutor(1) as pool:
            files = pool.submit(self._follow_files)
            try:
                with self._folder.lock("upload"):
                    has_metrics = self._repeat(
                        self._send_metrics, _SECONDS_BETWEEN_UPLOADS, self._trainer_gone
                    )
            finally:
                self._metrics_done.set()
        is_whole = has_metrics and files.result()
        return self._files.tracked.link if is_whole and self._files else None

    def _follow_files(self) -> bool:
        with self._folder.lock("file-upload"):
            pause = _SECONDS_BETWEEN_LOOKS_FOR_FILES
            return self._repeat(self._send_files, pause, self._metrics_done)

    def _send_metrics(self) -> None:
        upload, self._upload = self._upload, None
        upload = upload or self._new_upload(self._folder, self._destination)
        if self._files is None or self._files.tracked.id != upload.run_id:
            self._files = self._new_file_upload(upload.tracked)
        upload.send_news()
        self._pass_on(upload.tracked.notes)
        if upload.tracked.setback:
            raise upload.tracked.setback
        self._upload = upload

    def _send_files(self) -> None:
        if files := self._files:
            files.send_news(with_checkpoints=self._folder.info().uploads_checkpoints)
            self._pass_on(files.tracked.notes)

    def _pass_on(self, notes: list[str]) -> None:
        for note in [note for note in notes if note not in self._said]:
            self._said.add(note)
            _say(note)

    def _repeat(self, send: Callable[[], None], pause: float, end: threading.Event) -> bool:
        """Until `send` has been tried after the `end`. Gives whether that worked."""
        failures = last_tries = 0
        while True:
            last_tries += end.is_set()
            try:
                send()
                failures = 0
            except Exception as error:  # Each kind of store fails in its own way.
                if not failures:
                    problem = error if isinstance(error, UserError) else describe_failure(error)
                    _say(f"Cannot send to MLflow at {self._destination}: {problem}")
                failures += 1
            if not last_tries:
                end.wait(min(pause * (1 + failures), _LONGEST_PAUSE_AFTER_FAILURES))
            elif failures and last_tries < self._tries_at_the_end():
                time.sleep(pause)
            else:
                return not failures

    def _tries_at_the_end(self) -> int:
        return _LAST_TRIES_FOR_CHECKPOINTS if self._folder.info().uploads_checkpoints else 1


def _wait_for_release(folder: RunFolder) -> None:
    """A dying process loses its pipes before its claim, and until then its run seems alive."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    with suppress(OSError, UserError):
        while folder.status() == "RUNNING" and time.monotonic() < deadline:
            time.sleep(0.05)


def _main(folder: RunFolder) -> int:
    trainer_gone = threading.Event()

    def watch_trainer() -> None:
        if not os.read(sys.stdin.fileno(), 1):  # The trainer sends a byte, unless it dies.
            _wait_for_release(folder)
        trainer_gone.set()
        has_uploads = False
        with suppress(OSError, UserError):
            has_uploads = folder.info().uploads_checkpoints
        time.sleep(_SECONDS_FOR_CHECKPOINTS if has_uploads else _SECONDS_FOR_A_DATABASE)
        os._exit(1)

    threading.Thread(target=watch_trainer, daemon=True).start()
    if (link := _Follower(folder, trainer_gone).follow()) is None:
        return 1
    with suppress(BrokenPipeError):  # A killed trainer is not listening.
        os.write(sys.stdout.fileno(), link.encode())
    return 0


if __name__ == "__main__":
    # A scheduler signals every process of a job, and this one has to report how the job ended.
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if sys.stderr is None:  # Or else the next file to be opened would stand in for it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # Not sys.exit, which changes the code if it cannot flush standard error.
    os._exit(_main(RunFolder(Path(sys.argv[1]))))
