"""An in-process replacement for a gRPC stream, used between `serve` and its own sidecars.

It carries the same frames as gRPC, but through callbacks instead of tasks. Everything queued in one
event loop iteration reaches the peer as a frame in the next.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from data_plane.wire.outbox import Outbox


class Pipe:
    """One end of the stream."""

    _peer: "Pipe"

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Frames received before `exchange` was called.
        self._early: deque[bytes] = deque()
        self._receive: Callable[[bytes], object] | None = None
        self._changed = asyncio.Event()
        self._ended = False
        self._error: Exception | None = None

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        ours, theirs = cls(), cls()
        ours._peer, theirs._peer = theirs, ours
        return ours, theirs

    async def read(self) -> bytes | None:
        """Read one frame before `exchange` starts. Return None if the peer has closed."""
        while not (self._early or self._ended):
            self._changed.clear()
            await self._changed.wait()
        return self._early.popleft() if self._early else None

    async def exchange(self, outbox: Outbox, receive: Callable[[bytes], object]) -> None:
        """Pass frames both ways until the peer closes, or the outbox is closed and empty."""
        call_soon, deliver = self._loop.call_soon, self._peer._deliver

        def send_soon() -> None:
            call_soon(send)

        def send() -> None:
            if self._ended:
                return
            if (frame := outbox.take()) is not None:
                deliver(frame)
            # One frame per loop iteration, so that a large request blocks no other.
            if not outbox.is_empty:
                call_soon(send)
            elif outbox.closed.is_set():
                self._end()
            else:
                outbox.when_ready(send_soon)

        try:
            while self._early:
                receive(self._early.popleft())
            self._receive = receive
            send_soon()
            await self.read()
        finally:
            self._end()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._end()
        self._peer._end()

    def _deliver(self, frame: bytes) -> None:
        if self._receive is not None:
            try:
                self._receive(frame)
            except Exception as error:  # Raise it in this end's task, not in the sender's.
                self._error = error
                self._end()
        elif not self._ended:
            self._early.append(frame)
            self._changed.set()

    def _end(self) -> None:
        self._ended, self._receive = True, None
        self._changed.set()
