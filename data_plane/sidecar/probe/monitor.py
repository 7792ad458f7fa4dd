"""Keeping track of an engine's health. A busy engine with slow probes is not a dead one."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from data_plane.contract.failure import Failure
from data_plane.sidecar.upstream.client import Dormant, Upstream
from data_plane.sidecar.upstream.exchange import Unreachable
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_ENGINE_LOST, REASON_TIMEOUT

log = logging.getLogger("tokenplane.sidecar")

# An engine that is out is probed at least this often, so that it is soon back.
_RECOVERY_SECONDS = 0.5
_GLANCE_SECONDS = 0.25
# Any server answers this without a lock or a GPU, if only with 404.
_NO_SUCH_PATH = "/tokenplane-alive"


class Frozen(Failure):
    """The engine takes connections, and answers nothing at all."""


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
        self._misses = self._probes_begun = self._progress_seen = 0
        #: Whether it may be a server that answers nothing while it computes, and whether it is.
        self.may_block = self._blocks = False
        self.recovery_seconds = _RECOVERY_SECONDS
        self._due = asyncio.Event()
        self._glance: asyncio.Task[None] | None = None
        self._probing = asyncio.Lock()

    async def run(self) -> None:
        self._upstream.on_lost = self._lost
        interval = self._upstream.settings.probe_interval
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    min(interval, self.recovery_seconds) if self.trouble else interval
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
            watching = asyncio.create_task(self._watch_for_a_freeze())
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
            finally:
                watching.cancel()
            self._progress_seen = self._upstream.progress.count

    async def glance(self) -> None:
        """Wait for a probe, but only for as long as a dead engine takes to fail one."""
        if self.trouble is None:
            if self._glance is None or self._glance.done():
                self._glance = asyncio.create_task(self._look_twice())
            await asyncio.wait([self._glance], timeout=_GLANCE_SECONDS)

    async def _look_twice(self) -> None:
        """A process that is dying may still take the first probe's connection, and break it."""
        await self.look()
        if self._misses:
            await self.look()

    async def _watch_for_a_freeze(self) -> None:
        """Runs beside a probe. A health route may be slow, but when frozen every route is."""
        upstream, limit = self._upstream, self._upstream.settings.freeze_timeout
        while not self._blocks:
            await asyncio.sleep(limit / 3)
            seen = upstream.progress.count
            answers = await upstream.answers(_NO_SUCH_PATH, limit * 2 / 3)
            if not (answers or upstream.progress.count != seen or upstream.lacks_files):
                self.declare(Frozen(REASON_TIMEOUT, f"the engine has been mute for {limit:g} s"))
            elif isinstance(self.trouble, Frozen):
                self.declare(None)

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
        elif (
            self._upstream.progress.count != self._progress_seen
            or overloaded
            or self._upstream.lacks_files
        ):
            self._misses = 0
        elif failure.reason in (REASON_TIMEOUT, REASON_ENGINE_LOST):
            self._misses += 1
            is_out = self._misses >= self._upstream.settings.probe_failures
            if is_out and not isinstance(self.trouble, Frozen):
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
        self._blocks |= self.may_block and isinstance(before, Frozen) and trouble is None
        if (before and before.message) == (trouble and trouble.message):
            return
        if trouble:
            log.warning("%s is out: %r", self._upstream.address, trouble.message)
        else:
            log.info("%s is back", self._upstream.address)
        self._changed(trouble)
