"""All of the queue's deadlines, multiplexed onto one timer of the clock."""

import heapq
import itertools
import math
from collections.abc import Callable

from data_plane.runtime.clock import Clock, Timer

_MIN_COMPACTION_SIZE = 64


class Deadline:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Timers:
    """A `Clock` whose callbacks run in order of time, and then in order of creation."""

    def __init__(self, clock: Clock) -> None:
        self.now = clock.now
        self._clock = clock
        #: A cancelled deadline stays in the heap until it is due, or the heap is compacted.
        self._heap: list[tuple[float, int, Deadline]] = []
        self._compact_at = _MIN_COMPACTION_SIZE
        self._order = itertools.count()
        self._timer: Timer | None = None
        self._timer_at = math.inf

    def call_later(self, delay: float, callback: Callable[[], object]) -> Deadline:
        if len(self._heap) >= self._compact_at:
            self._heap = [entry for entry in self._heap if entry[2].callback is not None]
            heapq.heapify(self._heap)
            self._compact_at = 2 * len(self._heap) + _MIN_COMPACTION_SIZE
        deadline = Deadline(callback)
        heapq.heappush(self._heap, (self.now() + max(delay, 0), next(self._order), deadline))
        self._arm()
        return deadline

    def _arm(self) -> None:
        if self._heap and (at := self._heap[0][0]) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at, self._timer = at, self._clock.call_later(at - self.now(), self._fire)

    def _fire(self) -> None:
        # The clock's timer may fire slightly early. A deadline that a callback sets must wait for
        # the next turn of the event loop, even if it is due at once.
        limit = max(self.now(), self._timer_at), next(self._order)
        self._timer_at, self._timer = -math.inf, None  # Callbacks need not arm the timer.
        try:
            while self._heap and (self._heap[0] < limit or self._heap[0][2].callback is None):
                deadline = heapq.heappop(self._heap)[2]
                callback, deadline.callback = deadline.callback, None
                if callback is not None:
                    callback()
        finally:
            self._timer_at = math.inf
            self._arm()
