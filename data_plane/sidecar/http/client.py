"""Requests to one server, over an unbounded pool of keep-alive connections."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping

from data_plane.sidecar.http.connection import Connection
from data_plane.sidecar.http.connector import Connector
from data_plane.sidecar.http.errors import ConnectionBroke
from data_plane.sidecar.http.response import Response

# Below the five seconds after which uvicorn and llama-server close an idle connection.
KEEPALIVE_SECONDS = 4.0
# If a pooled connection breaks later than this, the server may have received the request.
STALE_SECONDS = 2.0


class Client:
    """`headers` are sent with every request. A request's own headers override them."""

    def __init__(self, connector: Connector, headers: Mapping[str, str]) -> None:
        self.connector = connector
        self._base_path = connector.url.raw_path.rstrip("/")
        self._headers = {"Host": connector.url.raw_authority, **headers}
        self._default_lines = _lines(self._headers)
        #: Idle connections, the most recently used last.
        self._idle: deque[Connection] = deque()
        self._expiry: asyncio.TimerHandle | None = None
        self._closed = False

    async def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        pooled: bool = True,
        on_resend: Callable[[], None] | None = None,
    ) -> Response:
        """Send a request, and return once the response headers have arrived. Raises HttpError.

        The caller must close the response. A server may close an idle connection just as it is
        reused, and the request is then sent again on a new one. Pass `pooled=False` for a request
        that must never arrive twice.
        """
        head, body = self._head(method, path, body, headers), body or b""
        if pooled and (connection := self._take_idle()):
            began, response = time.monotonic(), await connection.send(head, body)
            try:
                return await _with_head(response)
            except ConnectionBroke:
                if response.has_bytes or time.monotonic() - began > STALE_SECONDS:
                    raise
            if on_resend is not None:
                on_resend()
        connection = Connection(self._keep if pooled else Connection.abort)
        await self.connector.connect(connection)
        return await _with_head(await connection.send(head, body))

    def close(self) -> None:
        """Close idle connections now, and active ones when their responses end."""
        self._closed = True
        self.connector.close()
        if self._expiry is not None:
            self._expiry.cancel()
        while self._idle:
            self._idle.pop().abort()

    def _head(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] | None
    ) -> bytes:
        if " " in path or not path.isprintable():
            raise ValueError("a request's path has a character that HTTP forbids")
        if not headers or self._headers.keys().isdisjoint(headers):
            lines = self._default_lines + _lines(headers or {})
        else:
            lines = _lines({**self._headers, **headers})
        length = "" if body is None else f"Content-Length: {len(body)}\r\n"
        return f"{method} {self._base_path}{path} HTTP/1.1\r\n{lines}{length}\r\n".encode()

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            is_fresh = time.monotonic() - connection.idle_since < KEEPALIVE_SECONDS
            if connection.is_open and is_fresh and self.connector.is_current(connection):
                return connection
            connection.abort()
        return None

    def _keep(self, connection: Connection) -> None:
        if self._closed:
            connection.abort()
            return
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if self._expiry is None:
            self._expire_later()

    def _expire_later(self) -> None:
        self._expiry = asyncio.get_running_loop().call_later(KEEPALIVE_SECONDS / 4, self._expire)

    def _expire(self) -> None:
        self._expiry, oldest = None, time.monotonic() - KEEPALIVE_SECONDS
        while self._idle and self._idle[0].idle_since <= oldest:
            self._idle.popleft().abort()
        if self._idle:
            self._expire_later()


def _lines(headers: Mapping[str, str]) -> str:
    lines = ""
    for name, value in headers.items():
        if not (name.isprintable() and value.isprintable()):
            raise ValueError(f"the header {name!r} has a character that HTTP forbids")
        lines += f"{name}: {value}\r\n"
    return lines


async def _with_head(response: Response) -> Response:
    try:
        await response.head()
    except BaseException:
        response.close()
        raise
    return response
