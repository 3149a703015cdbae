"""Read URLs through fsspec, and wait out a server's outage.

A failed request is repeated for up to `RETRY_SECONDS`, and a broken download resumes at the same
byte. A server that has never answered is not waited for: its address is more likely mistyped.
"""

import errno
import io
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

WEB = ("http://", "https://")
RETRY_SECONDS = 600.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 15.0
_BLOCK_BYTES = 1 << 20
# By name, since aiohttp, httpx and botocore share no base class and may not be installed.
_NO_CONNECTION = {
    *("ConnectionRefusedError", "gaierror", "ClientConnectorError", "ConnectionTimeoutError"),
    *("ConnectError", "ConnectTimeout", "ProxyError", "EndpointConnectionError"),
    "OfflineModeIsEnabled",
}
_LOST_CONNECTION = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError"),
    *("TransportError", "HTTPClientError", "IncompleteRead"),
}
_servers_reached: set[str] = set()

T = TypeVar("T")


class FetchError(UserError):
    """The bytes of a file could not be had, which says nothing about the file."""


class UnreachableError(FetchError):
    """A server did not answer, so what was prepared from it before may still serve."""


def retry(action: Callable[[], T], url: str, wait: bool = True) -> T:
    """Repeat `action` until an outage of the server of `url` is over. Other errors pass through."""
    scheme, _, rest = str(redact(url)).partition("://")
    server = scheme if scheme == "hf" else rest.partition("/")[0]
    waited = 0.0
    while True:
        try:
            result = action()
        except Exception as error:
            reason, was_connected = _outage(error)
            if reason is None:
                raise
            may_recover = was_connected or server in _servers_reached
            what = f"{redact(url)}: cannot be fetched, as the server fails or is out of reach"
            if not (wait and may_recover) or waited >= RETRY_SECONDS:
                raise UnreachableError(
                    f"{what} ({reason}). Check the address and the network, and run the command "
                    "again: it goes on from the finished shards."
                ) from None
            if not waited:
                plan = f"Trying again for {RETRY_SECONDS:.0f} s."
                print(f"{what} ({reason}). {plan}", file=sys.stderr)
            pause = min(waited + FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            time.sleep(pause)
            waited += pause
        else:
            _servers_reached.add(server)
            return result


def fetch(action: Callable[[], T], url: str, wait: bool = True) -> T:
    """Run a request with `retry`, and turn any failure into an error that hides URL secrets."""
    try:
        return retry(action, url, wait)
    except UserError:
        raise
    except Exception as error:  # each store has errors of its own
        # A library that is missing explains itself better than the cause does.
        cause = error if isinstance(error, ImportError) else error.__cause__ or error
        reason = "not found" if str(cause) == url else str(cause) or type(cause).__name__
        message = f"{redact(url)}: cannot be fetched ({redact(reason)}). Check the URL."
        raise FetchError(message) from None


def http_status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of any client, if there is one."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int):
            return status
    return None


def _causes(error: BaseException | None) -> list[BaseException]:
    """List an error and those behind it. Clients report an outage as, say, a missing file."""
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _outage(error: Exception) -> tuple[str | None, bool]:
    """Describe the outage behind an error (None if it is no outage), and say if it connected."""
    status = http_status(error)
    if status and (status >= 500 or status in (408, 429)):
        return f"HTTP {status}", True
    causes = _causes(error)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    is_busy = any(getattr(cause, "errno", None) == errno.EBUSY for cause in causes)
    if not (is_busy or kinds & (_NO_CONNECTION | _LOST_CONNECTION)):
        return None, True
    reason = str(redact(str(causes[-1]) or type(causes[-1]).__name__))
    return reason[:200].rstrip("."), not kinds & _NO_CONNECTION


def filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the path in it."""
    import fsspec

    options = {}
    if url.startswith(WEB):
        import aiohttp

        # The default gives up on any download after five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    system, path = fsspec.core.url_to_fs(url, **options)
    return system, path


def open_url(url: str, wait: bool = True) -> io.BufferedReader:
    """Open a URL as one stream of bytes, which outlasts a broken connection."""
    return io.BufferedReader(_Download(url, wait), _BLOCK_BYTES)


class _Download(io.RawIOBase):
    """A file of fsspec's that is opened again, at the same byte, after any failure."""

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
        return fetch(partial(self._attempt, method, *arguments), self._url, self._wait)

    def _attempt(self, method: str, *arguments: int) -> Any:
        try:
            if self._file is None:
                self._connect()
            return getattr(self._file, method)(*arguments)
        except Exception:
            self._disconnect()
            raise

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
