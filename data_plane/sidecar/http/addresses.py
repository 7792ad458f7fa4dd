"""Caches the addresses of an upstream's host name.

A lookup is valid for ten seconds. If the next one fails or is slow, the last known addresses are
used (as in RFC 8767), since a DNS outage does not mean that the upstream is down. They are
forgotten only when DNS says that the name no longer exists and they also refuse a connection,
because they may then be given to another server.
"""

import asyncio
import copy
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from aiohappyeyeballs import AddrInfoType

#: Resolves a host and port to addresses, or raises OSError.
Resolver = Callable[[str, int], Awaitable[Sequence[AddrInfoType]]]

_TTL_SECONDS, _FAILURE_TTL_SECONDS = 10.0, 1.0
# How long after its start a lookup may delay connections that could use the last known addresses.
_SLOW_LOOKUP_SECONDS = 0.5

log = logging.getLogger("tokenplane.sidecar")


class AddressCache:
    def __init__(self, host: str, port: int, resolver: Resolver) -> None:
        self._host, self._port, self._resolver = host, port, resolver
        self._known: Sequence[AddrInfoType] = ()
        #: The IP addresses among the last known addresses.
        self.ips: set[str] = set()
        self._expires_at = self._lookup_began_at = 0.0
        self._lookup: asyncio.Task[None] | None = None
        self._problem: OSError | None = None

    async def get(self) -> Sequence[AddrInfoType]:
        """Return the addresses to connect to. Raises OSError if none is known."""
        self.refresh_if_expired()
        if self._lookup and not self._lookup.done():
            left = max(self._lookup_began_at + _SLOW_LOOKUP_SECONDS - monotonic(), 0)
            await asyncio.wait([self._lookup], timeout=left if self._known else None)
        if not self._known:
            raise copy.copy(self._problem) or OSError("the lookup was cancelled")
        return self._known

    async def get_after_failure(self) -> Sequence[AddrInfoType]:
        """Like `get`, but look the name up again, because its addresses could not be reached."""
        if not self._known:
            return ()
        self._expires_at = 0.0
        addresses = await self.get()
        # PermissionError means that the name has moved out of the networks of --allow-register.
        has_moved = isinstance(self._problem, PermissionError)
        if has_moved or (self._problem and self._problem.errno == socket.EAI_NONAME):
            self._known, self.ips = (), set()
        return addresses

    def refresh_if_expired(self) -> None:
        """Start a lookup in the background, unless one is running or the last is still valid."""
        is_expired = not self._known or monotonic() >= self._expires_at
        if is_expired and (self._lookup is None or self._lookup.done()):
            self._lookup, self._lookup_began_at = asyncio.create_task(self._look_up()), monotonic()

    def close(self) -> None:
        if self._lookup:
            self._lookup.cancel()

    async def _look_up(self) -> None:
        try:
            if not (found := await self._resolver(self._host, self._port)):
                raise socket.gaierror(socket.EAI_NONAME, "the name has no address")
        except (OSError, UnicodeError) as problem:
            if self._known and not self._problem:
                log.warning("cannot resolve %s (%s); using its last address", self._host, problem)
            self._problem = problem if isinstance(problem, OSError) else OSError(str(problem))
            self._expires_at = monotonic() + _FAILURE_TTL_SECONDS
        else:
            self._known, self.ips = found, {str(entry[4][0]) for entry in found}
            self._problem, self._expires_at = None, monotonic() + _TTL_SECONDS
