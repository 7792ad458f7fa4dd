"""A response, as far as it has arrived."""

import asyncio
from collections.abc import Callable
from typing import Protocol

# With this much unread, the socket is left alone, and TCP makes the server wait.
_MOST_UNREAD_BYTES = 128 << 10
# For the end of a body whose content has all come. It is usually in the next packet.
_LINGER_SECONDS = 1.0

#: Is offered the piece of the body that lies between two offsets, and says whether it has taken it.
Shortcut = Callable[[bytes, int, int], bool]


class Source(Protocol):
    """The connection, for as long as it has more of the response to read."""

    #: Set only while the reader waits, and so has dealt with all earlier pieces.
    shortcut: Shortcut | None

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def delay_acks(self) -> None: ...

    def abort(self) -> None: ...


class Response:
    """One task reads it. The methods under "From the connection" are not for that task."""

    __slots__ = (
        "_error",
        "_is_steady",
        "_linger",
        "_loop",
        "_pieces",
        "_source",
        "_unread",
        "_waiter",
        "has_bytes",
        "raw_headers",
        "status",
    )

    def __init__(self, source: Source, loop: asyncio.AbstractEventLoop) -> None:
        #: 0 until the head has come.
        self.status = 0
        self.raw_headers: list[tuple[bytes, bytes]] = []
        #: Whether the server has sent anything at all.
        self.has_bytes = False
        self._source: Source | None = source
        self._loop = loop
        self._pieces: list[bytes] = []
        self._unread = 0
        #: Whether it has had a shortcut, which shows a stream of many small pieces.
        self._is_steady = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._linger: asyncio.TimerHandle | None = None

    @property
    def is_over(self) -> bool:
        return self._source is None

    @property
    def content_type(self) -> str:
        return (self.header("content-type") or "").partition(";")[0].strip().lower()

    def header(self, name: str) -> str | None:
        """`name` is in lower case."""
        wanted = name.encode()
        values = (value for key, value in self.raw_headers if key.lower() == wanted)
        return next((value.decode(errors="replace").strip() for value in values), None)

    async def head(self) -> None:
        """Wait for the status and the headers. Raises HttpError."""
        while not self.status:
            if self._error is not None:
                raise self._error
            await self.changed()

    async def read_some(self, shortcut: Shortcut | None = None) -> bytes:
        """The next bytes of the body, or b"" at its end. Raises HttpError, after all that came.

        While this waits, each piece is first offered to `shortcut`, from the socket's callback.
        The pieces that it takes wake no task, and are not returned.
        """
        while not self._pieces:
            if self._error is not None:
                raise self._error
            if self._source is None:
                return b""
            if shortcut is not None and not self._is_steady:
                self._is_steady = True
                self._source.delay_acks()
            self._source.shortcut = shortcut
            try:
                await self.changed()
            finally:
                if self._source is not None:
                    self._source.shortcut = None
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._unread > _MOST_UNREAD_BYTES and self._source is not None:
            self._source.resume_reading()
        self._unread = 0
        return data

    def changed(self) -> asyncio.Future[None]:
        """Done when the connection next brings data, ends or fails."""
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def linger(self) -> None:
        """The content has all come. Give the body time to end, so that its connection is kept."""
        if self._source is not None and self._linger is None:
            self._linger = self._loop.call_later(_LINGER_SECONDS, self._source.abort)

    def close(self) -> None:
        """Hang up if the body has not ended. That is how an engine is told to stop its work."""
        if self._source is not None and self._linger is None:
            self._source.abort()

    # From the connection

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._unread += len(piece)
        if self._unread > _MOST_UNREAD_BYTES and self._source is not None:
            self._source.pause_reading()
        self.wake()

    def end(self, error: Exception | None = None) -> None:
        self._source, self._error = None, error
        if self._linger is not None:
            self._linger.cancel()
        self.wake()

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
