"""Keeping track of an engine's health. A busy engine with slow probes is not a dead one."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from data_plane.contract.failure import Failure
from data_plane.sidecar.exchange import Unreachable
from data_plane.sidecar.upstream import Dormant, Upstream
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_ENGINE_LOST, REASON_TIMEOUT

log = logging.getLogger("tokenplane.sidecar")

# An engine that is out is probed at least this often, so that it is soon back.
_RECOVERY_SECONDS = 0.5


class Monitor:
    """`probe` raises Failure unless the engine can work. `changed` is told why, or None."""

    def __init__(
        self,
        upstream: Upstream,
        probe: Callable[[], Awaitable[None]],
        changed: Callable[[Failure | None], None],
    ) -> None:
        self.trouble: Failure | None = None
        self._upstream = upstream
        self._probe = probe
        self._changed = changed
        self._misses = self._probes_begun = 0
        self._due = asyncio.Event()
        self._probing = asyncio.Lock()

    async def run(self) -> None:
        self._upstream.on_lost = self._lost
        interval = self._upstream.settings.probe_interval
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    min(interval, _RECOVERY_SECONDS) if self.trouble else interval
                ):
                    await self._due.wait()
            await self.look()
            self._due.clear()

    async def look(self) -> None:
        """Return when a probe that began after this call has ended. Callers share that probe."""
        begun = self._probes_begun
        async with self._probing:
            if self._probes_begun != begun:
                return
            self._probes_begun += 1
            try:
                await self._probe()
            except Failure as failure:
                self._judge(failure)
            except Exception as problem:  # Whatever an engine says must not end the process.
                log.debug("a probe of %s failed", self._upstream.address, exc_info=True)
                why = f"the engine's description of itself cannot be read: {problem!r}"
                self.declare(Failure(REASON_ENGINE_FAILED, why))
            else:
                self._misses = 0
                self.declare(None)
            self._upstream.progress.forget()

    @contextlib.asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """No probe runs inside the block.

        A probe may generate a token, and an engine that generates keeps its weights and its cache.
        """
        async with self._probing:
            yield

    def _judge(self, failure: Failure) -> None:
        overloaded = failure.http is not None and failure.http.status == 429
        if isinstance(failure, Unreachable | Dormant):
            self.declare(failure)
        elif self._upstream.progress.made or overloaded:
            self._misses = 0
        elif failure.reason in (REASON_TIMEOUT, REASON_ENGINE_LOST):
            self._misses += 1
            if self._misses >= self._upstream.settings.probe_failures:
                self.declare(failure)
        else:
            self.declare(failure)

    def _lost(self, failure: Failure) -> None:
        """A refused connection needs no probe to count. A broken one gets a look at once."""
        if isinstance(failure, Unreachable):
            self.declare(failure)
        self._due.set()

    def declare(self, trouble: Failure | None) -> None:
        before, self.trouble = self.trouble, trouble
        if (before and before.message) == (trouble and trouble.message):
            return
        if trouble:
            log.warning("%s is out: %r", self._upstream.address, trouble.message)
        else:
            log.info("%s is back", self._upstream.address)
        self._changed(trouble)
