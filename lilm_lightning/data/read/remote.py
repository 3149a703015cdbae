"""List the files behind a URL or in an object store."""

from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from xxhash import xxh3_128

from lilm_lightning.data.read.download import WEB, filesystem, open_url, refusal
from lilm_lightning.data.read.files import DataFile, describe_file, file_order, is_hidden, suffixes
from lilm_lightning.data.read.outages import patiently
from lilm_lightning.data.read.source import Source, without_query
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError

# What the various stores call the marks that change with a file.
_STAMPS = {"etag", "last-modified", "lastmodified", "mtime", "updated", "created", "blob_id"}
_MOST_BYTES_PER_TOKEN = 64


def list_remote(source: Source, wait: bool) -> list[DataFile]:
    try:
        found = patiently(lambda: _find(source.path), source.path, wait)
    except UserError:
        raise
    except Exception as error:  # each store has errors of its own
        raise refusal(source.path, error) from None
    files = []
    for url, info in sorted(found.items(), key=lambda entry: file_order(entry[0])):
        file = describe_file(url, source, info["size"], "")
        is_page = info.get("mimetype") == "text/html" and not suffixes(url)[0].startswith(".htm")
        if is_page and not source.format:
            raise UserError(
                f"{file} is a web page, such as a folder's index or a login form. Give the "
                "address of the raw file, or set `format` to read it as it is."
            )
        marks = {key: str(value) for key, value in info.items() if key.lower() in _STAMPS}
        stamp = digest(info["size"], marks or _content_hash(file, source, wait))
        files.append(describe_file(url, source, info["size"], stamp, _unsettled_until(info)))
    return files


def _content_hash(file: DataFile, source: Source, wait: bool) -> str:
    """Where the server tells no version, only the bytes show a change."""
    state, size, most = xxh3_128(), 0, None
    if source.max_tokens and file.format not in ("parquet", "arrow"):
        most = (16 << 20) + source.max_tokens * _MOST_BYTES_PER_TOKEN
    with open_url(file.path, wait) as stream:
        while (most is None or size < most) and (block := stream.read(1 << 20)):
            state.update(block)
            size += len(block)
    return state.hexdigest()


def _unsettled_until(info: dict[str, Any]) -> float:
    """HTTP's dates count whole seconds, and many servers make their ETag from one."""
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(info["Last-Modified"]).timestamp() + 1.02
    return 0


def _find(url: str) -> dict[str, Any]:
    """The details of each file, by its full URL."""
    system, root = filesystem(url)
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
