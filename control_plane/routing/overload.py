"""When a team sends more than it can be served, and which of its requests are then refused.

A line is the waiting requests of one team and class for one model. It measures the rate at which
they get engines, and so knows how long each still has to wait.

- Normally the oldest goes first, and a burst is simply queued. A request is refused as soon as its
  turn is sure to come too late. "Sure" means even at the highest rate that fits the measurement.
- When such refusals, and clients that give up after a long wait, are no longer exceptions, the line
  is overloaded. The newest then goes first (adaptive LIFO), since its client is the likeliest to be
  still there. About a second's worth may wait, and each newcomer pushes the oldest of those out.
- Those that waited when the overload began are left behind, and get only capacity that is spare.
  If newcomers are still being pushed out some seconds later, none will be, and they are refused.

A refused request is told when to come back: once all that waits, and all that was refused before
it, would have been served.
"""

import math
from itertools import chain

from control_plane.routing.waiter import Waiter

# The rate is that of about this long a past, and counts from this long a measurement.
_MEMORY_SECONDS, _LEAST_SECONDS = 10.0, 1.0
# Overload is so many troubles, or a quarter of a second's worth. Each start makes up for a part.
_LEAST_STRAIN, _STRAIN_SECONDS, _RELIEF = 3, 0.25, 0.25
# It is over after so many starts' time without trouble, within these bounds.
_CALM_STARTS, _LEAST_CALM, _LONGEST_CALM = 6, 2.0, 30.0
_LEAST_KEPT, _KEPT_SECONDS = 2, 1.0
_LASTING_SECONDS = 3.0
# OpenAI's and Anthropic's SDKs ignore a longer one.
_LONGEST_RETRY_AFTER = 60.0


class Line:
    """It only judges. Its owner orders the queue, and refuses and removes requests."""

    def __init__(self, now: float) -> None:
        #: Oldest first.
        self.current: dict[Waiter, None] = {}
        self.left_behind: dict[Waiter, None] = {}
        self.is_overloaded = False
        self.served_at = now
        self._starts = self._seconds = self._strain = 0.0
        self._is_moving = False
        self._counted_at = now
        self._troubled_at = self._pushed_at = self._pushing_since = self._promised_until = -math.inf

    def __len__(self) -> int:
        return len(self.current) + len(self.left_behind)

    def add(self, waiter: Waiter, now: float) -> None:
        self.advance(now)
        self.current[waiter] = None

    def remove(self, waiter: Waiter, has_started: bool, now: float) -> None:
        self.advance(now)
        del (self.current if waiter in self.current else self.left_behind)[waiter]
        if has_started:
            self.served_at, self._strain = now, max(self._strain - _RELIEF, 0)
            if self._is_moving:
                self._starts += 1
            else:  # The wait for the first start tells only of the requests that ran before.
                self._is_moving, self._seconds = True, 0.0

    def bounced(self) -> None:
        """A start did not count: another replica had taken the slot."""
        self._starts = max(self._starts - 1, 0)

    def advance(self, now: float) -> None:
        """Only the time in which someone waits shows what the engines can do."""
        passed, self._counted_at = now - self._counted_at, now
        if len(self):
            kept = math.exp(-passed / _MEMORY_SECONDS)
            self._starts *= kept
            self._seconds = self._seconds * kept + _MEMORY_SECONDS * (1 - kept)
        if self.is_overloaded and now - self._troubled_at > self._calm_seconds:
            self.is_overloaded, self._strain = False, 0.0

    def measure_anew(self) -> None:
        """The model has other engines now."""
        self._starts, self._seconds, self._is_moving = 0.0, 0.0, False

    @property
    def rate(self) -> float:
        """Starts a second."""
        return (self._starts + 1) / max(self._seconds, _LEAST_SECONDS)

    def highest_rate(self, running: int) -> float:
        """If chance has been against the line, and all that runs is just about to end."""
        if not self._is_moving or self._seconds < _LEAST_SECONDS:
            return math.inf
        return (self._starts + 2 * math.sqrt(self._starts) + max(running, 1)) / self._seconds

    def too_late(self, rate: float, longest: float, service: float, now: float) -> list[Waiter]:
        """Those that cannot start within `longest`, or would then miss their deadlines."""
        late, ahead = [], 0
        for waiter in chain(self.current, self.left_behind):
            demand = waiter.demand
            needed = min(service, (demand.deadline - demand.arrived_at) / 2)
            if now + ahead / rate > min(demand.waiting_since + longest, demand.deadline - needed):
                late.append(waiter)
            else:
                ahead += 1
        return late

    def note_trouble(self, now: float) -> list[Waiter]:
        """A request was not served in time. Gives those that are left behind because of that."""
        self._troubled_at = now
        self._strain += 1
        if self.is_overloaded or self._strain < max(_LEAST_STRAIN, self.rate * _STRAIN_SECONDS):
            return []
        self.is_overloaded = True
        left, self.current = self.current, {}
        self.left_behind |= left
        return list(left)

    def pushed_out(self, now: float) -> list[Waiter]:
        """Those that have to go, now that one more has come."""
        if not self.is_overloaded or len(self.current) <= max(
            _LEAST_KEPT, self.rate * _KEPT_SECONDS
        ):
            return []
        if now - self._pushed_at > self._calm_seconds:
            self._pushing_since = now
        self._pushed_at = now
        is_lasting = now - self._pushing_since > _LASTING_SECONDS
        return [next(iter(self.current)), *(self.left_behind if is_lasting else ())]

    def retry_after(self, longest: float, now: float) -> float:
        """Promise a refused request its own turn, so that those that come back do not collide."""
        turn = max(self._promised_until, now + min(len(self) / self.rate, longest)) + 1 / self.rate
        self._promised_until = min(turn, now + _LONGEST_RETRY_AFTER)
        return self._promised_until - now

    @property
    def _calm_seconds(self) -> float:
        return min(max(_CALM_STARTS / self.rate, _LEAST_CALM), _LONGEST_CALM)
