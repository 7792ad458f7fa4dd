"""Keeps replicas from all choosing the same idle engine when requests come in a burst.

A replica hears of another's choice a few milliseconds late. So while others are at work, a long
prefill waits a moment before it is placed, and a longer one waits longer. The requests of a burst
are then placed one after another, the shortest first, as a single replica would place them.
"""

import math
from collections.abc import Callable
from random import Random

from control_plane.routing.waiter import Waiter
from data_plane.runtime.clock import Clock, Timer

LEAST_TOKENS = 2048
# The wait is about this share of the prefill's time, and levels off towards the longest.
_SHARE, _LONGEST_SECONDS = 0.12, 0.2
# Equal prompts must not wait equally long.
_SPREAD = 0.2
_OTHERS_AT_WORK_SECONDS = 30.0


class Stagger:
    def __init__(self, clock: Clock, rng: Random, go_on: Callable[[Waiter], None]) -> None:
        self._clock, self._rng, self._go_on = clock, rng, go_on
        self._timers: dict[Waiter, Timer] = {}
        #: Until when it applies.
        self.until = -math.inf

    def note_others(self, now: float) -> None:
        self.until = now + _OTHERS_AT_WORK_SECONDS

    def delay(self, waiter: Waiter, prefill_seconds: float) -> None:
        def go_on() -> None:
            del self._timers[waiter]
            self._go_on(waiter)

        seconds = _SHARE * prefill_seconds * self._rng.uniform(1 - _SPREAD, 1 + _SPREAD)
        seconds = -_LONGEST_SECONDS * math.expm1(-seconds / _LONGEST_SECONDS)
        self._timers[waiter] = self._clock.call_later(seconds, go_on)

    def remove(self, waiter: Waiter) -> None:
        """Safe to call for a request that does not wait here."""
        if timer := self._timers.pop(waiter, None):
            timer.cancel()
