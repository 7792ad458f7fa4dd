"""Extends uvicorn's HTTP connection with the header size limit and the timeouts that it lacks."""

import asyncio
import sys
import time
from http import HTTPStatus
from typing import Any, cast

import httptools
from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from data_plane.apis.api import Errors
from data_plane.apis.errors import refusal
from data_plane.facade.cork import CORKED, Corked, Corks
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.budget import IN_FLIGHT_BYTES

MAX_HEADER_BYTES = 64 << 10
#: A route that streams a large body sets this key of its scope to the amount that it has read.
#: Each change restarts --body-timeout.
BODY_PROGRESS = "tokenplane.body_progress"
_SLICE_BYTES = MAX_HEADER_BYTES // 2
# At the connection limit, a connection that has been idle this long may be closed.
_IDLE_SECONDS = 0.5


class Connection(HttpToolsProtocol):
    """One client connection. A periodic sweep enforces timeouts, so requests set no timers."""

    # Bytes received since the headers ended or body data last arrived: that is, headers, trailers
    # and chunk size lines.
    _header_bytes = 0
    _has_advanced = False
    _idle_since = 0.0
    _head_end: int | None = None
    # What the last sweep found the connection waiting for, and since when.
    _awaited: tuple[str, int] | None = None
    _awaited_since = 0.0
    _requests = 0
    # The running request, if others are pipelined behind it. uvicorn notifies only the last request
    # of a disconnect.
    _pipeline_head: RequestResponseCycle | None = None

    def __init__(self, config: Config, state: ServerState, corks: Corks) -> None:
        super().__init__(config, state, {})
        self._corks = corks

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._corked = Corked(transport, self._corks)
        self.transport = cast(asyncio.Transport, self._corked)

    def pause_writing(self) -> None:
        self._corked.is_behind = True
        self._corked.note_unsent(self, self.transport.get_write_buffer_size() + IN_FLIGHT_BYTES)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._corked.is_behind = False
        self._corked.note_unsent(self, 0)
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        # The parser has no header size limit, so feed it the start of a request in slices.
        while len(data) > _SLICE_BYTES and self._is_between_requests():
            self._parse(data[:_SLICE_BYTES])
            data = data[_SLICE_BYTES:]
        self._parse(data)

    def on_message_begin(self) -> None:
        if self._pipeline_head is None and not self._is_between_requests():
            self._pipeline_head = self.cycle
        super().on_message_begin()
        cast(Scope, self.scope)[CORKED] = self._corked

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._has_advanced = True
        if self.scope["http_version"] == "1.0" and not self._awaits_headers():
            _send_without_chunks(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._has_advanced = True
        super().on_body(body)

    def _should_upgrade(self) -> bool:
        """Intercept every Upgrade offer, after which the parser would drop the body.

        Java's HttpClient sends such an offer by default.
        """
        return self.parser.get_method() != b"CONNECT"

    def handle_websocket_upgrade(self) -> None:
        """Record where the headers end, from the parser exception that uvicorn is handling."""
        self._head_end = cast(httptools.HttpParserUpgrade, sys.exception()).args[0]

    def _without_upgrade(self) -> bytes:
        """Start a new parser, and return the request head for it without the Upgrade header."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % each for each in self.headers if each[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # Same as uvicorn.
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))

    def close_if_idle(self, now: float) -> None:
        is_idle = self.timeout_keep_alive_task is not None
        if is_idle and now - self._idle_since > _IDLE_SECONDS:
            self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._corked.note_unsent(self, 0)
        if self._pipeline_head is not None:
            self._pipeline_head.disconnected = True
            self._pipeline_head.message_event.set()
        # After a TCP reset uvicorn leaves this timer running, which keeps the connection alive.
        if self.timeout_keep_alive_task is not None:
            self.timeout_keep_alive_task.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._requests += 1
        self._idle_since = time.monotonic()
        self._pipeline_head = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()

    def enforce(self, now: float, settings: FacadeSettings) -> None:
        """Close the connection if the client has made no progress within the relevant timeout."""
        awaited = self._waiting_for()
        if awaited is None or awaited != self._awaited:
            self._awaited, self._awaited_since = awaited, now
            return
        what = awaited[0]
        limit = getattr(settings, f"{what}_timeout")
        if now - self._awaited_since < limit:
            return
        if what == "send":
            self.transport.abort()
        elif self.scope is None or (what == "body" and self.cycle.response_started):
            self.transport.close()
        else:
            self._refuse(408, f"the request's {what} took over {limit:g} s to arrive")

    def _parse(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        self._has_advanced = False
        super().data_received(data)
        while (end := self._head_end) is not None:
            self._head_end, data = None, self._without_upgrade() + data[end:]
            super().data_received(data)
        if self._has_advanced:
            self._header_bytes = 0
        else:
            self._header_bytes += len(data)
        if self._header_bytes >= MAX_HEADER_BYTES:
            self._refuse(
                431, f"the headers or trailers are over the limit of {MAX_HEADER_BYTES} bytes"
            )

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _awaits_headers(self) -> bool:
        return self.cycle is None or self.cycle.scope is not self.scope

    def _waiting_for(self) -> tuple[str, int] | None:
        """Return the timeout that applies now, and a number that changes when there is progress."""
        if unsent := self.transport.get_write_buffer_size():
            return "send", unsent
        cycle = self.cycle
        if cycle is None or (cycle.response_complete and self._awaits_headers()):
            return "header", self._requests
        if cycle.response_complete:
            # Bytes arrived after the response: the rest of a rejected body, which is discarded.
            return ("body", self._requests) if self.timeout_keep_alive_task is None else None
        if self.pipeline or not cycle.more_body:
            return None
        return "body", self._requests + cast(Scope, cycle.scope).get(BODY_PROGRESS, 0)

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        if self._is_between_requests() or not self.cycle.response_started:
            body = Errors().error_reply(refusal(status, message)).body
            self.transport.write(
                b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b"
                % (status, HTTPStatus(status).phrase.encode(), len(body), body)
            )
        self.transport.close()


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """Disable chunked encoding for HTTP/1.0, where closing the connection ends the response."""
    send = cycle.send
    cycle.chunked_encoding = False
    del cast(Scope, cycle.scope)[CORKED]

    async def send_unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_unframed  # type: ignore[method-assign]
