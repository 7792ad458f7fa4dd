"""Detects that a tenant sends more than can be served, and picks the requests to refuse.

A `TenantQueue` holds the waiting requests of one team and priority class for one model. It measures
the rate at which they start, and so can predict how long each will wait.

Waiting alone is no reason to refuse a request, so each step below needs more evidence:

1. Normally the oldest request goes first, and a burst of any size is simply queued. Only a request
   with a time limit is refused, once its turn will come too late even at the highest rate that is
   consistent with the measurement.
2. Such refusals, and clients that give up after a long wait, are *misses*. While misses are
   frequent, the queue is overloaded, and the newest request goes first (adaptive LIFO), since its
   client is the most likely to be still there. That alone keeps goodput at the engines' capacity.
3. If the misses go on for as long as their clients were willing to wait, the overload is no mere
   burst. About one second's worth of newcomers may then wait, and each pushes out the oldest of
   them, which is refused at once instead of being left to time out.

A refused request gets a Retry-After: the time at which everything that is waiting, and everything
that was refused before it, would have been served.
"""

import math

from control_plane.queue.waiter import Waiter

# The time constant of the rate's moving average, and the shortest measurement that is trusted.
_DECAY_SECONDS, _MIN_SECONDS = 10.0, 1.0
# An overload begins at this many misses, or at a quarter of a second's worth of starts if that is
# more. Each start forgives a fraction of a miss.
_MIN_MISSES, _MISS_SECONDS, _FORGIVEN_PER_START = 3, 0.25, 0.25
# The queue is calm after no miss for the time of this many starts, within these bounds.
_CALM_STARTS, _MIN_CALM_SECONDS, _MAX_CALM_SECONDS = 6, 2.0, 30.0
# During an overload this many requests may wait, or this many seconds' worth if that is more.
_MIN_KEPT, _KEPT_SECONDS = 2, 1.0
# Newcomers are pushed out only after an overload has lasted at least this long.
_MIN_SUSTAINED_SECONDS = 3.0
# The OpenAI and Anthropic SDKs ignore a longer one.
_MAX_RETRY_AFTER = 60.0


class TenantQueue:
    """Only judges. `LoadShedder` refuses, reorders and removes the requests."""

    def __init__(self, now: float) -> None:
        #: Oldest first.
        self.waiters: dict[Waiter, None] = {}
        #: Those that arrived since the overload proved to be sustained. Oldest first.
        self._newcomers: dict[Waiter, None] = {}
        self.is_overloaded = self._is_sustained = False
        #: When one of its requests last started.
        self.served_at = now
        self._starts = self._seconds = self._misses = 0.0
        self._has_started_any = False
        self._advanced_at = now
        self._missed_at = self._missing_since = self._promised_until = -math.inf
        self._patience = 0.0

    def __len__(self) -> int:
        return len(self.waiters)

    def add(self, waiter: Waiter, now: float) -> None:
        self.advance(now)
        self.waiters[waiter] = None
        if self._is_sustained:
            self._newcomers[waiter] = None

    def remove(self, waiter: Waiter, has_started: bool, now: float) -> None:
        self.advance(now)
        del self.waiters[waiter]
        self._newcomers.pop(waiter, None)
        if has_started:
            self.served_at, self._misses = now, max(self._misses - _FORGIVEN_PER_START, 0)
            if self._has_started_any:
                self._starts += 1
            else:  # The time until the first start reflects only the requests that ran before.
                self._has_started_any, self._seconds = True, 0.0

    def undo_start(self) -> None:
        """Discount a start whose slot another replica had already taken."""
        self._starts = max(self._starts - 1, 0)

    def advance(self, now: float) -> None:
        """Age the measurement. Only time with a non-empty queue shows the engines' capacity."""
        elapsed, self._advanced_at = now - self._advanced_at, now
        if len(self):
            decay = math.exp(-elapsed / _DECAY_SECONDS)
            self._starts *= decay
            self._seconds = self._seconds * decay + _DECAY_SECONDS * (1 - decay)

    def recover(self, now: float) -> bool:
        """Stop pushing newcomers out if the queue is calm. Returns whether the overload has ended.

        The order is restored later, since a client misses only at the end of its patience, and a
        relapse would waste the work on all the requests that it makes late.
        """
        quiet = now - self._missed_at
        if not self.is_overloaded or quiet <= self._calm_seconds:
            return False
        self._is_sustained = False
        self._newcomers.clear()
        if quiet > self._calm_seconds + min(self._patience, _MAX_CALM_SECONDS):
            self.is_overloaded, self._misses = False, 0.0
        return not self.is_overloaded

    def reset_rate(self) -> None:
        """Discard the measurement, after the model's engines have changed."""
        self._starts, self._seconds, self._has_started_any = 0.0, 0.0, False

    @property
    def rate(self) -> float:
        """Starts per second."""
        return (self._starts + 1) / max(self._seconds, _MIN_SECONDS)

    def max_rate(self, running: int) -> float:
        """An upper bound: two standard deviations more, and all running requests ending now."""
        if not self._has_started_any or self._seconds < _MIN_SECONDS:
            return math.inf
        return (self._starts + 2 * math.sqrt(self._starts) + max(running, 1)) / self._seconds

    def too_late(self, rate: float, limit: float, service_time: float, now: float) -> list[Waiter]:
        """The requests that cannot start within `limit`, or would then miss their deadlines.

        None is refused more than the longest Retry-After early. An SDK would otherwise use up its
        retries on a queue that it could have waited out.
        """
        late, ahead = [], 0
        for waiter in reversed(self.waiters) if self.is_overloaded else self.waiters:
            demand = waiter.demand
            needed = min(service_time, (demand.deadline - demand.arrived_at) / 2)
            left = min(waiter.waits.since + limit, demand.deadline - needed) - now
            if left < min(ahead / rate, _MAX_RETRY_AFTER):
                late.append(waiter)
            else:
                ahead += 1
        return late

    def note_miss(self, patience: float, now: float) -> bool:
        """Record a miss by a client that would wait so long. Returns whether an overload begins."""
        if not self.is_overloaded or now - self._missed_at > self._calm_seconds:
            self._missing_since = now
        if not self._is_sustained:  # A request that is pushed out does not show its patience.
            self._patience = patience
        self._missed_at = now
        self._misses += 1
        if self.is_overloaded:
            if now - self._missing_since >= max(self._patience, _MIN_SUSTAINED_SECONDS):
                self._is_sustained = True
            return False
        self.is_overloaded = self._misses >= max(_MIN_MISSES, self.rate * _MISS_SECONDS)
        return self.is_overloaded

    def pushed_out(self) -> Waiter | None:
        """The request to refuse, now that one more has been added."""
        is_full = len(self._newcomers) > max(_MIN_KEPT, self.rate * _KEPT_SECONDS)
        return next(iter(self._newcomers)) if is_full else None

    def retry_after(self, limit: float, now: float) -> float:
        """Reserve a separate time for a refused request, so that the retries do not collide."""
        turn = max(self._promised_until, now + min(len(self) / self.rate, limit)) + 1 / self.rate
        self._promised_until = min(turn, now + _MAX_RETRY_AFTER)
        return self._promised_until - now

    @property
    def _calm_seconds(self) -> float:
        return min(max(_CALM_STARTS / self.rate, _MIN_CALM_SECONDS), _MAX_CALM_SECONDS)
