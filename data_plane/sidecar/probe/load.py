"""Polls an engine's load and reports it to the router, with the limit from `saturation.py`."""

import asyncio
import time
from collections.abc import Callable

from data_plane.contract.failure import Failure
from data_plane.contract.load import has_advanced
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.probe.saturation import POLL_SECONDS, Saturation
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import Load
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND


class LoadWatch:
    """`needs_a_limit` returns whether the engine is healthy and has no known capacity."""

    def __init__(self, reader: LoadReader, needs_a_limit: Callable[[], bool]) -> None:
        #: The running attempts. The sidecar adds and removes them.
        self.attempts: set[Attempt] = set()
        self._needs_a_limit = needs_a_limit
        self._saturation = Saturation()
        self._latest = Load()
        self._polled_at = time.monotonic()
        self._report: Callable[[Load], None] = lambda load: None
        self.set_reader(reader)

    def set_reader(self, reader: LoadReader) -> None:
        self._reader, self._has_metrics = reader, True

    async def run(self, report: Callable[[Load], None]) -> None:
        """Poll more often than the health probes do, for as long as the engine may have a queue."""
        self._report = report
        report(self._latest)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            running = len(self.attempts)
            may_queue = self._needs_a_limit() and (
                self._saturation.may_have_changed(running) or self._has_background_work()
            )
            if may_queue or (running and self._is_overdue()):
                await self.poll()

    def _has_background_work(self) -> bool:
        """The router must then learn of the first request that waits, since it can free a slot."""
        return any(each.request.priority == PRIORITY_BACKGROUND for each in self.attempts)

    def _is_overdue(self) -> bool:
        """A probe reads the load after its health check, which a long prefill can block."""
        interval = self._reader.upstream.settings.probe_interval
        return time.monotonic() - self._polled_at > interval

    async def poll(self) -> None:
        saturation, uses_own_count = self._saturation, self._reader.is_silent_while_queued
        self._polled_at = time.monotonic()
        load = await self._read()
        if load is not None and has_advanced(self._latest, load):
            self._reader.upstream.progress.note()
        # If a limit is set, go on even without gauges, so that the limit is lifted.
        if load is None and not (saturation.limit or uses_own_count):
            return
        measured = self._latest = load or Load()
        if uses_own_count:
            waiting = sum(each.request.stream and not each.answered for each in self.attempts)
            measured = Load(running=len(self.attempts) - waiting, waiting=waiting)
        saturation.note(
            measured, len(self.attempts) if self._needs_a_limit() else 0, time.monotonic()
        )
        self._latest.saturated_at = saturation.limit
        self._report(self._latest)

    async def _read(self) -> Load | None:
        try:
            return await self._reader.read() if self._has_metrics else None
        except Failure as failure:
            self._has_metrics = failure.reason != REASON_UNSUPPORTED
            return None
