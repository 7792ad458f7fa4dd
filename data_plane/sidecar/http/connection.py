"""One connection, which carries one request at a time."""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

from data_plane.sidecar.http.errors import ConnectionBroke, NotHttp
from data_plane.sidecar.http.response import Response

# vLLM describes each vector of a binary embeddings reply in one header.
MOST_HEAD_BYTES = 1 << 20
#: A larger body is written in slices of this size, with a turn of the event loop after each.
SLICE_BYTES = 256 << 10


class Connection(asyncio.Protocol):
    """`on_idle` is called when it could take another request."""

    _transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.is_open = False
        self.idle_since = 0.0
        self._on_idle = on_idle
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        #: The bytes since the last piece of a body. The parser has no limit on heads and trailers.
        self._framing_bytes = 0
        self._is_writing = self._write_paused = self._read_paused = False

    async def send(self, head: bytes, body: bytes) -> Response:
        """Write a request. The response may have nothing in it yet."""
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
        """A server may refuse a request before it has read it, and then read no more."""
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

    def abort(self) -> None:
        self._fail(ConnectionBroke())

    def _fail(self, error: Exception) -> None:
        response, self._response = self._response, None
        if self.is_open:
            self.is_open = False
            self._transport.abort()
        if response is not None:
            response.end(error)

    # From the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.is_open = cast(asyncio.Transport, transport), True

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open, self._parser = False, None  # The parser holds this object in a cycle.
        response, self._response = self._response, None
        if response is not None:
            response.end(None if exc is None and _ends_with_close(response) else ConnectionBroke())

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        if self._response is not None:
            self._response.wake()

    def data_received(self, data: bytes) -> None:
        if self._response is None or self._parser is None:
            self.abort()
            return
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as problem:  # A shortcut has raised.
            self._fail(cast(Exception, problem.__context__ or problem))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as problem:
            self._fail(NotHttp(f"{problem}, in {data[:100]!r}"))
        if self._framing_bytes > MOST_HEAD_BYTES:
            self._fail(NotHttp(f"its headers are over {MOST_HEAD_BYTES} bytes"))

    # From the parser

    def on_message_begin(self) -> None:
        if self._response is None:  # The server has answered twice.
            self.abort()
        else:
            self._response.has_bytes = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if (response := self._response) is not None and not response.status:
            response.raw_headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (response := self._response) is None or self._parser is None:
            return
        if (status := self._parser.get_status_code()) < 200:  # The real response is still to come.
            response.raw_headers.clear()
        else:
            response.status = status
            response.wake()

    def on_body(self, piece: bytes) -> None:
        self._framing_bytes = 0
        if (response := self._response) is None:
            return
        if (shortcut := response.shortcut) is None or not shortcut(piece):
            response.add(piece)

    def on_message_complete(self) -> None:
        if (response := self._response) is None or not response.status or self._parser is None:
            return
        self._response, self._framing_bytes = None, 0
        response.end()
        is_sent = not (self._is_writing or self._transport.get_write_buffer_size())
        if is_sent and self._parser.should_keep_alive():
            self.resume_reading()
            self._on_idle(self)
        else:
            self.abort()


def _ends_with_close(response: Response) -> bool:
    """Whether its head has given no other way to tell where the body ends."""
    is_chunked = "chunked" in (response.header("transfer-encoding") or "").lower()
    return bool(response.status) and not is_chunked and response.header("content-length") is None
