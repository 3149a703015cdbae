"""Putting an export in its folder: all of it or none, and never over someone's files."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lilm_lightning.atomic import explain_write_errors, scratch_beside, sha256_of
from lilm_lightning.checkpoints.own_export import CHECKSUMS
from lilm_lightning.errors import UserError

_STAGE = "lilm-export"


@contextmanager
def staged_export(out: Path, weights: str) -> Iterator[Path]:
    """Give a folder to write in, whose files then move to `out` with their checksums.

    `out` must be new, empty, or an untouched export whose file named `weights` is the same.
    """
    if out.is_file():
        raise UserError(f"{out} is a file. Give --out a new folder.")
    with explain_write_errors(out):
        earlier = _earlier_export(out)
        with _staging(out) as folder:
            yield folder
            # config.json goes last, as nothing loads the folder without it.
            files = sorted(folder.iterdir(), key=lambda path: (path.name == "config.json", path))
            checksums = {path.name: sha256_of(path) for path in files}
            if earlier and earlier.get(weights) != checksums[weights]:
                raise _occupied(out, "another model, or this one with another --format or --dtype")
            lines = (f"{checksum}  {name}\n" for name, checksum in checksums.items())
            (folder / CHECKSUMS).write_bytes("".join(lines).encode())
            for name in (CHECKSUMS, *checksums):
                (folder / name).replace(out / name)
        for path in sorted(out.iterdir()):
            if path.name in earlier and path.name not in checksums:
                path.unlink()


@contextmanager
def staged_files(out: Path) -> Iterator[Path]:
    """Give a folder to write in, whose files then join those in `out` but never change one."""
    with explain_write_errors(out), _staging(out) as folder:
        yield folder
        moves = {path: out / path.name for path in sorted(folder.iterdir())}
        for staged, place in moves.items():
            if place.exists() and not (place.is_file() and sha256_of(place) == sha256_of(staged)):
                raise UserError(
                    f"{place} is there already, and differs from this export.\n"
                    "Remove it, or give --out a new name."
                )
        for staged, place in moves.items():
            staged.replace(place)


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    is_new = not out.exists()
    try:
        # Inside, since `out` may be a mount point or the working folder.
        with scratch_beside(out / _STAGE) as staged:
            # transformers keeps a copy of the code that it loads, under the name of its folder.
            folder = staged / "lilm_export"
            folder.mkdir(parents=True)
            yield folder
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()


def _earlier_export(out: Path) -> dict[str, str]:
    """Give the checksums that an export at `out` lists, and refuse any file that differs."""
    listed = {}
    if (out / CHECKSUMS).is_file():
        lines = (out / CHECKSUMS).read_text(errors="replace").splitlines()
        listed = {name: checksum for checksum, _, name in (line.partition("  ") for line in lines)}
    for path in sorted(out.glob("*")):
        if (path.name == CHECKSUMS and listed) or path.name.startswith(f".{_STAGE}"):
            continue
        if not (path.name in listed and path.is_file() and sha256_of(path) == listed[path.name]):
            raise _occupied(out, f"{path.name}, which is not as an export wrote it")
    return listed


def _occupied(out: Path, content: str) -> UserError:
    return UserError(f"{out} holds {content}.\nGive --out a new or empty folder.")
