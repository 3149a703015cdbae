import functools
import threading
from http.server import ThreadingHTTPServer

import pytest

from lilm_lightning.data.tokens import shard_writer


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 4000)


@pytest.fixture
def serve(monkeypatch):
    """Starts a loopback server for a handler class, and gives it with its `address`."""
    servers = []
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(handler, **options):
        quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
        server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(quiet, **options))
        server.address = f"127.0.0.1:{server.server_port}"
        server.stop = lambda: (server.shutdown(), server.server_close())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.stop()
