"""The heartbeats that tell one replica of the engine's state."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from data_plane.contract import other_attempts
from data_plane.wire.steps import StepOutbox
from tokenplane.v1.engine_pb2 import AttachRequest, CacheChanges, Elsewhere, Heartbeat, OtherAttempt

# Cache changes and load are gathered for this long. Steps never wait for them.
_GATHER_SECONDS = 0.05
_HASHES_PER_FRAME = 16_384


class Heart:
    """Sends one link's heartbeats: soon after a change, and at the interval in any case."""

    def __init__(self, outbox: StepOutbox, elsewhere: Callable[[], Elsewhere]) -> None:
        self.pending = Heartbeat()
        #: By rank: for each hash that changed, whether it is now stored.
        self.cache: defaultdict[int, dict[int, bool]] = defaultdict(dict)
        #: Set at the welcome, when the replica has been sent the earlier attempts of the others.
        self.is_caught_up = False
        self._interval = 0.0
        self._outbox = outbox
        self._elsewhere = elsewhere
        self._told_elsewhere = Elsewhere()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        #: The delay with which the next beat was planned.
        self._delay = 0.0

    def start(self, interval: float) -> None:
        """Beat from the welcome on. A write that raced a refusal would hide its reason."""
        self._interval = max(interval, _GATHER_SECONDS / 5)
        self.beat()

    def beat(self) -> None:
        if not self._interval:
            return
        frame = AttachRequest()
        beat = frame.heartbeat
        beat.SetInParent()
        beat.MergeFrom(self.pending)
        self.pending = Heartbeat()
        if (elsewhere := self._elsewhere()) != self._told_elsewhere:
            beat.elsewhere.CopyFrom(elsewhere)
            beat.elsewhere.SetInParent()
            self._told_elsewhere = elsewhere
        batches = list(self._cache_batches())
        self.cache.clear()
        if batches:
            beat.cache.MergeFrom(batches[0])
        self._outbox.control(frame)
        for batch in batches[1:]:
            self._outbox.control(AttachRequest(heartbeat=Heartbeat(cache=batch)))
        self._plan(self._interval)

    def beat_soon(self, delay: float = _GATHER_SECONDS) -> None:
        if self._interval and delay < self._delay:
            self._plan(delay)

    def tell_soon(self, moment: OtherAttempt) -> None:
        self.pending.other_attempts.append(moment)
        self.beat_soon(other_attempts.GATHER_SECONDS)

    def stop(self) -> None:
        self._interval = 0.0
        if self._timer:
            self._timer.cancel()

    def _cache_batches(self) -> Iterator[CacheChanges]:
        for rank, changed in self.cache.items():
            changes = iter(changed.items())
            while some := list(islice(changes, _HASHES_PER_FRAME)):
                yield CacheChanges(
                    rank=rank,
                    stored=[each for each, kept in some if kept],
                    evicted=[each for each, kept in some if not kept],
                )

    def _plan(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._delay = delay
        self._timer = self._loop.call_later(delay, self.beat)
