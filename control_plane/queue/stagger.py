"""A short delay that keeps replicas from all choosing the same idle engine during a burst.

A replica learns of another's placement a few milliseconds late. So while other replicas are active,
a long prefill waits a moment before it is placed, and a longer one waits longer. The requests of a
burst are then placed one after another, shortest first, as a single replica would place them.
"""

import math
from random import Random

from control_plane.queue.timers import Timers
from control_plane.queue.wait_list import Delay, Dispatcher
from control_plane.queue.waiter import Waiter
from control_plane.routing.state import FleetState

_MIN_TOKENS = 2048
# The delay is about this fraction of the prefill time, and levels off towards the maximum.
_FRACTION, _MAX_SECONDS = 0.12, 0.2
# Equal prompts must not get equal delays.
_JITTER = 0.2
_REPLICA_ACTIVE_SECONDS = 30.0


class Stagger(Delay):
    def __init__(self, timers: Timers, routing: FleetState, scheduler: Dispatcher, rng: Random):
        super().__init__("stagger", timers)
        self._routing, self._scheduler, self._rng = routing, scheduler, rng

    def delays(self, waiter: Waiter) -> bool:
        """Take the request if it should be staggered. Returns whether it was taken."""
        routing, seen_at = self._routing, self._routing.other_replica_seen_at
        if seen_at is None or self._timers.now() >= seen_at + _REPLICA_ACTIVE_SECONDS:
            return False
        if waiter.demand.resumes or not routing.policy.holds:
            return False
        tokens, prefill_seconds = routing.estimate_prefill(waiter.demand)
        if tokens < _MIN_TOKENS:
            return False
        seconds = _FRACTION * prefill_seconds * self._rng.uniform(1 - _JITTER, 1 + _JITTER)
        seconds = -_MAX_SECONDS * math.expm1(-seconds / _MAX_SECONDS)
        self.add(waiter, seconds, lambda: self._scheduler.enter(waiter))
        return True
