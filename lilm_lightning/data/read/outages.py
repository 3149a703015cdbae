"""Waiting for a server that is down for a while."""

import errno
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

PATIENCE_SECONDS = 600.0
# A server that answers, yet never sends a byte more, is less likely to recover.
_PATIENCE_WITH_TRUNCATION = 0.075
_LONGEST_PAUSE = 0.025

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


def patiently(action: Callable[[], T], url: str, wait: bool = True) -> T:
    """Try `action` until an outage of the server of `url` is over. Other errors pass through."""
    scheme, _, rest = str(redact(url)).partition("://")
    server = scheme if scheme == "hf" else rest.partition("/")[0]
    waited = 0.0
    while True:
        try:
            result = action()
        except Exception as error:
            causes = _causes(error)
            kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
            if (reason := _outage(causes, kinds)) is None:
                raise
            limit = PATIENCE_SECONDS
            if "ClientPayloadError" in kinds:
                limit, reason = limit * _PATIENCE_WITH_TRUNCATION, "its answers come truncated"
            # An address that has never answered is more often mistyped than down.
            if not wait or (kinds & _NO_CONNECTION and server not in _servers_reached):
                limit = 0
            what = f"{redact(url)}: cannot be fetched, as the server fails or is out of reach"
            if waited >= limit:
                raise UnreachableError(
                    f"{what} ({reason}). Check the address and the network, and run the command "
                    "again: it goes on from the finished shards."
                ) from None
            if not waited:
                print(f"{what} ({reason}). Trying again for {limit:.0f} s.", file=sys.stderr)
            pause = min(waited + PATIENCE_SECONDS / 1200, PATIENCE_SECONDS * _LONGEST_PAUSE)
            time.sleep(pause)
            waited += pause
        else:
            _servers_reached.add(server)
            return result


def _causes(error: BaseException | None) -> list[BaseException]:
    """Clients hide an outage behind errors of their own, such as a file that is not found."""
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _outage(causes: list[BaseException], kinds: set[str]) -> str | None:
    for cause in causes:
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int) and (status >= 500 or status in (408, 429)):
            return f"HTTP {status}"
    is_busy = any(getattr(cause, "errno", None) == errno.EBUSY for cause in causes)
    if is_busy or kinds & (_NO_CONNECTION | _LOST_CONNECTION):
        return str(redact(str(causes[-1]) or type(causes[-1]).__name__))[:200].rstrip(".")
    return None
