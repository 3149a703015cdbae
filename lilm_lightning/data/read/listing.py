"""List the files of a source, in an order that is the same on every machine.

A source is a file, a folder, a glob, a URL, a Hub data set or `python-stdlib`. Each file comes with
a stamp that changes whenever its content may, and by which its tokens are cached.
"""

import json
import os
import re
import stat
import sys
import sysconfig
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from lilm_lightning.data.read import hub
from lilm_lightning.data.read.files import (
    DATA_EXTENSIONS,
    FORMATS,
    DataFile,
    describe_file,
    local_stamp,
    suffixes,
)
from lilm_lightning.data.read.folders import file_order, is_hidden, refuse_placeholder, walk
from lilm_lightning.data.read.remote import WEB, fetch, filesystem, open_url
from lilm_lightning.data.read.source import Source, without_query
from lilm_lightning.data.token_cache import cache_root, cached, digest
from lilm_lightning.errors import UserError

STDLIB = "python-stdlib"
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "lib2to3", "idlelib"}
_COARSEST_CLOCK = 2.0
_ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(train(?:ing)?)|val(?:id|idation)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])"
)
# What the various stores call the marks that change with a file.
_STAMPS = {"etag", "last-modified", "lastmodified", "mtime", "updated", "created", "blob_id"}
_MOST_BYTES_PER_TOKEN = 64


class UndeclaredSplits(UserError):
    """A folder of several splits would be scored whole."""


def list_files(source: Source, role: str, wait: bool = True) -> list[DataFile]:
    """List the files of a source.

    `role` picks the split of a data set where the source names none. `wait` says whether to sit out
    an outage of its server.
    """
    try:
        files = _list(source, role, wait)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}. (Source: {source.shown})") from None
    if not files:
        raise UserError(f"{source.shown} holds no files, hidden ones and lilm's own aside.")
    for file in files:
        if suffixes(file.path)[0] in _ARCHIVES and not source.format:
            raise UserError(f"{file} is an archive of several files. Unpack it first.")
    # What is read after this pause either is what the stamps describe, or changes them.
    now = time.time()
    pauses = [file.unsettled_until - now for file in files]
    time.sleep(max((pause for pause in pauses if 0 < pause < _COARSEST_CLOCK + 1), default=0))
    return files


def _list(source: Source, role: str, wait: bool) -> list[DataFile]:
    if source.path == STDLIB:
        _refuse_options(source, "subset", "split", "revision")
        root = Path(sysconfig.get_path("stdlib"))
        return [_local(path, source) for path in walk(root, ("**", "*.py"), _outside_stdlib)]
    if "://" in source.path and not source.path.startswith("file://"):
        _refuse_options(source, "subset", "split", "revision")
        return _list_url(source, wait)
    path = Path(source.path.removeprefix("file://")).expanduser()
    if path.is_dir():
        _refuse_options(source, "revision")
        return [_local(file, source) for file in _folder(path, source, role)]
    if paths := _matches(path):
        _refuse_options(source, "subset", "split", "revision")
        return [_local(file, source) for file in paths]
    refuse_placeholder(path)
    is_file_name = suffixes(source.path)[0] in FORMATS or suffixes(source.path)[1]
    if "/" not in source.path or is_file_name or not hub.is_hub_name(source.path):
        raise UserError(f"{source.shown}: no such file or folder (looked from {Path.cwd()}).")
    return [
        describe_file(url, source, None, "pinned") for url in _layout(source.path, source, role)
    ]


def _refuse_options(source: Source, *options: str) -> None:
    for option in options:
        if getattr(source, option) is not None:
            raise UserError(f"{source.shown}: `{option}` is for Hub data sets. Remove it.")


def _matches(path: Path) -> list[Path]:
    # Megatron names a corpus by what its .bin and .idx have in common.
    prefix = str(path).removesuffix(".idx")
    if path.suffix != ".idx" and path.exists():
        return [path]
    if Path(f"{prefix}.idx").is_file() and Path(f"{prefix}.bin").is_file():
        return [Path(f"{prefix}.bin")]
    # Brackets in a folder that exists are part of its name.
    base = next(parent for parent in path.absolute().parents if parent.is_dir())
    return walk(base, path.absolute().relative_to(base).parts)


def _folder(folder: Path, source: Source, role: str) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        _refuse_options(source, "subset")
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        return _saved_to_disk(folder / hub.choose_split(source, role, splits))
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        _refuse_options(source, "subset", "split")
        return _saved_to_disk(folder)
    paths = walk(folder)
    if not (source.subset or source.split or _has_hub_layout(folder)):
        if splits := _undeclared_splits(folder, paths):
            problem = (
                f"{source.shown} holds several splits, such as {' and '.join(splits)}, and "
                f"data.{role} takes them all. Set the source's `split`, or name one split's "
                f"files. For every file, give the glob {Path(source.shown, '*')}."
            )
            # Only a score is wrong for it, and a folder of prose may have such names by chance.
            if role == "train":
                _warn_once(folder.absolute(), problem)
            else:
                raise UndeclaredSplits(problem)
        return paths
    stamps = [[str(path), _local(path, source).stamp] for path in paths]
    return [Path(path) for path in _layout(str(folder.resolve()), source, role, stamps)]


def _undeclared_splits(folder: Path, paths: list[Path]) -> tuple[str, str] | None:
    """Find a training and an evaluation file whose names differ only in split and numbers."""
    alike: dict[str, dict[bool, str]] = {}
    for path in paths:
        if suffixes(path.name)[0] not in DATA_EXTENSIONS:
            continue
        parts = path.relative_to(folder).parts
        for name in parts[0], "/".join(parts[:2]):
            if are_train := _SPLIT_WORD.findall(name.lower()):
                names = alike.setdefault(re.sub(r"\d", "", _SPLIT_WORD.sub("*", name.lower())), {})
                names.setdefault(bool(are_train[-1]), name)
                if len(names) > 1:
                    return names[True], names[False]
    return None


@cache
def _warn_once(_folder: Path, problem: str) -> None:
    """Print a warning once for a folder, which is listed several times in one command."""
    print(f"warning: {problem}", file=sys.stderr)


def _saved_to_disk(folder: Path) -> list[Path]:
    state = json.loads((folder / "state.json").read_bytes())
    return [folder / entry["filename"] for entry in state["_data_files"]]


def _has_hub_layout(folder: Path) -> bool:
    card = folder / "README.md"
    header = card.read_bytes().split(b"\n---")[0] if card.is_file() else b""
    declared = b"---" in header[:6] and re.search(rb"^(configs|dataset_info):", header, re.M)
    return bool(declared) or any(folder.glob("data/*-00000-of-*"))


def _layout(path: str, source: Source, role: str, stamps: object = None) -> list[str]:
    """List a data set's split, and cache that so that a later run needs no network."""
    key = digest(path, source.subset, source.split or role, source.revision, stamps)
    record = cache_root() / "layouts" / f"{key}.json"
    files = list(cached(record, lambda: hub.split_files(path, source, role)))
    if files and (commit := re.match(r"hf://datasets/[^@]+@(\w+)/", files[0])):
        hub.warn_if_moved(record, path, "dataset", source.revision, commit[1])
    return files


def _outside_stdlib(name: str) -> bool:
    # These describe one installation of Python, paths and all.
    return (
        is_hidden(name)
        or name in _NOT_STDLIB
        or name.startswith(("config-", "_sysconfig", "sitecustomize"))
    )


def _local(path: Path, source: Source) -> DataFile:
    if not path.exists():
        refuse_placeholder(path)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is not a regular file. Save its content to one first.")
    changed = status.st_ctime_ns
    tick = _COARSEST_CLOCK if changed % 10**9 == 0 else 0.02
    absolute = os.path.abspath(path)  # noqa: PTH100
    return describe_file(
        absolute, source, status.st_size, local_stamp(status), changed / 1e9 + tick
    )


def _list_url(source: Source, wait: bool) -> list[DataFile]:
    found = fetch(lambda: _find(source.path), source.path, wait)
    files = []
    for url, info in sorted(found.items(), key=lambda entry: file_order(entry[0])):
        file = describe_file(url, source, info["size"], "")
        is_page = info.get("mimetype") == "text/html" and not suffixes(url)[0].startswith(".htm")
        if is_page and not source.format:
            raise UserError(
                f"{file} is a web page, such as a folder's index or a login form. Give the "
                "address of the raw file, or set `format` to read it as it is."
            )
        marks = {key: str(value) for key, value in info.items() if key.lower() in _STAMPS}
        stamp = digest(info["size"], marks or _content_hash(file, source, wait))
        files.append(describe_file(url, source, info["size"], stamp, _unsettled_until(info)))
    return files


def _content_hash(file: DataFile, source: Source, wait: bool) -> str:
    """Hash a remote file's bytes, for a server that gives neither an ETag nor a date."""
    state, size, most = xxh3_128(), 0, None
    if source.max_tokens and file.format not in ("parquet", "arrow"):
        most = (16 << 20) + source.max_tokens * _MOST_BYTES_PER_TOKEN
    with open_url(file.path, wait) as stream:
        while (most is None or size < most) and (block := stream.read(1 << 20)):
            state.update(block)
            size += len(block)
    return state.hexdigest()


def _unsettled_until(info: dict[str, Any]) -> float:
    """Return the time until which a change may go unseen, as HTTP dates count whole seconds."""
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(info["Last-Modified"]).timestamp() + 1.02
    return 0


def _find(url: str) -> dict[str, Any]:
    """Return the details of each file under a URL, by its full URL."""
    system, root = filesystem(url)
    system.invalidate_cache()
    if "*" in without_query(root):
        found, base = system.glob(root, detail=True), root.partition("*")[0].rpartition("/")[0]
    elif (info := system.info(root))["type"] == "directory":
        found, base = system.find(root, detail=True), root
    else:
        return {url: info}
    paths = [
        path
        for path, info in found.items()
        if info["type"] == "file" and not any(map(is_hidden, path[len(base) :].split("/")))
    ]
    if url.startswith(WEB):
        return {path: system.info(path) for path in paths}  # an index page gives only names
    # Stores list paths without the scheme, the host and the credentials of the URL.
    prefix = url.rpartition(root)[0]
    return {prefix + p if prefix else system.unstrip_protocol(p): found[p] for p in paths}
