"""Opening connections to one server: over TCP, with or without TLS, or over a unix socket."""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Sequence

from aiohappyeyeballs import AddrInfoType, start_connection
from yarl import URL

from data_plane.runtime.files import is_out_of_files
from data_plane.sidecar.http.addresses import AddressCache
from data_plane.sidecar.http.addresses import Resolver as Resolver
from data_plane.sidecar.http.connection import Connection
from data_plane.sidecar.http.errors import ConnectFailed, ConnectTimeout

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
        self._addresses = AddressCache(url.raw_host or "", url.port or 0, resolver)
        self._lacked_files_at = -_FILE_SHORTAGE_SECONDS

    @property
    def is_out_of_files(self) -> bool:
        return time.monotonic() - self._lacked_files_at < _FILE_SHORTAGE_SECONDS

    async def connect(self, connection: Connection) -> None:
        """Raises HttpError. Waits and retries while this process is out of file descriptors."""
        while True:
            try:
                return await self._connect(connection)
            except TimeoutError:
                raise ConnectTimeout from None
            except (OSError, UnicodeError) as problem:
                if not is_out_of_files(problem):
                    where = self._socket_path or self.url.authority
                    raise ConnectFailed(f"{where}: {problem}") from None
            self._lacked_files_at = time.monotonic()
            await asyncio.sleep(_RETRY_SECONDS)

    def is_current(self, connection: Connection) -> bool:
        """Whether a pooled connection's address is still one of the host name's."""
        if not connection.peer_ip:
            return True
        self._addresses.refresh_if_expired()
        return connection.peer_ip in self._addresses.ips

    def close(self) -> None:
        self._addresses.close()

    async def _connect(self, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        if self._socket_path:
            async with asyncio.timeout(self._timeout):
                await loop.create_unix_connection(lambda: connection, self._socket_path)
            return
        connected, host = await self._open_socket(), self.url.raw_host or ""
        with contextlib.suppress(OSError):  # The server may already have reset the connection.
            if (peer_ip := connected.getpeername()[0]) in self._addresses.ips:  # Not for 0.0.0.0.
                connection.peer_ip = peer_ip
        async with asyncio.timeout(self._timeout):
            await loop.create_connection(
                lambda: connection,
                sock=connected,
                ssl=self._tls,
                server_hostname=host.rstrip(".") if self._tls else None,
            )

    async def _open_socket(self) -> socket.socket:
        """Connect to the cached addresses, or if that fails, to those that the name has now."""
        async with asyncio.timeout(self._timeout):
            tried = await self._addresses.get()
        try:
            return await self._open_socket_to(tried)
        except OSError:
            current = await self._addresses.get_after_failure()
            if not (untried := [address for address in current if address not in tried]):
                raise
        return await self._open_socket_to(untried)

    async def _open_socket_to(self, addresses: Sequence[AddrInfoType]) -> socket.socket:
        async with asyncio.timeout(self._timeout):
            opened = await start_connection(addresses, happy_eyeballs_delay=_HAPPY_EYEBALLS_SECONDS)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return opened
