"""Joining what one turn of the event loop writes to a connection into one system call.

A write costs more than all else that a token does. Without this, a reply's head and body would be
two of them, and the end of a stream three.
"""

import asyncio
from typing import Any

#: The key in an ASGI scope of the connection's `Corked`.
CORKED = "tokenplane.corked"


class Corks:
    """Flushes the corked transports of one server, with one callback for all."""

    def __init__(self) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._waiting: list[Corked] = []

    def flush_soon(self, transport: "Corked") -> None:
        if not self._waiting:
            self._call_soon(self._flush)
        self._waiting.append(transport)

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for transport in waiting:
            transport.flush()


class Corked:
    """A transport whose writes wait for the end of the turn. The rest is the real one's."""

    __slots__ = ("_corks", "_pieces", "_transport", "is_behind", "is_closing")

    def __init__(self, transport: asyncio.Transport, corks: Corks) -> None:
        self._transport, self._corks = transport, corks
        self._pieces: list[bytes] = []
        self.is_closing = transport.is_closing
        #: Whether the client has not read what was written, and no more should be.
        self.is_behind = False

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._corks.flush_soon(self)
        self._pieces.append(data)

    def flush(self) -> None:
        data = b"".join(self._pieces)
        self._pieces.clear()
        if data and not self.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
