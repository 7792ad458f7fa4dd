"""How much of its limits one team, or one key, has left.

A limit for a minute is a token bucket: it holds a minute's worth, and fills evenly. A request's
tokens are known only afterwards. So it is let in while any are left, and what it takes beyond them
is a debt that later requests wait out.
"""

from typing import NamedTuple

from control_plane.teams.usage import DAY_SECONDS, UsageBook
from data_plane.access.callers import Limits
from tokenplane.v1.limits_pb2 import RateLimit, RateLimits

_NEWEST_WEIGHT = 0.1


class Excess(NamedTuple):
    """A limit that is reached."""

    #: Until it lets a request in again.
    seconds: float
    #: Its name in the config file.
    limit: str
    message: str


class Bucket:
    __slots__ = ("_at", "_level", "size")

    def __init__(self, size: int, now: float) -> None:
        self.size, self._level, self._at = size, float(size), now

    def level(self, now: float) -> float:
        return min(self._level + (now - self._at) * self.size / 60, self.size)

    def take(self, amount: float, now: float) -> None:
        if self.size:
            self._level, self._at = self.level(now) - amount, now

    def resize(self, size: int, now: float) -> None:
        """What has been taken stays taken."""
        self._level, self._at, self.size = self.level(now) + size - self.size, now, size

    def seconds_until(self, level: float, now: float) -> float:
        return max(level - self.level(now), 0) * 60 / self.size if self.size else 0

    def left(self, now: float) -> tuple[int, float, float]:
        return self.size, self.level(now), self.seconds_until(self.size, now)


class Quota:
    def __init__(self, limits: Limits, book: UsageBook, now: float) -> None:
        self.limits, self._book = limits, book
        self.requests = Bucket(limits.requests_per_minute, now)
        self.tokens = Bucket(limits.tokens_per_minute, now)
        #: The requests that are under way here, and the tokens that they have been charged so far.
        self.running = self.running_tokens = 0
        #: What the other replicas have yet to be told of.
        self.untold_requests = self.untold_tokens = 0
        #: By replica: its requests under way.
        self.running_elsewhere: dict[str, int] = {}
        self._usual_seconds = 0.0

    def change(self, limits: Limits, now: float) -> None:
        self.limits = limits
        self.requests.resize(limits.requests_per_minute, now)
        self.tokens.resize(limits.tokens_per_minute, now)

    def note_duration(self, seconds: float) -> None:
        self._usual_seconds = lately(self._usual_seconds, seconds)

    @property
    def own_tokens_today(self) -> int:
        return self._book.tokens_today(self.limits.name) + self.running_tokens

    def excess(self, now: float) -> Excess | None:
        """Of the limits that are reached, the one with the longest wait."""
        limits, reached = self.limits, []
        running = self.running + sum(self.running_elsewhere.values())
        if 0 < limits.max_concurrency <= running:
            seconds = self._usual_seconds * (running - limits.max_concurrency + 1) / running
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
        """Put in each limit of which less is left than of the one that is there."""
        if self.requests.size:
            _tighten(shown.requests, *self.requests.left(now))
        if self.tokens.size:
            _tighten(shown.tokens, *self.tokens.left(now))
        if self.limits.tokens_per_day:
            _tighten(shown.tokens, *self._left_today())

    def _left_today(self) -> tuple[int, float, float]:
        today, most = self._book.today(), self.limits.tokens_per_day
        elsewhere = self._book.tokens_elsewhere(self.limits.name)
        seconds = (today + 1) * DAY_SECONDS - self._book.wall()
        return most, most - self.own_tokens_today - elsewhere, seconds


def lately(usual: float, newest: float) -> float:
    """A moving mean, which begins with its first value."""
    return usual + (newest - usual) * _NEWEST_WEIGHT if usual else newest


def _tighten(shown: RateLimit, size: int, left: float, seconds: float) -> None:
    if not shown.limit or max(left, 0) <= shown.remaining:
        shown.limit, shown.remaining = size, int(max(left, 0))
        shown.reset.FromMilliseconds(round(seconds * 1000))
