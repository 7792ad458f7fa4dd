"""Sends the heartbeats that carry an engine's state changes to one replica."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from data_plane.contract import other_attempts
from data_plane.wire.steps import StepOutbox
from tokenplane.v1.engine_pb2 import AttachRequest, CacheChanges, Elsewhere, Heartbeat, OtherAttempt

# Cache and load changes are batched for this long. Steps never wait for them.
_BATCH_SECONDS = 0.05
_HASHES_PER_FRAME = 16_384


class HeartbeatSender:
    """Sends one link's heartbeats: shortly after each change, and at least once per interval."""

    def __init__(self, outbox: StepOutbox, elsewhere: Callable[[], Elsewhere]) -> None:
        self.pending = Heartbeat()
        # Per rank, the hashes that changed: True if stored, False if evicted.
        self.cache: defaultdict[int, dict[int, bool]] = defaultdict(dict)
        # Set after the welcome, once the replica has been sent the attempt history.
        self.is_caught_up = False
        self._interval = 0.0
        self._outbox = outbox
        self._elsewhere = elsewhere
        self._reported_elsewhere = Elsewhere()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        # The delay with which the next heartbeat was scheduled.
        self._delay = 0.0

    def start(self, interval: float) -> None:
        """Start sending, after the welcome. An earlier write could hide a rejection's status."""
        self._interval = max(interval, _BATCH_SECONDS / 5)
        self.beat()

    def beat(self) -> None:
        if not self._interval:
            return
        frame = AttachRequest()
        beat = frame.heartbeat
        beat.SetInParent()
        beat.MergeFrom(self.pending)
        self.pending = Heartbeat()
        if (elsewhere := self._elsewhere()) != self._reported_elsewhere:
            beat.elsewhere.CopyFrom(elsewhere)
            beat.elsewhere.SetInParent()
            self._reported_elsewhere = elsewhere
        batches = list(self._cache_batches())
        self.cache.clear()
        if batches:
            beat.cache.MergeFrom(batches[0])
        self._outbox.control(frame)
        for batch in batches[1:]:
            self._outbox.control(AttachRequest(heartbeat=Heartbeat(cache=batch)))
        self._schedule(self._interval)

    def beat_soon(self, delay: float = _BATCH_SECONDS) -> None:
        if self._interval and delay < self._delay:
            self._schedule(delay)

    def report_attempt(self, event: OtherAttempt) -> None:
        self.pending.other_attempts.append(event)
        self.beat_soon(other_attempts.GATHER_SECONDS)

    def stop(self) -> None:
        self._interval = 0.0
        if self._timer:
            self._timer.cancel()

    def _cache_batches(self) -> Iterator[CacheChanges]:
        for rank, changed in self.cache.items():
            changes = iter(changed.items())
            while batch := list(islice(changes, _HASHES_PER_FRAME)):
                yield CacheChanges(
                    rank=rank,
                    stored=[each for each, is_stored in batch if is_stored],
                    evicted=[each for each, is_stored in batch if not is_stored],
                )

    def _schedule(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._delay = delay
        self._timer = self._loop.call_later(delay, self.beat)
