"""The rate limit state of one team, API key or JWT subject.

A per-minute limit is a token bucket that holds one minute's allowance and refills continuously. A
request's token count is known only after it ends. So a request is admitted while the bucket is not
empty, and may overdraw it; later requests are refused until it has refilled.

A team's batch must not lock out its interactive requests. So a background request needs each
bucket to be half full, and does not count against the concurrency of interactive ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from control_plane.teams.calendar import DAY_SECONDS, month_of
from control_plane.teams.usage import UsageBook
from data_plane.access.callers import Limits
from tokenplane.v1.limits_pb2 import RateLimit, RateLimits

_SAMPLE_WEIGHT = 0.1
_ALLOWANCES = {
    "max_concurrency": "have {} at once",
    "requests_per_minute": "send {} a minute",
    "tokens_per_minute": "use {} tokens a minute",
    "tokens_per_day": "use {} tokens a day",
    "tokens_per_month": "use {} tokens a month",
}


class Excess(NamedTuple):
    """A limit that has been reached."""

    #: The expected time until the limit admits the request.
    seconds: float
    #: The limit's name in the config file.
    limit: str
    limits: Limits
    #: The time that the request would have to wait. For max_concurrency that is infinite, unless
    #: requests on other replicas are the cause: those may have ended already.
    wait: float

    @property
    def message(self) -> str:
        allowed = _ALLOWANCES[self.limit].format(getattr(self.limits, self.limit))
        return f"the {self.limits.kind} {self.limits.name!r} may {allowed} ({self.limit})"


class Bucket:
    """A token bucket that refills `size` units per minute. A size of 0 means no limit."""

    __slots__ = ("_at", "_level", "size")

    def __init__(self, size: int, now: float) -> None:
        self.size, self._level, self._at = size, float(size), now

    def level(self, now: float) -> float:
        return min(self._level + (now - self._at) * self.size / 60, self.size)

    def take(self, amount: float, now: float) -> None:
        if self.size:
            self._level, self._at = self.level(now) - amount, now

    def resize(self, size: int, now: float) -> None:
        """Change the limit. What was consumed stays so, but a debt never takes longer to repay."""
        level = self.level(now)
        floor = min(level, 0) * size / self.size if self.size else 0
        self._level, self._at, self.size = max(level + size - self.size, floor), now, size

    def seconds_until(self, level: float, now: float) -> float:
        return max(level - self.level(now), 0) * 60 / self.size if self.size else 0

    def left(self, now: float) -> tuple[int, float, float]:
        """The limit, the remaining amount, and the seconds until the bucket is full."""
        return self.size, self.level(now), self.seconds_until(self.size, now)


class Quota:
    def __init__(self, limits: Limits, book: UsageBook, now: float) -> None:
        self.limits, self.account, self._book = limits, limits.account, book
        self.requests = Bucket(limits.requests_per_minute, now)
        self.tokens = Bucket(limits.tokens_per_minute, now)
        #: This replica's requests in flight, and those that wait for a limit. Each is a pair of
        #: counts, indexed by `is_background`.
        self.running, self.waiting = [0, 0], [0, 0]
        #: The same pair for the requests in flight on each other replica.
        self.running_elsewhere: dict[str, tuple[int, int]] = {}
        #: The tokens charged so far to this replica's requests in flight.
        self.running_tokens = 0
        #: Consumption that has not been published to the other replicas yet.
        self.unpublished_requests = self.unpublished_tokens = 0
        #: Set while requests wait. Called when one of them may be admissible earlier than expected.
        self.on_release: Callable[[], None] | None = None
        self._mean_seconds = self._mean_tokens = 0.0

    def change(self, limits: Limits, now: float) -> None:
        self.limits = limits
        self.requests.resize(limits.requests_per_minute, now)
        self.tokens.resize(limits.tokens_per_minute, now)

    def note_success(self, seconds: float, tokens: int) -> None:
        self._mean_seconds = moving_average(self._mean_seconds, seconds)
        self._mean_tokens = moving_average(self._mean_tokens, tokens)

    def levels(self, now: float) -> tuple[float, float]:
        return self.requests.level(now), self.tokens.level(now)

    def lower_to(self, levels: tuple[float, float], age: float, now: float) -> None:
        """Adopt the `levels` that another process had `age` seconds ago, where they are lower."""
        for bucket, level in zip((self.requests, self.tokens), levels, strict=True):
            bucket.take(max(bucket.level(now) - level - age * bucket.size / 60, 0), now)

    def seconds_until_full(self, now: float) -> float:
        return max(each.seconds_until(each.size, now) for each in (self.requests, self.tokens))

    def is_idle(self, now: float) -> bool:
        """Whether a new `Quota` would behave the same."""
        is_used = any(self.running) or any(self.waiting) or self.running_elsewhere
        return not (is_used or self.seconds_until_full(now))

    def reached(
        self, now: float, is_background: bool, ahead: int = 0, is_waiting: bool = False
    ) -> list[Excess]:
        """The limits that keep a request from starting now, if `ahead` others start first."""
        limits, reached = self.limits, []
        if most := limits.max_concurrency:
            classes = 1 + is_background
            total = here = sum(self.running[:classes])
            if not is_waiting:
                total = here = here + sum(self.waiting[:classes])
            for counts in self.running_elsewhere.values():
                total += sum(counts[:classes])
            if total >= most:
                seconds = self._mean_seconds * (total - most + 1) / total
                wait = math.inf if here >= most else 0
                reached.append(Excess(seconds, "max_concurrency", limits, wait))
        if size := self.requests.size:
            needed = (max(size / 2, 1) if is_background else 1) + ahead
            if seconds := self.requests.seconds_until(needed, now):
                reached.append(Excess(seconds, "requests_per_minute", limits, seconds))
        if size := self.tokens.size:
            needed = max(size / 2, 1) if is_background else 1
            if ahead:
                needed += ahead * (
                    self._mean_tokens or self.running_tokens / (sum(self.running) or 1)
                )
            if seconds := self.tokens.seconds_until(needed, now):
                reached.append(Excess(seconds, "tokens_per_minute", limits, seconds))
        if limits.tokens_per_day or limits.tokens_per_month:
            for limit, (_, left, seconds) in self._left_in_periods().items():
                if left < 1:
                    reached.append(Excess(seconds, limit, limits, seconds))
        return reached

    def show(self, shown: RateLimits, now: float) -> None:
        """Write this quota's limits into `shown`, wherever they have less remaining."""
        if self.requests.size:
            _tighten(shown.requests, *self.requests.left(now))
        if self.tokens.size:
            _tighten(shown.tokens, *self.tokens.left(now))
        if self.limits.tokens_per_day or self.limits.tokens_per_month:
            for left in self._left_in_periods().values():
                _tighten(shown.tokens, *left)

    def _left_in_periods(self) -> dict[str, tuple[int, float, float]]:
        """For the day and the month: the limit, the remaining tokens, and the seconds left."""
        book, left = self._book, {}
        day, wall = book.today(), book.wall()
        spent = book.spending.today(self.account) + self.running_tokens
        if size := self.limits.tokens_per_day:
            left["tokens_per_day"] = size, float(size - spent), (day + 1) * DAY_SECONDS - wall
        if size := self.limits.tokens_per_month:
            spent += book.spending.earlier.get(self.account, 0)
            left["tokens_per_month"] = size, size - spent, month_of(day).stop * DAY_SECONDS - wall
        return left


def moving_average(average: float, sample: float) -> float:
    """Update an exponential moving average. The first sample initializes it."""
    return average + (sample - average) * _SAMPLE_WEIGHT if average else sample


def _tighten(shown: RateLimit, size: int, left: float, seconds: float) -> None:
    if not shown.limit or max(left, 0) <= shown.remaining:
        shown.limit, shown.remaining = size, int(max(left, 0))
        shown.reset.FromMilliseconds(round(seconds * 1000))
