"""Requests to one server, over a pool of connections that has no cap."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping

from data_plane.sidecar.http.connection import Connection
from data_plane.sidecar.http.dialer import Dialer
from data_plane.sidecar.http.errors import ConnectionBroke
from data_plane.sidecar.http.response import Response

# Below the five seconds after which uvicorn and llama-server close an idle connection.
KEEPALIVE_SECONDS = 4.0
# A pooled connection that breaks later than this was open when the request went out.
STALE_SECONDS = 2.0


class Client:
    """`headers` go with every request, unless it has its own under the same name."""

    def __init__(self, dialer: Dialer, headers: Mapping[str, str]) -> None:
        self._dialer = dialer
        self._base_path = dialer.url.raw_path.rstrip("/")
        self._headers = {"Host": dialer.url.raw_authority, **headers}
        #: The most recently used last.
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
        """A response whose head has come. The caller must close it. Raises HttpError.

        A server may close an idle connection just as it is taken. The request is then sent once
        more, on a new one. A request that must never arrive twice is not `pooled`.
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
        await self._dialer.dial(connection)
        return await _with_head(await connection.send(head, body))

    def close(self) -> None:
        """Close the idle connections, and each other one when its response has ended."""
        self._closed = True
        if self._expiry is not None:
            self._expiry.cancel()
        while self._idle:
            self._idle.pop().abort()

    def _head(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] | None
    ) -> bytes:
        lines = [f"{method} {self._base_path}{path} HTTP/1.1"]
        lines += map(": ".join, {**self._headers, **(headers or {})}.items())
        if body is not None:
            lines.append(f"Content-Length: {len(body)}")
        if " " in path or not "".join(lines).isprintable():
            raise ValueError("a request's path or header has a character that HTTP forbids")
        return "\r\n".join([*lines, "", ""]).encode()

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_open and time.monotonic() - connection.idle_since < KEEPALIVE_SECONDS:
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


async def _with_head(response: Response) -> Response:
    try:
        await response.head()
    except BaseException:
        response.close()
        raise
    return response
