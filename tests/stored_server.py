"""A store whose one file has the same address and version on every machine."""

import io

from fsspec import AbstractFileSystem, register_implementation

URL = "stored://corpus/a.jsonl"


def serve(content=None):
    """Without content the file is listed but cannot be read, so only the cache can supply it."""

    class Store(AbstractFileSystem):
        protocol, cachable = "stored", False

        def info(self, path, **_):
            return {"name": path, "type": "file", "size": 1, "etag": "1"}

        def _open(self, path, **_):
            assert content is not None, "The cache was not used."
            return io.BytesIO(content)

    register_implementation("stored", Store, clobber=True)
