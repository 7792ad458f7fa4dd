"""The engine's load, and the limit that follows from a queue inside it."""

import asyncio
import time
from collections.abc import Callable

from data_plane.contract.failure import Failure
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.probe.saturation import LOOK_SECONDS, Saturation
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import Load


class LoadWatch:
    """`needs_a_limit` says whether the engine works, and has no capacity that would bound it."""

    def __init__(self, reader: LoadReader, needs_a_limit: Callable[[], bool]) -> None:
        #: The sidecar keeps its running attempts here.
        self.attempts: set[Attempt] = set()
        self._needs_a_limit = needs_a_limit
        self._saturation = Saturation()
        self._latest = Load()
        self._report: Callable[[Load], None] = lambda load: None
        self.set_reader(reader)

    def set_reader(self, reader: LoadReader) -> None:
        self._reader, self._has_metrics = reader, True

    async def run(self, report: Callable[[Load], None]) -> None:
        """Between the probes, it looks often while there may be a queue."""
        self._report = report
        report(self._latest)
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if self._needs_a_limit() and self._saturation.may_have_changed(len(self.attempts)):
                await self.look()

    async def look(self) -> None:
        saturation, counts_itself = self._saturation, self._reader.is_silent_while_queued
        load = await self._read()
        # A limit must not outlast the gauges that it came from.
        if load is None and not (saturation.limit or counts_itself):
            return
        seen = self._latest = load or Load()
        if counts_itself:
            waiting = sum(each.request.stream and not each.answered for each in self.attempts)
            seen = Load(running=len(self.attempts) - waiting, waiting=waiting)
        saturation.note(seen, len(self.attempts) if self._needs_a_limit() else 0, time.monotonic())
        self._latest.saturated_at = saturation.limit
        self._report(self._latest)

    async def _read(self) -> Load | None:
        try:
            return await self._reader.read() if self._has_metrics else None
        except Failure as failure:
            self._has_metrics = failure.reason != REASON_UNSUPPORTED
            return None
