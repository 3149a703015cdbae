"""Find the files under a folder or a glob.

- Each file is listed once, however many links lead to it, in the same order on every machine.
- Hidden files are left out, and so are lilm's own output and settings, so that a run on `.` can
  resume. Those are known by their content where possible, as the user chooses most of the names.
- A placeholder for a file that has not arrived is an error.
"""

import codecs
import json
import os
import re
import sysconfig
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from lilm_lightning.data.read import hub
from lilm_lightning.data.read.source import Source, is_hidden
from lilm_lightning.data.read.splits import choose_split, select_split
from lilm_lightning.data.token_cache import cache_root, local_stamp
from lilm_lightning.errors import UserError

_Pattern = tuple[str, ...]

_FOLDER_NAMES = re.compile(r"mlartifacts|mlruns|lightning_logs")
_LOCKS = (".writer.lock", ".sweep.lock", ".job.lock")
#: A file that marks a run, a study or an export, and what it says.
_MARKS = {
    "run.json": rb'"id": "\d{8}-\d{6}-[0-9a-f]{6}"',
    "study.json": rb'"format": \d+,[\s\S]*"variants":',
    "config.json": rb'"export_format": \d[\s\S]*"tokenizer_fingerprint":|"model_type": "lilm"',
    "SHA256SUMS": rb"  model\.gguf\n",
}
_CACHE_ENTRY = "[0-9a-f]" * 32
_FILE_NAMES = re.compile(
    r"mlflow\.db([-.]\w+)?|.+\.(ckpt|gguf)|events\.out\.tfevents\..+|nohup\.out|slurm-[\d_]+\.out"
)
_DATABASE = re.compile(r"(.+\.(?:db|sqlite3?))(?:-journal|-wal|-shm|\.lock)?")
_REPORT = rb"lilm-lightning (compare|plan)|\"default-src 'none'; img-src data:; style-src 'unsafe"
_MODELFILE = rb'\AFROM "\./.+\n(REQUIRES .+\n)?TEMPLATE """'
#: For an experiment and for a study: every top-level key that it may have, and a sign of it.
_SETTINGS = {
    rb"name|seed_everything|ckpt_path|size|tokens_per_parameter|stages|tags|model|data|trainer"
    rb"|(validate|checkpoint|keep)_every|(keep|upload)_checkpoints|hang_timeout"
    rb"|sample_(prompts|tokens)|average|evaluate|keep_best": (
        rb"^(data|stages)\b[\s\S]*\btrain[:.]|^model\b[\s\S]*\b(config|init_from)[:.]"
    ),
    rb"name|base|settings|seeds|variants|grid|ladder|equal|tune|search": (
        rb"^(seeds|variants|grid|ladder|tune|search):[\s\S]*^base:"
        rb"|^base:[\s\S]*^(seeds|variants|grid|ladder|tune|search):"
    ),
}
_LARGEST_SETTINGS = 1 << 15
_SHIPPED = re.compile(
    r"(.+/)?experiments/(recurrence\.py|chats/(make_toy\.py|toy\.jsonl)"
    r"|tool_calls/((checker|make_data)\.py|(held-out|labelled|unlabelled)\.jsonl)"
    r"|hardware/(slurm\.sh|(ddp|fsdp|gpu|gpu-fp16|multi-node)\.yaml))"
)
_READ_BYTES = 4096
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "lib2to3", "idlelib"}
_PLACEHOLDER = re.compile(
    r"\.(.+)\.icloud|(.+)\.(?:dvc|crdownload|aria2)"
    r"|(.+\.\w+)\.(?:cloud|nextcloud|owncloud|part|download|incomplete)"
)


def stdlib_files() -> list[Path]:
    """List Python's own source, without the files that describe one installation of it."""

    def skip(name: str) -> bool:
        is_installation = name.startswith(("config-", "_sysconfig", "sitecustomize"))
        return is_hidden(name) or name in _NOT_STDLIB or is_installation

    return walk(Path(sysconfig.get_path("stdlib")), ("**", "*.py"), skip)


def matching_files(path: Path) -> list[Path]:
    """List the files that a glob or a Megatron prefix stands for."""
    # Megatron names a corpus by what its .bin and .idx have in common.
    prefix = str(path).removesuffix(".idx")
    if Path(f"{prefix}.idx").is_file() and Path(f"{prefix}.bin").is_file():
        return [Path(f"{prefix}.bin")]
    # Brackets in a folder that exists are part of its name.
    base = next(parent for parent in path.absolute().parents if parent.is_dir())
    return walk(base, path.absolute().relative_to(base).parts)


def folder_files(folder: Path, source: Source, role: str, names_decide: bool) -> list[Path]:
    """List a folder's files, or those of one split if it is a data set."""
    if (folder / "dataset_dict.json").is_file():
        source.refuse_options("subset")
        names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        return _saved_to_disk(folder / choose_split(source, role, names))
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        source.refuse_options("subset", "split")
        return _saved_to_disk(folder)
    paths = walk(folder)
    is_in_names = names_decide and select_split(list(map(str, paths)), source)
    needs_datasets = source.split not in (None, "all") and not is_in_names
    if source.subset or needs_datasets or _has_hub_layout(folder):
        stamps = [[str(path), local_stamp(path.stat())] for path in paths]
        return list(map(Path, hub.split_files(str(folder.resolve()), source, role, stamps)))
    return paths


def _saved_to_disk(folder: Path) -> list[Path]:
    state = json.loads((folder / "state.json").read_bytes())
    return [folder / entry["filename"] for entry in state["_data_files"]]


def _has_hub_layout(folder: Path) -> bool:
    card = folder / "README.md"
    header = card.read_bytes().split(b"\n---")[0] if card.is_file() else b""
    declared = b"---" in header[:6] and re.search(rb"^(configs|dataset_info):", header, re.M)
    return bool(declared) or any(folder.glob("data/*-00000-of-*"))


def file_order(path: object) -> tuple[str, str]:
    """Make a sort key that ignores case, and how the file system spells accents."""
    return unicodedata.normalize("NFC", str(path)).casefold(), str(path)


def walk(root: Path, pattern: _Pattern = (), skip: Callable[[str], bool] = is_hidden) -> list[Path]:
    """List the files under `root` that match the parts of a glob, with folders taken whole."""
    files: list[Path] = []
    seen: set[tuple[Path, _Pattern]] = set()
    pending = deque([(root, root.resolve(), pattern)])
    while pending:
        path, real, rest = pending.popleft()
        if (real, rest) in seen:
            continue
        seen.add((real, rest))
        if not path.is_dir():
            files += [] if rest or _is_from_init(path.relative_to(root)) else [path]
            continue
        for name, inner in _children(path, rest, skip):
            child = path / name
            if not name or not (child.is_symlink() or name == ".."):
                pending.appendleft((child, real / name, inner))
                continue
            # Links wait, so that a file keeps its own name. One that leads back up is a loop.
            target = Path(os.path.realpath(child))
            if name in rest[:1] or not real.is_relative_to(target):
                pending.append((child, target, inner))
    return sorted(files, key=file_order)


def _children(
    folder: Path, pattern: _Pattern, skip: Callable[[str], bool]
) -> Iterator[tuple[str, _Pattern]]:
    """Yield the names in a folder that a pattern leads to, each with the pattern's rest."""
    first, rest = pattern[0] if pattern else "*", pattern[1:]
    if first == "**":
        yield "", rest
        first, rest = "*", pattern
    elif not re.search(r"[*?[]", first) and (folder / first).exists():
        yield first, rest
        return
    for name in sorted(path.name for path in folder.iterdir()):
        placeholder = _PLACEHOLDER.fullmatch(name)
        path = folder / (placeholder[placeholder.lastindex or 0] if placeholder else name)
        if not fnmatchcase(path.name, first) or (skip(path.name) and not first.startswith(".")):
            continue
        if placeholder:
            # DVC's note stays beside the data, whereas the others go once it has arrived.
            if not (rest or (name.endswith(".dvc") and path.exists())):
                raise UserError(f"{path} is not all there: {name} stands in for it. Fetch it.")
        elif path.is_dir():
            if not _is_own_folder(path):
                yield name, rest
        elif not rest and not _is_own_file(path):
            yield name, rest


def _is_own_folder(folder: Path) -> bool:
    if _FOLDER_NAMES.fullmatch(folder.name) or any((folder / name).exists() for name in _LOCKS):
        return True
    if re.fullmatch(r"v\d+", folder.name):
        entries = folder.glob(f"corpora/{_CACHE_ENTRY}.lock"), folder.glob("shards/*/count.json")
        return folder.resolve() == cache_root().resolve() or any(map(any, entries))
    return any(_says(folder / name, pattern) for name, pattern in _MARKS.items())


def _is_own_file(path: Path) -> bool:
    if database := _DATABASE.fullmatch(path.name):
        return database[1] == "mlflow.db" or path.with_name(f"{database[1]}.lock").exists()
    if path.suffix in (".html", ".htm", ".svg", ".png", ".pdf"):
        return _says(path, _REPORT)
    if path.name.endswith("Modelfile"):
        return _says(path, _MODELFILE)
    if path.suffix in (".yaml", ".yml"):
        return _is_settings(path)
    return bool(_FILE_NAMES.fullmatch(path.name)) or _is_redirected_output(path)


def _is_from_init(relative: Path) -> bool:
    """Say whether `lightning init` puts a file at this path."""
    return bool(_SHIPPED.fullmatch(relative.as_posix()))


def _is_settings(path: Path) -> bool:
    """Say whether a YAML file is an experiment or a study, which is edited between starts."""
    if not path.is_file() or path.stat().st_size > _LARGEST_SETTINGS:
        return False
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    keys = re.findall(rb"^\w[\w-]*", text, re.M)
    return any(
        all(re.fullmatch(known, key) for key in keys) and re.search(sign, text, re.M)
        for known, sign in _SETTINGS.items()
    )


def _is_redirected_output(path: Path) -> bool:
    with suppress(OSError):
        status = path.stat()
        return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def _says(path: Path, pattern: bytes) -> bool:
    """Say whether the start or the end of a file matches a pattern."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_READ_BYTES)
        file.seek(max(len(head), path.stat().st_size - _READ_BYTES))
        return bool(re.search(pattern, head + file.read()))
