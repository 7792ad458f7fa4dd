"""Keeps one stream open to each control plane replica, reconnecting as needed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from random import Random

import grpc
from tenacity import AsyncRetrying, retry_if_exception_type

from data_plane.access.keys import Access
from data_plane.runtime.backoff import JitteredWait
from data_plane.wire.channels import open_channel, resolve, split_address

_RESOLVE_SECONDS = 2.0
_FIRST_WAIT = 0.1
# Reconnect quickly: a restarted replica routes poorly until all its engines are back.
_MAX_WAIT = 0.5

log = logging.getLogger("tokenplane.link")

# Runs one stream on a channel. It returns when an established stream ends, and raises
# ConnectionError if the stream was never established.
Session = Callable[[grpc.aio.Channel, str], Awaitable[None]]


class Replicas:
    """Periodically resolves the configured names, and runs a session with each address found."""

    def __init__(self, addresses: Sequence[str], access: Access, session: Session) -> None:
        self._hosts = {
            address: "" if address.startswith("unix:") else split_address(address)[0]
            for address in (part.strip() for each in addresses for part in each.split(","))
        }
        self._access = access
        self._session = session
        self._resolved: dict[str, list[str]] = {}
        self._connecting: set[str] = set()

    async def keep(self) -> None:
        """Run until cancelled, or until a session raises anything but ConnectionError."""
        try:
            async with asyncio.TaskGroup() as group:
                for address in self._hosts:
                    group.create_task(self._follow(address, group))
        except ExceptionGroup as problems:
            raise problems.exceptions[0] from None

    async def _follow(self, name: str, group: asyncio.TaskGroup) -> None:
        while True:
            try:
                self._resolved[name] = await resolve(name)
            except (OSError, UnicodeError) as problem:
                # Keep the last result: a DNS outage does not mean that the replicas are down.
                if name not in self._resolved:
                    log.warning("cannot resolve %s (%s); retrying", name, problem)
                self._resolved.setdefault(name, [])
            for address in set(self._resolved[name]) - self._connecting:
                self._connecting.add(address)
                group.create_task(self._keep_connected(address, self._hosts[name]))
            if self._resolved[name] == [name]:
                return  # A literal address needs no re-resolution.
            await asyncio.sleep(_RESOLVE_SECONDS)

    async def _keep_connected(self, address: str, host: str) -> None:
        """Reconnect until the address leaves DNS. A working stream is kept even after that."""
        last_problem = ""
        while True:
            async for attempt in AsyncRetrying(
                wait=JitteredWait(_FIRST_WAIT, _MAX_WAIT, Random()),
                retry=retry_if_exception_type(ConnectionError),
            ):
                if not any(address in found for found in self._resolved.values()):
                    self._connecting.remove(address)
                    return
                with attempt:
                    try:
                        async with open_channel(address, self._access, host) as channel:
                            await self._session(channel, address)
                    except ConnectionError as problem:
                        if str(problem) != last_problem:
                            log.warning("waiting for the control plane at %s: %s", address, problem)
                        last_problem = str(problem)
                        raise
            last_problem = ""
            await asyncio.sleep(_FIRST_WAIT)
