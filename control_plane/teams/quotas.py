"""The rate limits of all teams and API keys. `store/` shares the counts between replicas."""

import math
from collections.abc import Callable, Sequence

from control_plane.teams.quota import Quota
from control_plane.teams.usage import UsageBook
from data_plane.access.callers import Caller, Limits
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Clock
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT
from tokenplane.v1.limits_pb2 import RateLimits


class Quotas:
    def __init__(self, clock: Clock, book: UsageBook) -> None:
        self.clock, self.book = clock, book
        self.by_name: dict[tuple[str, str], Quota] = {}
        #: Called whenever this replica changes a quota.
        self.on_change: Callable[[Quota], None] = lambda quota: None

    def of(self, caller: Caller) -> list[Quota]:
        """The quotas that apply to `caller`, updated if its limits were reconfigured."""
        quotas = [self.find(limits) for limits in caller.limits]
        for quota, limits in zip(quotas, caller.limits, strict=True):
            if quota.limits != limits:
                quota.change(limits, self.clock.now())
        return quotas

    def find(self, limits: Limits) -> Quota:
        if (quota := self.by_name.get(limits[:2])) is None:
            quota = self.by_name[limits[:2]] = Quota(limits, self.book, self.clock.now())
        return quota

    def check(self, quotas: Sequence[Quota], team: str) -> None:
        """Raise Failure if any of the quotas refuses a new request now."""
        now = self.clock.now()
        if excess := max(filter(None, (quota.excess(now) for quota in quotas)), default=None):
            self.book.note_refusal(team, excess.limit)
            wait = f"try again in {max(math.ceil(excess.seconds), 1)} s"
            why = f"too many requests: {excess.message}; {wait}"
            left = self.left(quotas)
            raise Failure(REASON_OVER_LIMIT, why, retry_after=excess.seconds, limits=left)

    def left(self, quotas: Sequence[Quota]) -> RateLimits:
        shown = RateLimits()
        for quota in quotas:
            quota.show(shown, self.clock.now())
        return shown

    def enter(self, quotas: Sequence[Quota], is_new: bool) -> None:
        """Count a request as in flight. Only a new one counts against the request rate."""
        for quota in quotas:
            quota.running += 1
            quota.requests.take(is_new, self.clock.now())
            quota.unpublished_requests += is_new
            self.on_change(quota)

    def charge(self, quotas: Sequence[Quota], tokens: int) -> None:
        """Charge tokens for a request in flight. A negative number is a refund."""
        for quota in quotas:
            quota.tokens.take(tokens, self.clock.now())
            quota.running_tokens += tokens
            quota.unpublished_tokens += tokens
            self.on_change(quota)

    def leave(self, quotas: Sequence[Quota], charged: int, seconds: float | None) -> None:
        """Count a request as ended. `seconds` is its duration if it succeeded, else None."""
        for quota in quotas:
            quota.running -= 1
            quota.running_tokens -= charged
            if seconds is not None:
                quota.note_duration(seconds)
            self.on_change(quota)
