"""One input file, local or remote: its format, and how to open it."""

import bz2
import codecs
import gzip
import io
import lzma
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

from lilm_lightning.data.read.hub import quiet_hub
from lilm_lightning.data.read.source import Format, Source, without_query
from lilm_lightning.data.token_cache import cache_root
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
    ".bin": "bin",
    ".npy": "npy",
}
READ_CHARS = 1 << 18
SYSTEM_FILES = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}
WEB = ("http://", "https://")

_BAD_BYTE = "\udcff"
codecs.register_error("lilm-mark", lambda error: (_BAD_BYTE, getattr(error, "end", 0)))


def _open_zstd(raw: IO[bytes]) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def suffixes(path: str) -> tuple[str, str]:
    """The extensions of the content and of its compression (or ""), in lower case."""
    stem, suffix = posixpath.splitext(without_query(path).lower())
    return (posixpath.splitext(stem)[1], suffix) if suffix in DECOMPRESSORS else (suffix, "")


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    import fsspec

    options = {}
    if url.startswith(WEB):
        import aiohttp

        # The default gives up on any download after five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    system, path = fsspec.core.url_to_fs(url, **options)
    return system, path


@dataclass(frozen=True)
class DataFile:
    path: str = field(repr=False)
    format: Format
    size: int | None
    #: Differs whenever the content may.
    stamp: str

    def __str__(self) -> str:
        return str(redact(self.path))

    @property
    def identity(self) -> str:
        """Tells files apart, and stays the same when a password changes."""
        return re.sub(r"(?<=://)[^/]*@", "", self.path)

    @property
    def is_plain(self) -> bool:
        """Whether its bytes can be read where they lie."""
        return "://" not in self.path and not suffixes(self.path)[1]

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """Its decompressed bytes. Any failure to read or parse them names the file."""
        try:
            with ExitStack() as stack:
                stream = self._open_raw(stack)
                if compression := suffixes(self.path)[1]:
                    stream = stack.enter_context(DECOMPRESSORS[compression](stream))
                if seekable and (compression or self.path.startswith(WEB)):
                    copy = stack.enter_context(tempfile.TemporaryFile(dir=cache_root()))
                    shutil.copyfileobj(stream, copy)
                    copy.seek(0)
                    stream = copy
                yield stream
        except (UserError, UnicodeError, MemoryError):
            raise
        except Exception as error:  # codecs, parsers and stores share no base class
            cause = redact(str(error) or type(error).__name__).rstrip(".")
            raise UserError(
                f"{self}: cannot be read as {self.format} ({cause}). "
                "If it is truncated or damaged, copy or download it again."
            ) from None

    def _open_raw(self, stack: ExitStack) -> IO[bytes]:
        if "://" not in self.path:
            return stack.enter_context(Path(self.path).open("rb"))
        if self.path.startswith("hf://"):
            stack.enter_context(quiet_hub())
        system, path = filesystem(self.path)
        if self.path.startswith(WEB):
            # One request from start to end, since not every server offers ranges.
            return stack.enter_context(io.BufferedReader(system.open(path, block_size=0), 1 << 20))
        stream: IO[bytes] = stack.enter_context(system.open(path, block_size=16 << 20))
        return stream

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[TextIO]:
        """Its text, without a byte-order mark and with "\\n" for every line end."""
        codec = codecs.lookup(encoding or "utf-8").name
        reader = "utf-8-sig" if codec == "utf-8" else codec
        try:
            with self.open() as stream, io.TextIOWrapper(stream, reader) as text:
                yield text
        except UnicodeError as error:
            line = self._line_of_bad_bytes(reader) if isinstance(error, UnicodeDecodeError) else 1
            raise UserError(
                f"{self}, line {line}: these bytes are not {codec.upper()} text. Name the "
                "source's `encoding` (such as cp1252 or utf-16), or leave the file out with a glob."
            ) from None

    def _line_of_bad_bytes(self, encoding: str) -> int:
        line = 1
        with self.open() as stream, io.TextIOWrapper(stream, encoding, "lilm-mark") as text:
            while block := text.read(READ_CHARS):
                good, bad, _ = block.partition(_BAD_BYTE)
                line += good.count("\n")
                if bad:
                    break
        return line


def describe_file(path: str, source: Source, size: int | None, stamp: str) -> DataFile:
    return DataFile(path, source.format or FORMATS.get(suffixes(path)[0], "text"), size, stamp)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FILES


def file_order(path: object) -> tuple[str, str]:
    """A sort key that ignores case, and how the file system spells accents."""
    return unicodedata.normalize("NFC", str(path)).casefold(), str(path)
