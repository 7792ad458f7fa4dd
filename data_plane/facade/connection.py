"""uvicorn's HTTP connection, with the limits on size and time that it lacks."""

import asyncio
from http import HTTPStatus
from typing import cast

from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from data_plane.apis.api import Errors
from data_plane.apis.errors import refusal
from data_plane.facade.cork import CORKED, Corked, Corks
from data_plane.facade.settings import FacadeSettings

MAX_HEADER_BYTES = 64 << 10
_PIECE = MAX_HEADER_BYTES // 2
# Java's HttpClient sends this by default, and the parser would drop the body that follows it.
_OFFER_OF_HTTP2 = b"\r\nUpgrade: h2c\r\n"
_USUAL_HEAD = 2048


class Connection(HttpToolsProtocol):
    """The time limits are kept by one sweep over all connections, so a request sets no timer."""

    _header_bytes = 0
    # What the last sweep saw the client owe, and since when.
    _owed: tuple[str, int] | None = None
    _owed_since = 0.0
    _requests = 0
    # The running request, if others are pipelined behind it. uvicorn tells only the last of them
    # that the client has left.
    _overtaken: RequestResponseCycle | None = None

    def __init__(self, config: Config, state: ServerState, corks: Corks) -> None:
        super().__init__(config, state, {})
        self._corks = corks

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._corked = Corked(transport, self._corks)
        self.transport = cast(asyncio.Transport, self._corked)

    def pause_writing(self) -> None:
        self._corked.is_behind = True
        super().pause_writing()

    def resume_writing(self) -> None:
        self._corked.is_behind = False
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._is_between_requests() and data.find(_OFFER_OF_HTTP2, 0, _USUAL_HEAD) >= 0:
            data = data.replace(_OFFER_OF_HTTP2, b"\r\n", 1)
        # The parser has no limit of its own, so it gets the start of a request piece by piece.
        while len(data) > _PIECE and self._is_between_requests():
            self._parse(data[:_PIECE])
            data = data[_PIECE:]
        self._parse(data)

    def on_message_begin(self) -> None:
        if self._overtaken is None and not self._is_between_requests():
            self._overtaken = self.cycle
        super().on_message_begin()
        cast(Scope, self.scope)[CORKED] = self._corked

    def connection_lost(self, exc: Exception | None) -> None:
        if self._overtaken is not None:
            self._overtaken.disconnected = True
            self._overtaken.message_event.set()
        # After a reset uvicorn leaves this timer running, which keeps the connection in memory.
        if self.timeout_keep_alive_task is not None:
            self.timeout_keep_alive_task.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._requests += 1
        self._overtaken = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()

    def enforce(self, now: float, settings: FacadeSettings) -> None:
        """End the connection if its client has owed the same thing for too long."""
        owed = self._what_is_owed()
        if owed is None or owed != self._owed:
            self._owed, self._owed_since = owed, now
            return
        what = owed[0]
        limit = getattr(settings, f"{what}_timeout")
        if now - self._owed_since < limit:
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
        super().data_received(data)
        if not self._awaits_headers():
            self._header_bytes = 0
            return
        self._header_bytes += min(len(data), _PIECE)  # More would be the body of a request before.
        if self._header_bytes >= MAX_HEADER_BYTES:
            self._refuse(431, f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _awaits_headers(self) -> bool:
        return self.cycle is None or self.cycle.scope is not self.scope

    def _what_is_owed(self) -> tuple[str, int] | None:
        """The name of a time limit, and a number that changes when the client makes progress."""
        if unsent := self.transport.get_write_buffer_size():
            return "send", unsent
        cycle = self.cycle
        if cycle is None or (cycle.response_complete and self._awaits_headers()):
            return "header", self._requests
        if cycle.response_complete:
            # Bytes came after the reply: the rest of a refused body, which is thrown away.
            return ("body", self._requests) if self.timeout_keep_alive_task is None else None
        return ("body", self._requests) if cycle.more_body and not self.pipeline else None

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
