"""An HTTP response, which is read while it is still arriving."""

import asyncio
from collections.abc import Callable
from typing import Protocol

# With more unread data than this, reading pauses and TCP applies backpressure to the server.
_MAX_UNREAD_BYTES = 128 << 10
# How long to wait for the body's terminator after its content. It is usually in the next packet.
_LINGER_SECONDS = 1.0

#: Called with a buffer and the offsets of some body data. Returns whether it consumed that data.
FastPath = Callable[[bytes, int, int], bool]


class Source(Protocol):
    """The connection that is delivering the response."""

    #: Set only while the reading task is waiting, and so has processed all earlier data.
    fast_path: FastPath | None

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def delay_acks(self) -> None: ...

    def abort(self) -> None: ...


class Response:
    """A single task reads the response. `add`, `end` and `wake` are for the connection only."""

    __slots__ = (
        "_delays_acks",
        "_error",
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
        #: 0 until the headers have arrived.
        self.status = 0
        self.raw_headers: list[tuple[bytes, bytes]] = []
        #: Whether the server has sent anything at all.
        self.has_bytes = False
        self._source: Source | None = source
        self._loop = loop
        self._pieces: list[bytes] = []
        self._unread = 0
        #: Whether a fast path has been set, which indicates a stream of many small chunks.
        self._delays_acks = False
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

    async def read_some(self, fast_path: FastPath | None = None) -> bytes:
        """The next bytes of the body, or b"" at its end. Raises HttpError once all data is read.

        While this waits, the socket's callback first offers each chunk to `fast_path`. Chunks that
        it consumes wake no task and are not returned.
        """
        while not self._pieces:
            if self._error is not None:
                raise self._error
            if self._source is None:
                return b""
            if fast_path is not None and not self._delays_acks:
                self._delays_acks = True
                self._source.delay_acks()
            self._source.fast_path = fast_path
            try:
                await self.changed()
            finally:
                if self._source is not None:
                    self._source.fast_path = None
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._unread > _MAX_UNREAD_BYTES and self._source is not None:
            self._source.resume_reading()
        self._unread = 0
        return data

    def changed(self) -> asyncio.Future[None]:
        """A future that completes when the connection next delivers data, ends or fails."""
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def linger(self) -> None:
        """The content is complete. Wait briefly for the body's end, to keep the connection."""
        if self._source is not None and self._linger is None:
            self._linger = self._loop.call_later(_LINGER_SECONDS, self._source.abort)

    def close(self) -> None:
        """Close the connection if the body has not ended. The engine then aborts the request."""
        if self._source is not None and self._linger is None:
            self._source.abort()

    # Called by the connection

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._unread += len(piece)
        if self._unread > _MAX_UNREAD_BYTES and self._source is not None:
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
