"""What lilm itself writes, and its settings, which are never part of a folder or glob of text.

It is known by its content where it can be, since the user chooses most of the names.
"""

import codecs
import os
import re
from contextlib import suppress
from pathlib import Path

from lilm_lightning.data.token_cache import cache_root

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
_REPORT = rb"lilm-lightning compare|content=\"default-src 'none'; img-src data:; style-src 'unsafe"
_MODELFILE = rb'\AFROM "\./.+\n(REQUIRES .+\n)?TEMPLATE """'
#: For an experiment and for a study: every top-level key that it may have, and a sign of it.
_SETTINGS = {
    rb"name|seed_everything|ckpt_path|size|tokens_per_parameter|stages|tags|model|data|trainer"
    rb"|(validate|checkpoint|keep)_every|(keep|upload)_checkpoints|hang_timeout"
    rb"|sample_(prompts|tokens)|average": (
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
    r"|hardware/(slurm\.sh|(ddp|fsdp|gpu|gpu-fp16|multi-node)\.yaml))"
)
_READ_BYTES = 4096


def is_own_folder(folder: Path) -> bool:
    if _FOLDER_NAMES.fullmatch(folder.name) or any((folder / name).exists() for name in _LOCKS):
        return True
    if re.fullmatch(r"v\d+", folder.name):
        entries = folder.glob(f"corpora/{_CACHE_ENTRY}.lock"), folder.glob("shards/*/count.json")
        return folder.resolve() == cache_root().resolve() or any(map(any, entries))
    return any(_says(folder / name, pattern) for name, pattern in _MARKS.items())


def is_own_file(path: Path) -> bool:
    if database := _DATABASE.fullmatch(path.name):
        return database[1] == "mlflow.db" or path.with_name(f"{database[1]}.lock").exists()
    if path.suffix in (".html", ".htm", ".svg", ".png", ".pdf"):
        return _says(path, _REPORT)
    if path.name.endswith("Modelfile"):
        return _says(path, _MODELFILE)
    if path.suffix in (".yaml", ".yml"):
        return _is_settings(path)
    return bool(_FILE_NAMES.fullmatch(path.name)) or _is_redirected_output(path)


def is_from_init(relative: Path) -> bool:
    """Whether `lightning init` puts a file there. A source inside experiments/ still gets it."""
    return bool(_SHIPPED.fullmatch(relative.as_posix()))


def _is_settings(path: Path) -> bool:
    """They are edited between one start of a run and the next, which must not change its text."""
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
    """Whether the start or the end of a file matches."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_READ_BYTES)
        file.seek(max(len(head), path.stat().st_size - _READ_BYTES))
        return bool(re.search(pattern, head + file.read()))
