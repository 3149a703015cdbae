"""The bytes behind a URL, as one stream that outlasts a broken connection."""

import io
from contextlib import suppress
from typing import Any

from lilm_lightning.data.read.outages import FetchError, patiently
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

WEB = ("http://", "https://")
_BLOCK_BYTES = 1 << 20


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


def refusal(url: str, error: Exception) -> FetchError:
    # A library that is missing explains itself better than the cause does.
    cause = error if isinstance(error, ImportError) else error.__cause__ or error
    reason = "not found" if str(cause) == url else str(cause) or type(cause).__name__
    return FetchError(f"{redact(url)}: cannot be fetched ({redact(reason)}). Check the URL.")


def open_url(url: str, wait: bool = True) -> io.BufferedReader:
    return io.BufferedReader(_Download(url, wait), _BLOCK_BYTES)


class _Download(io.RawIOBase):
    def __init__(self, url: str, wait: bool) -> None:
        self._url, self._wait = url, wait
        self._file: Any = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        # Not every web server offers ranges.
        return not self._url.startswith(WEB)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = int(self._call("seek", offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (block := self._call("read", len(buffer) - filled)):
            buffer[filled : filled + len(block)] = block
            filled += len(block)
            self._position += len(block)
        return filled

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _call(self, method: str, *arguments: int) -> Any:
        def attempt() -> Any:
            try:
                if self._file is None:
                    self._connect()
                return getattr(self._file, method)(*arguments)
            except Exception:
                self._disconnect()
                raise

        try:
            return patiently(attempt, self._url, self._wait)
        except UserError:
            raise
        except Exception as error:  # each store has errors of its own
            raise refusal(self._url, error) from None

    def _connect(self) -> None:
        system, path = filesystem(self._url)
        if self.seekable():
            self._file = system.open(path, block_size=16 * _BLOCK_BYTES)
            self._file.seek(self._position)
            return
        rest = {"Range": f"bytes={self._position}-", "Accept-Encoding": "identity"}
        # Any size spares fsspec the request with which it would ask for one.
        self._file = system.open(path, block_size=0, size=1, headers=rest if self._position else {})
        surplus = 0 if self._file.r.status == 206 else self._position
        while surplus and (block := self._file.read(min(surplus, _BLOCK_BYTES))):
            surplus -= len(block)

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):  # the connection may be broken already
                file.close()
