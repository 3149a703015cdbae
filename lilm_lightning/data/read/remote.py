"""List and open URLs through fsspec.

Nothing is tried twice here. The clients of the Hub and of the object stores retry by themselves,
and after a longer outage the same command goes on from the finished shards.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xxhash import xxh3_128

from lilm_lightning.data.read.source import is_hidden, without_query
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

WEB = ("http://", "https://")
_BLOCK_BYTES = 1 << 20


class UnreachableError(UserError):
    """A remote file cannot be had, so what was prepared from it before may stand in."""


@contextmanager
def fetching(url: str) -> Iterator[None]:
    """Turn any failure of a request into an error that hides the URL's secrets."""
    try:
        yield
    except Exception as error:  # each store has errors of its own
        # A library that is missing explains itself better than the cause does.
        cause = error if isinstance(error, ImportError) else error.__cause__ or error
        reason = "not found" if str(cause) == url else str(cause) or type(cause).__name__
        raise UnreachableError(
            f"{redact(url)}: cannot be fetched ({redact(reason)}). Check the URL and the network, "
            "and run the command again. Finished shards are kept."
        ) from None


def http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error of any client, if there is one."""
    seen = []
    while error is not None and error not in seen:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
        if isinstance(status, int):
            return status
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    options = {}
    if url.startswith(WEB):
        import aiohttp

        # The default gives up on any download after five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    system, path = fsspec.core.url_to_fs(url, **options)
    return system, path


def open_url(url: str) -> io.BufferedReader:
    """Open a URL's bytes. A web server's come as one stream, since not every one offers ranges."""
    with fetching(url):
        system, path = _filesystem(url)
        # Any size spares fsspec the request with which it would ask for one.
        streamed = {"block_size": 0, "size": 1}
        options = streamed if url.startswith(WEB) else {"block_size": 16 * _BLOCK_BYTES}
        return io.BufferedReader(system.open(path, **options), _BLOCK_BYTES)


def exists(url: str) -> bool:
    """Say whether a file exists. An outage is an error, and not a No."""
    with fetching(url):
        system, path = _filesystem(url)
        try:
            return bool(system.info(path))
        except (FileNotFoundError, PermissionError) as error:
            # fsspec reports any failure of a web server as a missing file.
            if url.startswith(WEB) and http_status(error) not in (400, 401, 403, 404, 410):
                raise
            return False


def find(url: str) -> dict[str, dict[str, Any]]:
    """Return the details of each file under a URL, by its full URL."""
    with fetching(url):
        system, root = _filesystem(url)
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


def content_hash(url: str, most_bytes: float) -> str:
    """Hash the start of a file, for a server that gives neither an ETag nor a date."""
    state, size = xxh3_128(), 0
    with open_url(url) as stream, fetching(url):
        while size < most_bytes and (block := stream.read(_BLOCK_BYTES)):
            state.update(block)
            size += len(block)
    return state.hexdigest()
