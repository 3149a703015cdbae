"""A connection from each rank to rank 0, for what cannot wait for a collective.

The system closes it when a process dies or a machine falls silent, so a rank that is merely
stalled is never taken for dead.
"""

import json
import os
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

Message = dict[str, Any]

_PORT_KEY = "lilm/lifeline"
_SECONDS_TO_CONNECT = 3
# A machine counts as gone after 40 seconds without an answer from its kernel.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 40_000}


@dataclass
class _Line:
    rank: int | None = None
    unread: bytes = b""


class Lifelines:
    """Rank 0's port is announced at the address where the ranks will meet anyway."""

    def __init__(self, rank: int, host: str, port: int) -> None:
        self._rank, self._host, self._port = rank, host, port
        self._selector = selectors.DefaultSelector()
        self._lines: dict[socket.socket, _Line] = {}
        #: The process id of each rank that has connected.
        self.met: dict[int, int] = {}
        self._listener = None
        if rank == 0:
            # First, or the system might give the listener this very port.
            self._store = self._open_store(os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True")
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._listener = socket.create_server(
                ("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
            )
            self._selector.register(self._listener, selectors.EVENT_READ)
            self._store.set(_PORT_KEY, str(self._listener.getsockname()[1]))

    @property
    def connected(self) -> set[int]:
        return {line.rank for line in self._lines.values() if line.rank is not None}

    def _open_store(self, serve: bool) -> TCPStore:
        # multi_tenant lets the process group share this server.
        return TCPStore(
            self._host,
            self._port,
            is_master=serve,
            timeout=timedelta(seconds=30),
            wait_for_workers=False,
            multi_tenant=True,
        )

    def _connect(self) -> None:
        with suppress(OSError, DistError):
            # torch would wait for an absent server, and fill the log meanwhile.
            socket.create_connection((self._host, self._port), _SECONDS_TO_CONNECT).close()
            store = self._open_store(serve=False)
            if store.check([_PORT_KEY]):
                address = self._host, int(store.get(_PORT_KEY))
                self._add(socket.create_connection(address, _SECONDS_TO_CONNECT))

    def _add(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            with suppress(AttributeError, OSError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._lines[connection] = _Line()
        self._selector.register(connection, selectors.EVENT_READ)
        _send(connection, {"hello": self._rank, "pid": os.getpid()})

    def send(self, message: Message) -> None:
        """From rank 0 to every other rank, or from another to rank 0."""
        for connection in self._lines:
            _send(connection, message)

    def receive(self, seconds: float) -> list[tuple[int, Message]]:
        """Each message with its sender. A line that has closed gives `{"closed": True}`."""
        if self._rank and not (self.met or self._lines):
            self._connect()
        if not self._selector.get_map():
            time.sleep(seconds)
            return []
        messages = []
        for key, _ in self._selector.select(seconds):
            assert isinstance(key.fileobj, socket.socket)
            if key.fileobj is self._listener:
                with suppress(OSError):
                    self._add(key.fileobj.accept()[0])
            else:
                messages += self._read(key.fileobj)
        return messages

    def _read(self, connection: socket.socket) -> list[tuple[int, Message]]:
        line, messages = self._lines[connection], []
        try:
            arrived = connection.recv(1 << 16)
            *whole, line.unread = (line.unread + arrived).split(b"\n")
            for message in map(json.loads, whole):
                if line.rank is None:
                    line.rank, pid = int(message["hello"]), int(message["pid"])
                    self.met[line.rank] = pid
                messages.append((line.rank, message))
        except (OSError, ValueError, KeyError, TypeError):  # A port scanner's talk, too.
            arrived = b""
        if not arrived:
            self._selector.unregister(connection)
            del self._lines[connection]
            connection.close()
            if line.rank is not None:
                messages.append((line.rank, {"closed": True}))
        return messages

    def close(self) -> None:
        for connection in filter(None, [self._listener, *self._lines]):
            connection.close()
        self._selector.close()
        vars(self).pop("_store", None)


def _send(connection: socket.socket, message: Message) -> None:
    with suppress(OSError):  # Reading will show that the line has closed.
        connection.sendall(json.dumps(message).encode() + b"\n")
