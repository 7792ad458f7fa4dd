"""Write coalescing: one system call per connection for each event loop iteration.

The write is the most expensive part of streaming a token. Without coalescing, a response's headers
and body would take two writes, and the end of a stream three. The name comes from TCP_CORK.
"""

import asyncio
from typing import Any

from data_plane.runtime.budget import Budget

# The ASGI scope key for the connection's `Corked` transport.
CORKED = "tokenplane.corked"


class Corks:
    """Flushes all corked transports of one server from a single callback."""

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
    """A transport proxy that buffers writes until the end of the event loop iteration."""

    __slots__ = (
        "_corks",
        "_first",
        "_is_aborted",
        "_others",
        "_transport",
        "_unsent",
        "is_behind",
        "is_closing",
    )

    def __init__(self, transport: asyncio.Transport, corks: Corks) -> None:
        self._transport, self._corks = transport, corks
        # A token is usually the only write of its iteration, so avoid allocating a list for it.
        self._first: bytes | None = None
        self._others: list[bytes] | None = None
        self.is_closing = transport.is_closing
        # Backpressure: the client is not reading fast enough, and nothing more should be written.
        self.is_behind = False
        # The bytes that wait for this client, by the object that buffers them.
        self._unsent: dict[object, int] = {}
        self._is_aborted = False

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
        """Write one HTTP chunk, or return False under backpressure. `data` must not be empty."""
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
        """Charge unsent bytes to the budget, which may disconnect the client. 0 releases them."""
        if size:
            self._unsent[holder] = size
        else:
            self._unsent.pop(holder, None)
        # The budget never disconnects the last slow client, so each must count once, and a
        # disconnected one not at all.
        if self._unsent and not self._is_aborted:
            self._corks.budget.set_unsent(self, sum(self._unsent.values()), self._abort)
        else:
            self._corks.budget.clear_unsent(self)

    def _abort(self) -> None:
        self._is_aborted = True
        self._transport.abort()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
