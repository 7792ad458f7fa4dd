"""Joining what one turn of the event loop writes to a connection into one system call.

A write costs more than all else that a token does. Without this, a reply's head and body would be
two of them, and the end of a stream three.
"""

import asyncio
from typing import Any

from data_plane.runtime.budget import Budget

#: The key in an ASGI scope of the connection's `Corked`.
CORKED = "tokenplane.corked"


class Corks:
    """Flushes the corked transports of one server, with one callback for all."""

    __slots__ = ("_call_soon", "budget", "waiting")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._call_soon = asyncio.get_running_loop().call_soon
        self.waiting: list[Corked] = []

    def flush_soon(self) -> None:
        self._call_soon(self._flush)

    def _flush(self) -> None:
        waiting, self.waiting = self.waiting, []
        for transport in waiting:
            transport.flush()


class Corked:
    """A transport whose writes wait for the end of the turn. The rest is the real one's."""

    __slots__ = ("_corks", "_first", "_others", "_transport", "is_behind", "is_closing")

    def __init__(self, transport: asyncio.Transport, corks: Corks) -> None:
        self._transport, self._corks = transport, corks
        # A token is usually its turn's only write, and then needs no list.
        self._first: bytes | None = None
        self._others: list[bytes] | None = None
        self.is_closing = transport.is_closing
        #: Whether the client has not read what was written, and no more should be.
        self.is_behind = False

    def write(self, data: bytes) -> None:
        if self._first is None:
            self._first, waiting = data, self._corks.waiting
            if not waiting:
                self._corks.flush_soon()
            waiting.append(self)
        elif self._others is None:
            self._others = [self._first, data]
        else:
            self._others.append(data)

    def write_chunk(self, data: bytes) -> bool:
        """Add to a chunked body, unless the client is behind. `data` must not be empty."""
        if self.is_behind:
            return False
        self.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def flush(self) -> None:
        data, self._first = self._first, None
        if self._others is not None:
            data, self._others = b"".join(self._others), None
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def note_unsent(self, holder: object, size: int) -> None:
        """So many bytes wait for the client, which may now be cut off. 0 ends that."""
        if size:
            self._corks.budget.set_unsent(holder, size, self._transport.abort)
        else:
            self._corks.budget.clear_unsent(holder)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
