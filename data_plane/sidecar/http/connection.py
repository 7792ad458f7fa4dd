"""One connection, which carries one request at a time."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import cast

import httptools

from data_plane.sidecar.http.errors import ConnectionBroke, NotHttp
from data_plane.sidecar.http.response import FastPath, Response

# vLLM describes each vector of a binary embeddings reply in one header.
MAX_HEAD_BYTES = 1 << 20
#: A larger body is written in slices of this size, yielding to the event loop after each.
SLICE_BYTES = 256 << 10


class Connection(asyncio.Protocol):
    """`on_idle` is called when the connection can be reused for another request."""

    __slots__ = (
        "_between_chunks",
        "_framing_bytes",
        "_is_writing",
        "_loop",
        "_on_idle",
        "_parser",
        "_read_paused",
        "_response",
        "_transport",
        "_write_paused",
        "fast_path",
        "idle_since",
        "is_open",
        "peer_ip",
    )

    _transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.is_open = False
        self.idle_since = 0.0
        self.peer_ip = ""
        self.fast_path: FastPath | None = None
        #: Whether the next byte begins a chunk of a chunked body.
        self._between_chunks = False
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        #: Bytes received since the last body data. httptools does not limit headers and trailers.
        self._framing_bytes = 0
        self._is_writing = self._write_paused = self._read_paused = False

    async def send(self, head: bytes, body: bytes) -> Response:
        """Write a request, and return its response, whose headers may not have arrived yet."""
        self._response = response = Response(self, self._loop)
        if not self.is_open or self._transport.is_closing():
            self._fail(ConnectionBroke())
        elif len(body) <= SLICE_BYTES:
            self._transport.writelines((head, body))
        else:
            try:
                await self._write_in_slices(head, memoryview(body), response)
            except BaseException:
                self.abort()
                raise
        return response

    async def _write_in_slices(self, head: bytes, body: memoryview, response: Response) -> None:
        """Stop early if the server responds with an error, since it may then stop reading."""
        self._is_writing = True
        self._transport.write(head)
        for start in range(0, len(body), SLICE_BYTES):
            await asyncio.sleep(0)
            while self._write_paused and not (response.is_over or response.status >= 300):
                await response.changed()
            if response.is_over or response.status >= 300 or self._transport.is_closing():
                return
            self._transport.write(body[start : start + SLICE_BYTES])
        self._is_writing = False

    def pause_reading(self) -> None:
        if self.is_open and not self._read_paused:
            self._read_paused = True
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if self.is_open and self._read_paused:
            self._read_paused = False
            self._transport.resume_reading()

    def delay_acks(self) -> None:
        """Make Linux acknowledge every second packet. An ACK costs about a tenth of a token's CPU.

        The kernel turns this off once a packet has waited 40 ms for the next. A server that uses
        Nagle's algorithm is therefore delayed at most once.
        """
        with contextlib.suppress(AttributeError, OSError):  # Not Linux, or a unix socket.
            own = self._transport.get_extra_info("socket")
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def abort(self) -> None:
        self._fail(ConnectionBroke())

    def _fail(self, error: Exception) -> None:
        response = self._detach()
        if self.is_open:
            self.is_open = False
            self._transport.abort()
        if response is not None:
            response.end(error)

    def _detach(self) -> Response | None:
        response, self._response = self._response, None
        self.fast_path, self._between_chunks, self._framing_bytes = None, False, 0
        return response

    # asyncio.Protocol callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.is_open = cast(asyncio.Transport, transport), True

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open, self._parser = False, None  # Break the reference cycle with the parser.
        if (response := self._detach()) is not None:
            response.end(None if exc is None and _ends_with_close(response) else ConnectionBroke())

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        if self._response is not None:
            self._response.wake()

    def data_received(self, data: bytes) -> None:
        fast_path = self.fast_path
        if fast_path is not None and self._between_chunks:
            # Engines write each event as one HTTP chunk. A complete chunk does not change the
            # parser's state, so the fast path can take it without the parser seeing it.
            start, end = data.find(b"\n") + 1, len(data) - 2
            if data[:start] == b"%x\r\n" % (end - start) and data[end:] == b"\r\n" and end > start:
                try:
                    if fast_path(data, start, end):
                        return
                except Exception as problem:
                    self._fail(problem)
                self.fast_path = None
        self._parse(data)

    def _parse(self, data: bytes) -> None:
        if self._response is None or self._parser is None:
            self.abort()
            return
        self._framing_bytes += len(data)
        self._between_chunks = False
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as problem:  # The fast path raised an exception.
            self._fail(cast(Exception, problem.__context__ or problem))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as problem:
            self._fail(NotHttp(f"{problem}, in {data[:100]!r}"))
        self._between_chunks &= data.endswith(b"\r\n")
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._fail(NotHttp(f"its headers are over {MAX_HEAD_BYTES} bytes"))

    # httptools callbacks

    def on_message_begin(self) -> None:
        if self._response is None:  # The server sent a second response to one request.
            self.abort()
        else:
            self._response.has_bytes = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if (response := self._response) is not None and not response.status:
            response.raw_headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (response := self._response) is None or self._parser is None:
            return
        # An interim response. The final one follows.
        if (status := self._parser.get_status_code()) < 200:
            response.raw_headers.clear()
        else:
            response.status = status
            response.wake()

    def on_body(self, piece: bytes) -> None:
        self._framing_bytes = 0
        if (response := self._response) is None:
            return
        if (fast_path := self.fast_path) is None or not fast_path(piece, 0, len(piece)):
            self.fast_path = None  # Leave the fast path, so that later data cannot overtake this.
            response.add(piece)

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_message_complete(self) -> None:
        if (response := self._response) is None or not response.status or self._parser is None:
            return
        self._detach()
        response.end()
        is_sent = not (self._is_writing or self._transport.get_write_buffer_size())
        if is_sent and self._parser.should_keep_alive():
            self.resume_reading()
            self._on_idle(self)
        else:
            self.abort()


def _ends_with_close(response: Response) -> bool:
    """Whether only the closing of the connection marks the end of the body."""
    is_chunked = "chunked" in (response.header("transfer-encoding") or "").lower()
    return bool(response.status) and not is_chunked and response.header("content-length") is None
