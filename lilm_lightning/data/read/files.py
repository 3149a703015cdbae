"""One input file, local or remote: its format, and how to open it."""

import codecs
import errno
import io
import os
import posixpath
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO

from lilm_lightning.data.read.compression import DECOMPRESSORS
from lilm_lightning.data.read.download import open_url
from lilm_lightning.data.read.hub import quiet_hub
from lilm_lightning.data.read.impostors import HEAD_BYTES, refuse_impostor
from lilm_lightning.data.read.source import Format, Source, without_query
from lilm_lightning.data.token_cache import cache_root
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".ldjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".psv"), "csv"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
    ".bin": "bin",
    ".npy": "npy",
}
#: Without those of a project's own documents.
DATA_EXTENSIONS = FORMATS.keys() - {".md", ".rst"}
READ_CHARS = 1 << 18
_SYSTEM_FILES = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "lost+found"}
# What sharding, `split`, a second download or a backup puts after an extension.
_AFTER_EXTENSION = re.compile(
    r"([-_.](part|shard|chunk)?[-_.]?\d+([-_]of[-_]\d+)?|[-_.]a[a-z]|\.(bak|old|orig)| \(\d+\)|~)$"
)

_BAD_BYTE = "\udcff"
codecs.register_error("lilm-mark", lambda error: (_BAD_BYTE, getattr(error, "end", 0)))
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")
# UTF-32's mark starts with UTF-16's.
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


def suffixes(path: str) -> tuple[str, str]:
    """The extensions of the content and of its compression (or ""), in lower case."""

    def split(name: str) -> tuple[str, str]:
        stem, suffix = posixpath.splitext(_AFTER_EXTENSION.sub("", name))
        return (stem, suffix) if suffix in FORMATS | DECOMPRESSORS else posixpath.splitext(name)

    stem, suffix = split(without_query(path).lower())
    return (split(stem)[1], suffix) if suffix in DECOMPRESSORS else (suffix, "")


def local_stamp(status: os.stat_result) -> str:
    # The change time moves even when a tool puts the modification time back.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass(frozen=True)
class DataFile:
    path: str = field(repr=False)
    format: Format
    size: int | None
    #: Differs whenever the content may.
    stamp: str
    #: Whether the user gave the format, which the extension did otherwise.
    is_format_named: bool = False
    #: Until this time, a change may leave the stamp as it is, since clocks are coarse.
    unsettled_until: float = field(default=0, compare=False)

    def __str__(self) -> str:
        return str(redact(self.path)) if self.is_remote else self.path

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def identity(self) -> str:
        """Tells files apart, and stays the same when a password changes."""
        return re.sub(r"(?<=://)[^/]*@", "", self.path)

    @property
    def is_plain(self) -> bool:
        """Whether its bytes can be read where they lie."""
        return not self.is_remote and not suffixes(self.path)[1]

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """Its decompressed bytes. Any failure to read or parse them names the file."""
        try:
            with ExitStack() as stack:
                stream = self._open_raw(stack)
                compression = suffixes(self.path)[1]
                needs_copy = seekable and (compression or not stream.seekable())
                if compression:
                    if not (head := stream.peek(HEAD_BYTES)).startswith(_COMPRESSED):
                        self.check_head(head)
                    stream = stack.enter_context(DECOMPRESSORS[compression](stream))
                # A table in a store is read from its end, and its start would be one more request.
                if needs_copy or not (seekable and self.is_remote):
                    self.check_head(stream.peek(HEAD_BYTES))
                if needs_copy:
                    cache_root().mkdir(parents=True, exist_ok=True)
                    copy = stack.enter_context(tempfile.TemporaryFile(dir=cache_root()))
                    shutil.copyfileobj(stream, copy)
                    copy.seek(0)
                    stream = copy
                yield stream
        except (UserError, UnicodeError, MemoryError):
            raise
        except Exception as error:  # codecs, parsers and stores share no base class
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise  # from the copy, and so no fault of the file
            cause = redact(str(error) or type(error).__name__).rstrip(".")
            raise UserError(
                f"{self}: cannot be read as {self.format} ({cause}). "
                "If it is truncated or damaged, copy or download it again. "
                "If its extension is wrong, rename it."
            ) from None

    def _open_raw(self, stack: ExitStack) -> Any:
        if self.path.startswith("hf://"):
            stack.enter_context(quiet_hub())
        opened = open_url(self.path) if self.is_remote else Path(self.path).open("rb")  # noqa: SIM115
        return stack.enter_context(opened)

    def check_head(self, head: bytes) -> None:
        extension, compression = suffixes(self.path)
        is_data = extension in DATA_EXTENSIONS
        may_be_markup = self.format == "text" and not is_data and bool(extension or not compression)
        may_be_code = may_be_markup and bool(extension)
        refuse_impostor(
            str(self), head, self.format, self.is_format_named, may_be_markup, may_be_code
        )

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[TextIO]:
        """Its text, without a byte-order mark and with "\\n" for every line end."""
        codec = codecs.lookup(encoding or "utf-8").name
        reader = "utf-8-sig"
        try:
            with self.open() as stream:
                if not codec.startswith("utf-8"):
                    head = stream.peek(HEAD_BYTES)  # type: ignore[attr-defined]
                    reader = self._reader(head, codec)
                    self.check_head(head.decode(reader, "ignore").encode())
                with io.TextIOWrapper(stream, reader) as text:
                    yield text
        except UnicodeError as error:
            line = self._line_of_bad_bytes(reader) if isinstance(error, UnicodeDecodeError) else 1
            raise UserError(
                f"{self}, line {line}: these bytes are not {codec.upper()} text. Name the "
                "source's `encoding` (such as cp1252 or utf-16), or leave the file out with a glob."
            ) from None

    def _reader(self, head: bytes, codec: str) -> str:
        """The codec that also drops the byte-order mark, which "utf-16-le" would keep as text."""
        marked = next((name for name in _MARKED if head.startswith("\ufeff".encode(name))), None)
        if marked is None:
            return codec
        family = marked.removesuffix("-le").removesuffix("-be")
        if codec not in (marked, family):
            raise UserError(
                f"{self} starts with the byte-order mark of {marked.upper()}, but its source's "
                f"`encoding` is {codec}. Read this file in a source with `encoding: {family}`."
            )
        return family

    def _line_of_bad_bytes(self, encoding: str) -> int:
        line = 1
        with self.open() as stream, io.TextIOWrapper(stream, encoding, "lilm-mark") as text:
            while block := text.read(READ_CHARS):
                good, bad, _ = block.partition(_BAD_BYTE)
                line += good.count("\n")
                if bad:
                    break
        return line


def describe_file(
    path: str, source: Source, size: int | None, stamp: str, unsettled_until: float = 0
) -> DataFile:
    read_as = source.format or FORMATS.get(suffixes(path)[0], "text")
    return DataFile(path, read_as, size, stamp, bool(source.format), unsettled_until)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FILES or name.endswith(":Zone.Identifier")


def file_order(path: object) -> tuple[str, str]:
    """A sort key that ignores case, and how the file system spells accents."""
    return unicodedata.normalize("NFC", str(path)).casefold(), str(path)
