"""Writes an HTTP response through synchronous calls, so that a token costs no task switch.

ASGI's `send` is a coroutine, but it suspends only when the client is not keeping up. It is
therefore driven inline, and only a send that does suspend is handed to a task. Later messages queue
in a backlog, and the request is paused until that task has drained it.

While the client keeps up, a stream's events bypass `send` and go directly to the connection.
"""

import asyncio
import types
from collections import deque
from collections.abc import Generator
from typing import Any

from starlette.types import Message, Receive, Send

from data_plane.contract.inference import RequestHandle
from data_plane.facade.cork import Corked
from data_plane.facade.headers import HeaderList
from data_plane.facade.incoming import disconnected

Sending = Generator[Any, None, None]


class Reply:
    """One HTTP response. No method except `wait` blocks or raises."""

    __slots__ = (
        "_backlog",
        "_catching_up",
        "_corked",
        "_handle",
        "_over",
        "_send",
        "_waiter",
        "unsent",
    )

    def __init__(self, send: Send, corked: Corked | None) -> None:
        """`corked` is None when running under a different ASGI server."""
        self._corked = corked
        # The bytes queued for a slow client.
        self.unsent = 0
        self._send = send
        self._handle: RequestHandle | None = None
        self._backlog: deque[Message] | None = None
        self._catching_up: asyncio.Task[None] | None = None
        self._waiter: asyncio.Task[Any] | None = None
        self._over = False

    def begin(self, status: int, headers: HeaderList) -> None:
        self._push({"type": "http.response.start", "status": status, "headers": headers})

    @property
    def connection(self) -> Corked | None:
        """The connection for direct writes, if allowed. Valid until the next method call."""
        return self._corked if self._backlog is None and not self._over else None

    def write(self, events: bytes) -> None:
        """Append to a response that began without a Content-Length. `events` must not be empty."""
        if (connection := self.connection) is None or not connection.write_chunk(events):
            self._push({"type": "http.response.body", "body": events, "more_body": True})

    def flush(self) -> None:
        """Write the buffered data now, instead of at the end of the event loop iteration."""
        if self._corked is not None:
            self._corked.flush()

    def end(self, body: bytes) -> None:
        self._push({"type": "http.response.body", "body": body, "more_body": False})

    def whole(self, status: int, headers: HeaderList, content_type: bytes, body: bytes) -> None:
        length = b"%d" % len(body)
        self.begin(status, [*headers, (b"content-type", content_type), (b"content-length", length)])
        self.end(body)

    def cancel_request(self) -> None:
        """Cancel the request now, since a slow client may never let the response complete."""
        if self._handle is not None:
            self._handle.cancel()

    async def wait(self, receive: Receive, handle: RequestHandle) -> None:
        """Wait until the response completes or is aborted. The request always ends with this."""
        self._handle = handle
        self._waiter = waiter = asyncio.current_task()
        try:
            if self._backlog is not None:
                handle.pause()
            if not self._over:
                await disconnected(receive)
        except asyncio.CancelledError:
            if not (self._over and waiter is not None and waiter.uncancel() == 0):
                raise
        finally:
            self._over, self._handle, self._waiter = True, None, None
            handle.cancel()
            if self._catching_up is not None:
                self._catching_up.cancel()
            if self.unsent:
                self._count_unsent(0)

    def _push(self, message: Message) -> None:
        if self._backlog is not None:
            self._backlog.append(message)
            self._count_unsent(len(message.get("body", b"")))
        elif not self._over:
            try:
                sending = self._send(message).__await__()
                for awaited in sending:
                    self._fall_behind(sending, awaited)
                    break
            except (Exception, asyncio.CancelledError):
                self._abort()

    def _count_unsent(self, more: int) -> None:
        self.unsent += more
        if self._corked is not None:
            self._corked.note_unsent(self, 0 if self._over else self.unsent)

    def _fall_behind(self, sending: Sending, awaited: Any) -> None:
        self._backlog = deque()
        self._catching_up = asyncio.create_task(self._catch_up(sending, awaited, self._backlog))
        if self._handle is not None:
            self._handle.pause()

    async def _catch_up(self, sending: Sending, awaited: Any, backlog: deque[Message]) -> None:
        try:
            await _continue(sending, awaited)
            while backlog:
                message = backlog.popleft()
                self._count_unsent(-len(message.get("body", b"")))
                await self._send(message)
        except (Exception, asyncio.CancelledError):
            self._abort()
        self._backlog = self._catching_up = None
        if self._handle is not None and not self._over:
            self._handle.unpause()

    def _abort(self) -> None:
        """Abort after a failed send: the connection is gone, even if `receive` never reports it."""
        if not self._over:
            self._over = True
            if self._waiter is not None:
                self._waiter.cancel()


@types.coroutine
def _continue(sending: Sending, awaited: Any) -> Sending:
    """Continue a coroutine that was driven manually up to its first suspension."""
    yield awaited
    yield from sending
