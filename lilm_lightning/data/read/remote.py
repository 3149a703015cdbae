"""List the files behind a URL or in an object store."""

from typing import Any

from lilm_lightning.data.read.files import (
    WEB,
    DataFile,
    describe_file,
    file_order,
    filesystem,
    is_hidden,
    suffixes,
)
from lilm_lightning.data.read.source import Source, without_query
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

# What the various stores call the marks that change with a file.
_STAMPS = {"etag", "last-modified", "lastmodified", "mtime", "updated", "created", "blob_id"}


class UnreachableError(UserError):
    """A server did not answer, so what was prepared from it before may still serve."""


def list_remote(source: Source) -> list[DataFile]:
    try:
        found = _find(source.path)
    except Exception as error:  # each store has errors of its own
        cause = error.__cause__ or error
        refused = isinstance(cause, FileNotFoundError | PermissionError | ImportError | ValueError)
        refused = refused or 400 <= getattr(cause, "status", 0) < 500
        # A library that explains a failure in its own words does it better than the cause.
        reason = redact(str(error if isinstance(error, ImportError) else cause))
        raise (UserError if refused else UnreachableError)(
            f"{source.shown}: cannot be fetched ({reason or type(cause).__name__}). Check the URL."
        ) from None
    files = []
    for url, info in sorted(found.items(), key=lambda entry: file_order(entry[0])):
        marks = {key: str(value) for key, value in info.items() if key.lower() in _STAMPS}
        files.append(describe_file(url, source, info["size"], digest(info["size"], marks)))
        is_page = info.get("mimetype") == "text/html" and not suffixes(url)[0].startswith(".htm")
        if is_page and not source.format:
            raise UserError(
                f"{files[-1]} is a web page, such as a folder's index or a login form. Give the "
                "address of the raw file, or set `format` to read it as it is."
            )
    return files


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
