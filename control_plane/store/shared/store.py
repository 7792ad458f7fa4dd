"""Keeps a replica synchronized with the shared store, and reconnects after an outage.

No inference request fails because the store is down.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable

from control_plane.fleet.processes import Processes
from control_plane.store.memory import MemoryStore
from control_plane.store.shared.connection import STORE_ERRORS, TIMEOUT_SECONDS, Connection
from control_plane.store.shared.limits import SharedLimits
from control_plane.store.shared.responses import SharedResponses
from control_plane.store.shared.usage import SharedUsage
from control_plane.store.tombstones import Tombstones
from control_plane.teams.quotas import Quotas
from data_plane.runtime.race import first_to_end
from tokenplane.v1.usage_pb2 import TeamUsage

_FLUSH_SECONDS, _RECONNECT_SECONDS = 1.0, 0.5
_FLUSHES_PER_READ = 30

log = logging.getLogger("tokenplane.store")


class SharedStore:
    def __init__(
        self,
        url: str,
        replica: str,
        quotas: Quotas,
        processes: Processes,
        memory: MemoryStore,
        tombstones: Tombstones,
        max_age: Callable[[], float],
    ) -> None:
        """Raises StartupError if `url` is invalid."""
        self._connection = connection = Connection(url)
        self.responses = SharedResponses(connection, memory, tombstones, max_age)
        self._limits = SharedLimits(connection, quotas, processes)
        self._usage = SharedUsage(connection, quotas.book, replica)
        self._has_tried = asyncio.Event()

    @property
    def error(self) -> str:
        return self._connection.error

    async def start(self) -> None:
        """Wait for the first connection attempt, so that a restart does not reset daily limits."""
        self._task = asyncio.create_task(self._run())
        await self._has_tried.wait()

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        with contextlib.suppress(*STORE_ERRORS):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._flush()
        if self._usage.dirty:
            log.warning("the store is down, so this replica's latest usage is lost")
        await self._connection.client.aclose()

    async def usage(self, days: range) -> list[TeamUsage] | None:
        """The usage rows of all replicas, or None while the store is down."""
        with contextlib.suppress(*STORE_ERRORS):
            return None if self.error else await self._usage.rows(days)
        return None

    async def _run(self) -> None:
        while True:
            try:
                await self._session()
            except STORE_ERRORS as problem:
                self._connection.mark_down(problem)
            self._has_tried.set()
            self._limits.forget()
            with contextlib.suppress(*STORE_ERRORS):
                await self._connection.client.connection_pool.disconnect()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _session(self) -> None:
        connection = self._connection
        # The store may have come back from an older snapshot.
        await connection.check_format()
        await self.responses.restore_tombstones()
        self._usage.mark_all_dirty()
        await self._flush()
        await self._usage.load_today()
        async with connection.client.pubsub() as subscription:
            await subscription.subscribe(connection.channel)
            await subscription.get_message(timeout=TIMEOUT_SECONDS)  # The subscribe reply.
            connection.mark_up()
            self._has_tried.set()
            limits = self._limits
            await first_to_end(
                limits.listen(subscription), limits.publish(), self._flush_periodically()
            )

    async def _flush_periodically(self) -> None:
        for number in itertools.count(1):
            await asyncio.sleep(_FLUSH_SECONDS)
            await self._flush()
            if number % _FLUSHES_PER_READ == 0:
                await self._usage.load_today()

    async def _flush(self) -> None:
        if await self._connection.check_format():
            self._usage.mark_all_dirty()
        await self._usage.flush()
        await self.responses.flush()
