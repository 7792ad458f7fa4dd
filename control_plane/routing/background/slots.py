"""How many attempts a target runs at once.

An engine that states no capacity, such as vLLM, queues the excess in arrival order, so an
interactive request would wait there behind background work. Its limit is learned instead: it is the
number of running requests whenever some are waiting. One attempt more is tried now and then, and if
that runs, the limit is forgotten.
"""

import math

from control_plane.routing.target import Target

_PROBE_SECONDS = 2.0


class Slots:
    def __init__(self, target: Target) -> None:
        self._engine = target.engine
        self._learned = math.inf
        self._probe_at = 0.0
        self._most_running = 0

    @property
    def is_stated(self) -> bool:
        return self._engine.capacity > 0

    @property
    def count(self) -> float:
        """Infinite while nothing is known."""
        engine = self._engine
        return max(engine.capacity // max(engine.ranks, 1), 1) if self.is_stated else self._learned

    def with_probe(self, now: float) -> float:
        return self.count + (not self.is_stated and now >= self._probe_at)

    def may_queue(self, attempts: int) -> bool:
        """Whether so many attempts may be more than the engine runs, for all that is known."""
        return self.count == math.inf and attempts > self._most_running

    def note_full(self, running: int, now: float) -> None:
        """Record that the engine has kept a request waiting while it ran so many."""
        self._learned, self._probe_at = max(running, 1), now + _PROBE_SECONDS

    def note_running(self, running: int) -> None:
        self._most_running = max(self._most_running, running)
        if running > self._learned:
            self._learned = math.inf
