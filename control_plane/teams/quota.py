"""The rate limit state of one team or API key.

A per-minute limit is a token bucket that holds one minute's allowance and refills continuously. A
request's token count is known only after it ends. So a request is admitted while the bucket is not
empty, and may overdraw it; later requests are refused until it has refilled.
"""

from typing import NamedTuple

from control_plane.teams.usage import DAY_SECONDS, UsageBook
from data_plane.access.callers import Limits
from tokenplane.v1.limits_pb2 import RateLimit, RateLimits

_SAMPLE_WEIGHT = 0.1


class Excess(NamedTuple):
    """A limit that has been reached."""

    #: The time until the limit admits a request again.
    seconds: float
    #: The limit's name in the config file.
    limit: str
    message: str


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
        """Change the limit, keeping the amount that has been consumed."""
        self._level, self._at, self.size = self.level(now) + size - self.size, now, size

    def seconds_until(self, level: float, now: float) -> float:
        return max(level - self.level(now), 0) * 60 / self.size if self.size else 0

    def left(self, now: float) -> tuple[int, float, float]:
        """The limit, the remaining amount, and the seconds until the bucket is full."""
        return self.size, self.level(now), self.seconds_until(self.size, now)


class Quota:
    def __init__(self, limits: Limits, book: UsageBook, now: float) -> None:
        self.limits, self._book = limits, book
        self.requests = Bucket(limits.requests_per_minute, now)
        self.tokens = Bucket(limits.tokens_per_minute, now)
        #: This replica's requests in flight, and the tokens charged to them so far.
        self.running = self.running_tokens = 0
        #: Consumption that has not been published to the other replicas yet.
        self.unpublished_requests = self.unpublished_tokens = 0
        #: The requests in flight on each other replica.
        self.running_elsewhere: dict[str, int] = {}
        self._mean_seconds = 0.0

    def change(self, limits: Limits, now: float) -> None:
        self.limits = limits
        self.requests.resize(limits.requests_per_minute, now)
        self.tokens.resize(limits.tokens_per_minute, now)

    def note_duration(self, seconds: float) -> None:
        self._mean_seconds = moving_average(self._mean_seconds, seconds)

    @property
    def own_tokens_today(self) -> int:
        return self._book.tokens_today(self.limits.name) + self.running_tokens

    def excess(self, now: float) -> Excess | None:
        """The reached limit with the longest wait, or None if a request may start."""
        limits, reached = self.limits, []
        running = self.running + sum(self.running_elsewhere.values())
        if 0 < limits.max_concurrency <= running:
            seconds = self._mean_seconds * (running - limits.max_concurrency + 1) / running
            reached.append((seconds, "max_concurrency", "have {} at once"))
        if seconds := self.requests.seconds_until(1, now):
            reached.append((seconds, "requests_per_minute", "send {} a minute"))
        if seconds := self.tokens.seconds_until(1, now):
            reached.append((seconds, "tokens_per_minute", "use {} tokens a minute"))
        if limits.tokens_per_day and (today := self._left_today())[1] < 1:
            reached.append((today[2], "tokens_per_day", "use {} tokens a day"))
        if not reached:
            return None
        seconds, limit, words = max(reached)
        allowed = words.format(getattr(limits, limit))
        return Excess(seconds, limit, f"the {limits.kind} {limits.name!r} may {allowed} ({limit})")

    def show(self, shown: RateLimits, now: float) -> None:
        """Write this quota's limits into `shown`, wherever they have less remaining."""
        if self.requests.size:
            _tighten(shown.requests, *self.requests.left(now))
        if self.tokens.size:
            _tighten(shown.tokens, *self.tokens.left(now))
        if self.limits.tokens_per_day:
            _tighten(shown.tokens, *self._left_today())

    def _left_today(self) -> tuple[int, float, float]:
        today, limit = self._book.today(), self.limits.tokens_per_day
        elsewhere = self._book.tokens_elsewhere(self.limits.name)
        seconds = (today + 1) * DAY_SECONDS - self._book.wall()
        return limit, limit - self.own_tokens_today - elsewhere, seconds


def moving_average(average: float, sample: float) -> float:
    """Update an exponential moving average. The first sample initializes it."""
    return average + (sample - average) * _SAMPLE_WEIGHT if average else sample


def _tighten(shown: RateLimit, size: int, left: float, seconds: float) -> None:
    if not shown.limit or max(left, 0) <= shown.remaining:
        shown.limit, shown.remaining = size, int(max(left, 0))
        shown.reset.FromMilliseconds(round(seconds * 1000))
