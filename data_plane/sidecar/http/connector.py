"""Opening connections to one server: over TCP, with or without TLS, or over a unix socket."""

import asyncio
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence

from aiohappyeyeballs import AddrInfoType, start_connection
from yarl import URL

from data_plane.runtime.files import is_out_of_files
from data_plane.sidecar.http.connection import Connection
from data_plane.sidecar.http.errors import ConnectFailed, ConnectTimeout

#: Resolves a host and port to addresses, or raises OSError.
Resolver = Callable[[str, int], Awaitable[Sequence[AddrInfoType]]]

_DNS_SECONDS = 10.0
_RETRY_SECONDS, _FILE_SHORTAGE_SECONDS = 0.05, 10.0
# The Happy Eyeballs delay (RFC 8305) before a name's next address is tried in parallel.
_HAPPY_EYEBALLS_SECONDS = 0.25


async def resolve(host: str, port: int) -> Sequence[AddrInfoType]:
    return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)


class Connector:
    def __init__(
        self,
        url: URL,
        timeout: float,
        socket_path: str = "",
        tls: ssl.SSLContext | None = None,
        resolver: Resolver = resolve,
    ) -> None:
        self.url = url
        self._timeout, self._socket_path, self._tls = timeout, socket_path, tls
        self._resolver = resolver
        self._addresses: Sequence[AddrInfoType] = ()
        self._resolve_at = 0.0
        self._lacked_files_at = -_FILE_SHORTAGE_SECONDS

    @property
    def is_out_of_files(self) -> bool:
        return time.monotonic() - self._lacked_files_at < _FILE_SHORTAGE_SECONDS

    async def connect(self, connection: Connection) -> None:
        """Raises HttpError. Waits and retries while this process is out of file descriptors."""
        while True:
            try:
                async with asyncio.timeout(self._timeout):
                    return await self._connect(connection)
            except TimeoutError:
                raise ConnectTimeout from None
            except (OSError, UnicodeError) as problem:
                if not is_out_of_files(problem):
                    self._resolve_at, where = 0.0, self._socket_path or self.url.authority
                    raise ConnectFailed(f"{where}: {problem}") from None
            self._lacked_files_at = time.monotonic()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self, connection: Connection) -> None:
        if self._socket_path:
            loop = asyncio.get_running_loop()
            await loop.create_unix_connection(lambda: connection, self._socket_path)
        else:
            await self._connect_tcp(connection)

    async def _connect_tcp(self, connection: Connection) -> None:
        host = self.url.raw_host or ""
        if time.monotonic() >= self._resolve_at:
            self._addresses = await self._resolver(host, self.url.port or 0)
            self._resolve_at = time.monotonic() + _DNS_SECONDS
        connected = await start_connection(
            self._addresses, happy_eyeballs_delay=_HAPPY_EYEBALLS_SECONDS
        )
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().create_connection(
            lambda: connection,
            sock=connected,
            ssl=self._tls,
            server_hostname=host.rstrip(".") if self._tls else None,
        )
