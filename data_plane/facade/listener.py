"""Accepts connections up to a limit derived from RLIMIT_NOFILE. The rest wait in the backlog.

The event loop's own server would accept all of them, leave no file descriptors for connections to
engines, and then drop every new client.
"""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import Callable
from typing import Protocol

from data_plane.access.keys import Access

log = logging.getLogger("tokenplane.facade")

_BATCH = 32
_PAUSE_SECONDS = 0.05
# Descriptors reserved for links, probes and so on: this many or 1/16 of the limit, at most half.
_RESERVED_FILES = 128


class ConnectionSet(Protocol):
    """The open connections across all of a server's ports."""

    def count_connections(self) -> int: ...

    def close_idle_connections(self) -> None: ...


def max_connections(files_per_client: int) -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        files = 1 << 30
    return max((files - min(max(_RESERVED_FILES, files // 16), files // 2)) // files_per_client, 1)


class Listener:
    def __init__(
        self,
        listening: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        connections: ConnectionSet,
        limit: int,
        access: Access,
        handshake_seconds: float,
    ) -> None:
        self._socket, self._protocol, self._connections, self._limit = (
            listening,
            protocol,
            connections,
            limit,
        )
        self._access, self._handshake_seconds = access, handshake_seconds
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._has_warned = False
        listening.setblocking(False)
        self._listen()

    def close(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        available = self._limit - self._connections.count_connections() - len(self._opening)
        if available <= 0:
            self._wait(f"{self._limit} connections are open")
        for _ in range(min(available, _BATCH)):
            try:
                client, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as problem:
                self._wait(problem.strerror or "")
                return
            self._opening.add(task := self._loop.create_task(self._open(client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        tls = self._access.certificates.context
        seconds = self._handshake_seconds if tls else None
        with contextlib.suppress(OSError):  # The client disconnected, or the TLS handshake failed.
            await self._loop.connect_accepted_socket(
                self._protocol, client, ssl=tls, ssl_handshake_timeout=seconds
            )

    def _wait(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("new connections wait: %s; raise the limit on open files", why)
        self._connections.close_idle_connections()
        self._loop.remove_reader(self._socket.fileno())
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._listen)
