"""Writing a file so that a crash leaves either the old content or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lilm_lightning.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Free some space or fix the permissions. What was saved earlier is intact."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    # Staged beside the target, since a rename is atomic only within one file system.
    staged = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
        finally:
            if staged.exists():
                staged.unlink()
        if os.name == "posix":
            # The rename must reach the disk before anything older is deleted.
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
