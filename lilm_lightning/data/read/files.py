"""Open one input file, local or remote, as decompressed bytes or as text.

The extension or the source's `format` says what a file is, and nothing is guessed from its bytes.
A file is read to its end or fails: damage never shortens it in silence.
"""

import codecs
import errno
import gzip
import io
import lzma
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, TextIO

from lilm_lightning.data.read.hub import quiet_hub
from lilm_lightning.data.read.remote import open_url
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
_HEAD_BYTES, _BLOCK_BYTES = 4096, 1 << 16
# What sharding, `split`, a second download or a backup puts after an extension.
_AFTER_EXTENSION = re.compile(
    r"([-_.](part|shard|chunk)?[-_.]?\d+([-_]of[-_]\d+)?|[-_.]a[a-z]|\.(bak|old|orig)| \(\d+\)|~)$"
)

_BAD_BYTE = "\udcff"
codecs.register_error("lilm-mark", lambda error: (_BAD_BYTE, getattr(error, "end", 0)))
# UTF-32's mark starts with UTF-16's.
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")

_POINTERS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s+(ext-.*\s+)*oid ": "git lfs pull",
    rb"# xet version \d": "hf download",
    rb"\S*/annex/objects/\S+\s*\Z": "git annex get",
    rb"((md5|wdir|frozen): .*\s+)*(deps:[\s\S]*)?outs:\s+- (md5|hash|etag|size|path): ": "dvc pull",
}
_STATUS = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= 300).encode()
_KEY = rb'"(text|input_ids|messages|conversations?|instruction|prompt|chosen|role)"\s*:'
#: What a file may really be, and how such a file starts.
_SIGNATURES = {
    "a compressed file, an archive or a binary document": (
        rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh\d1AY&SY|\x04\x22\x4d\x18|PK\x03\x04"
        rb"|7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|(?s:.{257})ustar[\0 ]|%PDF-\d|\{\\rtf1|\xd0\xcf\x11\xe0"
        rb"|\x80[\x04\x05]\x95|\x89HDF\r\n|SQLite format 3\0|PAR1\x15|ARROW1\0\0"
        rb'|(?s:.{4})\0{4}\{"[\w.]+":'
    ),
    "a shortcut": (
        rb"\[InternetShortcut\]|L\0\0\0\x01\x14\x02\0|XSym\n\d{4}\n|book\0\0\0\0mark\0"
        rb'|\{\s*"(":\s*"WARNING! DO NOT EDIT|url":\s*"https://docs\.google\.com/)'
    ),
    "a server's error message": (
        rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>|\{\s*\"error\"\s*:.*\}\s*\Z"
        rb"|(40\d: [\w ]+|(Entry|Repository|Revision) not found|Invalid username or password\."
        rb"|[345]\d\d:? (%b)|(%b)\. Redirecting to \S+"
        rb"|Access to (dataset|model) \S+ is restricted.*)\s*\Z" % (_STATUS, _STATUS)
    ),
    "jsonl": rb'\{ ?".*\}\s*\n\{ ?"|\{ ?(".*)?' + _KEY,
    "json": rb"(\[\s*)+\{[^\]]*" + _KEY + rb"|\{\s+" + _KEY,
    "csv": rb'(?=.*[,;\t])([\w"]*[,;\t])*"?text"?([,;\t][\w"]+)*\r?\n',
}
#: Source code may start like these, so they count only under a data file's extension.
_SIGNATURES_OF_MARKUP = {
    "a web page": rb"(?i)(<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(!doctype html|html[\s>])",
    "a link that was saved as text": rb"(\.\./)+[!-~]{1,255}\Z",
}
_LONG_JSON_LINE = rb'\{ ?"[^"\n]+": ?.{3900}'


def _open_with_arrow(codec: str, raw: IO[bytes]) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, codec))


class _XzStreams(io.RawIOBase):
    """Decompresses every stream of an xz file, or fails."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self._stream = raw, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # zeros may pad a stream
                    if not (packed := self._raw.read(_BLOCK_BYTES)):
                        return 0
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._stream.needs_input and not (packed := self._raw.read(_BLOCK_BYTES)):
                raise EOFError("it ends within a compressed stream")
            if block := self._stream.decompress(packed, len(buffer)):
                buffer[: len(block)] = block
                return len(block)


# Not fsspec's: it uses `bz2.open` and `lzma.open`, which take damage after a file's first stream
# for the end of the file.
DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".zst": partial(_open_with_arrow, "zstd"),
    ".zstd": partial(_open_with_arrow, "zstd"),
    ".bz2": partial(_open_with_arrow, "bz2"),
    ".xz": lambda raw: io.BufferedReader(_XzStreams(raw)),
}


def refuse_pointer(name: str, head: bytes) -> None:
    """Refuse a file that Git LFS, Xet, git-annex or DVC has left in place of the data."""
    for pattern, command in _POINTERS.items():
        if re.match(pattern, head.removeprefix(codecs.BOM_UTF8).lstrip()):
            raise UserError(f"{name} is only a pointer to the data. Fetch that with `{command}`.")


def suffixes(path: str) -> tuple[str, str]:
    """Return the extensions of a file's content and of its compression, in lower case."""

    def split(name: str) -> tuple[str, str]:
        stem, suffix = posixpath.splitext(_AFTER_EXTENSION.sub("", name))
        return (stem, suffix) if suffix in FORMATS | DECOMPRESSORS else posixpath.splitext(name)

    stem, suffix = split(without_query(path).lower())
    return (split(stem)[1], suffix) if suffix in DECOMPRESSORS else (suffix, "")


def local_stamp(status: os.stat_result) -> str:
    """Summarise a file's status in a text that changes whenever its content may."""
    # The change time moves even when a tool puts the modification time back.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass(frozen=True)
class DataFile:
    """One file of a source."""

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
        """The path without its password, so that a new password names the same file."""
        return re.sub(r"(?<=://)[^/]*@", "", self.path)

    @property
    def is_plain(self) -> bool:
        """Whether the file is local and not compressed, so that it can be read in place."""
        return not self.is_remote and not suffixes(self.path)[1]

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. Any failure to read or parse them names the file."""
        try:
            with ExitStack() as stack:
                stream = self._open_raw(stack)
                compression = suffixes(self.path)[1]
                needs_copy = seekable and (compression or not stream.seekable())
                if compression:
                    refuse_pointer(str(self), stream.peek(_HEAD_BYTES))
                    stream = stack.enter_context(DECOMPRESSORS[compression](stream))
                # A table in a store is read from its end, and its start would be one more request.
                if needs_copy or not (seekable and self.is_remote):
                    self.check_head(stream.peek(_HEAD_BYTES))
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
        """Refuse a file whose first bytes show that it is not what its name says.

        Any bytes pass for plain text or bare ids. The other formats have a parser to refuse them.
        """
        head = head[:_HEAD_BYTES]
        refuse_pointer(str(self), head)
        if self.format not in ("text", "bin") or self.is_format_named:
            return
        if kind := self._looks_like(head):
            raise UserError(
                f"{self} would be read as {self.format}, but looks like {kind}. Replace or rename "
                f"it, or set the source's `format`: `format: {self.format}` reads it as it stands."
            )

    def _looks_like(self, head: bytes) -> str | None:
        extension = suffixes(self.path)[0]
        is_named_as_data = extension in DATA_EXTENSIONS
        start = head.removeprefix(codecs.BOM_UTF8).lstrip()
        signatures = _SIGNATURES | (_SIGNATURES_OF_MARKUP if is_named_as_data else {})
        for kind, pattern in signatures.items():
            if re.match(pattern, start):
                return kind
        if (is_named_as_data or not extension) and re.match(_LONG_JSON_LINE, start):
            return "jsonl"
        # Two letters make a valid id in most vocabularies.
        if self.format == "bin" and len(head) >= 64 and _is_text(head):
            return "text"
        return None

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[TextIO]:
        """Open the text, without a byte-order mark and with "\\n" for every line end."""
        codec = codecs.lookup(encoding or "utf-8").name
        reader = "utf-8-sig"
        try:
            with self.open() as stream:
                if not codec.startswith("utf-8"):
                    head = stream.peek(_HEAD_BYTES)  # type: ignore[attr-defined]
                    reader = self._reader(head, codec)
                    self.check_head(head.decode(reader, "ignore").encode())
                with io.TextIOWrapper(stream, reader) as text:
                    yield text
        except UnicodeError as error:
            line = self._line_of_bad_bytes(reader) if isinstance(error, UnicodeDecodeError) else 1
            raise UserError(
                f"{self}, line {line}: these bytes are not {codec.upper()} text. Name the "
                "source's `encoding` (such as cp1252 or utf-16), or leave the file out with a "
                "glob. If it is compressed, its name must end in .gz, .zst, .bz2 or .xz."
            ) from None

    def _reader(self, head: bytes, codec: str) -> str:
        """Choose the codec that drops the byte-order mark, which "utf-16-le" keeps as text."""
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


def _is_text(head: bytes) -> bool:
    text = head.decode(errors="replace")[:-1]  # the last character may be cut
    return not re.search("[\0-\x08\x0e-\x1f\ufffd]", text) and bool(re.search(r"\w\s\w", text))
