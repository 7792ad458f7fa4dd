"""Active health checking of one engine.

A refused connection or an error from the health route marks the engine unhealthy at once. Timeouts
and broken connections do so only after --probe-failures in a row. A busy engine can be slow to
answer probes, so a failed probe is ignored if the engine produced output since the previous one. An
engine that answers no route at all for --freeze-timeout is reported as `Frozen`, and the router
starts a second attempt at each of its running requests.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from data_plane.contract.failure import Failure
from data_plane.sidecar.upstream.client import Dormant, Upstream
from data_plane.sidecar.upstream.exchange import Unreachable
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_ENGINE_LOST, REASON_TIMEOUT

log = logging.getLogger("tokenplane.sidecar")

# An unhealthy engine is probed at least this often, so that its recovery is noticed quickly.
_RECOVERY_SECONDS = 0.5
_QUICK_PROBE_SECONDS = 0.25
# Any server can answer this path, with 404, without taking a lock or using the GPU.
_NO_SUCH_PATH = "/tokenplane-alive"


class Frozen(Failure):
    """The engine accepts connections, but does not respond on any route."""


class Monitor:
    """`check` raises Failure unless the engine can serve.

    `changed` is called with the cause when the engine becomes unhealthy, and with None on recovery.
    """

    def __init__(
        self,
        upstream: Upstream,
        check: Callable[[], Awaitable[None]],
        changed: Callable[[Failure | None], None],
    ) -> None:
        #: Why the engine is unhealthy, or None.
        self.failure: Failure | None = None
        #: When the latest successful probe began, by `time.monotonic`.
        self.healthy_at = -math.inf
        self._upstream = upstream
        self._check = check
        self._changed = changed
        self._failed_probes = self._probes_begun = self._progress_seen = 0
        #: Whether the server might stop responding while it computes, and whether it has been seen
        #: to. Freeze detection is then disabled.
        self.may_block = self._blocks = False
        self.recovery_seconds = _RECOVERY_SECONDS
        self._due = asyncio.Event()
        self._quick_probe: asyncio.Task[None] | None = None
        self._probing = asyncio.Lock()

    async def run(self) -> None:
        self._upstream.on_lost = self._lost
        interval = self._upstream.settings.probe_interval
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    min(interval, self.recovery_seconds) if self.failure else interval
                ):
                    await self._due.wait()
            await self.probe()
            self._due.clear()

    async def probe(self) -> None:
        """Wait for a probe that starts after this call. Concurrent callers share one probe."""
        begun = self._probes_begun
        async with self._probing:
            if self._probes_begun != begun:
                return
            self._probes_begun += 1
            began_at = time.monotonic()
            watching = asyncio.create_task(self._watch_for_a_freeze())
            try:
                await self._check()
            except Failure as failure:
                self._on_probe_failure(failure)
            except Exception as problem:  # No reply from an engine may crash the process.
                log.debug("a probe of %s failed", self._upstream.address, exc_info=True)
                why = f"the engine's reply to a probe cannot be parsed: {problem!r}"
                self.set_failure(Failure(REASON_ENGINE_FAILED, why))
            else:
                self._failed_probes, self.healthy_at = 0, began_at
                self.set_failure(None)
            finally:
                watching.cancel()
            self._progress_seen = self._upstream.progress.count

    async def probe_briefly(self) -> None:
        """Probe the engine, but wait only as long as a dead engine takes to fail the probe."""
        if self.failure is None:
            if self._quick_probe is None or self._quick_probe.done():
                self._quick_probe = asyncio.create_task(self._probe_twice())
            await asyncio.wait([self._quick_probe], timeout=_QUICK_PROBE_SECONDS)

    async def _probe_twice(self) -> None:
        """A dying process may accept the first probe's connection and then reset it."""
        await self.probe()
        if self._failed_probes:
            await self.probe()

    async def _watch_for_a_freeze(self) -> None:
        """Runs during a probe, to tell a slow health route from an engine that is frozen."""
        upstream, limit = self._upstream, self._upstream.settings.freeze_timeout
        while not self._blocks:
            await asyncio.sleep(limit / 3)
            seen = upstream.progress.count
            answers = await upstream.answers(_NO_SUCH_PATH, limit * 2 / 3)
            if not (answers or upstream.progress.count != seen or upstream.is_out_of_files):
                self.set_failure(
                    Frozen(REASON_TIMEOUT, f"the engine has not responded for {limit:g} s")
                )
            elif isinstance(self.failure, Frozen):
                self.set_failure(None)

    @contextlib.asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """Prevent probes during the block.

        A probe may generate a token, and an engine that is generating cannot free its weights or
        cache.
        """
        async with self._probing:
            yield

    def _on_probe_failure(self, failure: Failure) -> None:
        overloaded = failure.http is not None and failure.http.status == 429
        if isinstance(failure, Unreachable | Dormant):
            self.set_failure(failure)
        elif (
            self._upstream.progress.count != self._progress_seen
            or overloaded
            or self._upstream.is_out_of_files
        ):
            self._failed_probes = 0
        elif failure.reason in (REASON_TIMEOUT, REASON_ENGINE_LOST):
            self._failed_probes += 1
            is_unhealthy = self._failed_probes >= self._upstream.settings.probe_failures
            if is_unhealthy and not isinstance(self.failure, Frozen):
                self.set_failure(failure)
        else:
            self.set_failure(failure)

    def _lost(self, failure: Failure) -> None:
        """A refused connection marks the engine unhealthy at once. A reset triggers a probe."""
        if isinstance(failure, Unreachable):
            self.set_failure(failure)
        self._due.set()

    def set_failure(self, failure: Failure | None) -> None:
        """Set the health state. None means healthy."""
        before, self.failure = self.failure, failure
        self._blocks |= self.may_block and isinstance(before, Frozen) and failure is None
        if (before and before.message) == (failure and failure.message):
            return
        if failure:
            log.warning("%s is unhealthy: %r", self._upstream.address, failure.message)
        else:
            log.info("%s is healthy again", self._upstream.address)
        self._changed(failure)
