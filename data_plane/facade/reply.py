"""An HTTP reply that is written by direct calls, so that a token costs no task switch.

ASGI's `send` is a coroutine, but it only waits when the client is behind. So it is stepped here and
now, and only a send that does wait gets a task. The request is paused while that task lives.

While the client keeps up, a stream's events skip `send` and go straight to the connection.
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
    """No method waits or raises, but `wait`."""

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
        """`corked` is None under another ASGI server than ours."""
        self._corked = corked
        #: The bytes that wait for a client who is behind.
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
        """Where a stream's events can be written directly, until the next call of a method here."""
        return self._corked if self._backlog is None and not self._over else None

    def write(self, events: bytes) -> None:
        """Add to a reply that has begun without a length. `events` must not be empty."""
        if (connection := self.connection) is None or not connection.write_chunk(events):
            self._push({"type": "http.response.body", "body": events, "more_body": True})

    def flush(self) -> None:
        """Write now what would wait for the end of the event loop's turn."""
        if self._corked is not None:
            self._corked.flush()

    def end(self, body: bytes) -> None:
        self._push({"type": "http.response.body", "body": body, "more_body": False})

    def whole(self, status: int, headers: HeaderList, content_type: bytes, body: bytes) -> None:
        length = b"%d" % len(body)
        self.begin(status, [*headers, (b"content-type", content_type), (b"content-length", length)])
        self.end(body)

    def cancel_request(self) -> None:
        """Stop the work now: a client who is behind may never let the reply complete."""
        if self._handle is not None:
            self._handle.cancel()

    async def wait(self, receive: Receive, handle: RequestHandle) -> None:
        """Wait until the reply is complete or cannot be. However this ends, the request is over."""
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
                self._give_up()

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
            await _go_on(sending, awaited)
            while backlog:
                message = backlog.popleft()
                self._count_unsent(-len(message.get("body", b"")))
                await self._send(message)
        except (Exception, asyncio.CancelledError):
            self._give_up()
        self._backlog = self._catching_up = None
        if self._handle is not None and not self._over:
            self._handle.unpause()

    def _give_up(self) -> None:
        """A send failed: the connection is gone, whether or not `receive` will ever say so."""
        if not self._over:
            self._over = True
            if self._waiter is not None:
                self._waiter.cancel()


@types.coroutine
def _go_on(sending: Sending, awaited: Any) -> Sending:
    """Go on with a coroutine that was stepped by hand as far as its first wait."""
    yield awaited
    yield from sending
