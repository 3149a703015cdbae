"""Decompressors that read a file to its end or fail.

After the first stream of a file, `bz2.open` and `lzma.open` take any fault for the end.
"""

import gzip
import io
import lzma
from functools import partial
from typing import IO, Any

_BLOCK_BYTES = 1 << 16


def _open_with_arrow(codec: str, raw: IO[bytes]) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, codec))


class _XzStreams(io.RawIOBase):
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


DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".zst": partial(_open_with_arrow, "zstd"),
    ".zstd": partial(_open_with_arrow, "zstd"),
    ".bz2": partial(_open_with_arrow, "bz2"),
    ".xz": lambda raw: io.BufferedReader(_XzStreams(raw)),
}
