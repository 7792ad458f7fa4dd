"""The rate limits of all teams, keys and subjects. `store/` saves them and shares them."""

from collections.abc import Callable, Sequence

from control_plane.teams.quota import Excess, Quota
from control_plane.teams.usage import UsageBook
from data_plane.access.callers import Account, Caller, Limits
from data_plane.contract.failure import Failure
from data_plane.contract.wording import duration_text
from data_plane.runtime.clock import Clock
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT
from tokenplane.v1.limits_pb2 import RateLimits

_MIN_PRUNING_SIZE = 1000


class Quotas:
    def __init__(self, clock: Clock, book: UsageBook) -> None:
        self.clock, self.book = clock, book
        self.by_account: dict[Account, Quota] = {}
        #: The quotas whose buckets have changed since they were saved.
        self.unsaved: set[Quota] = set()
        #: Set if there are other replicas. Called whenever this replica changes a quota.
        self.on_change: Callable[[Quota], None] | None = None
        self._prune_at = _MIN_PRUNING_SIZE

    def of(self, caller: Caller) -> list[Quota]:
        """The quotas that apply to `caller`, updated if its limits were reconfigured."""
        self.prune()
        quotas = []
        for limits in caller.limits:
            quotas.append(quota := self.find(limits))
            if quota.limits != limits:
                quota.change(limits, self.clock.now())
        return quotas

    def find(self, limits: Limits) -> Quota:
        if (quota := self.by_account.get(account := limits.account)) is None:
            quota = self.by_account[account] = Quota(limits, self.book, self.clock.now())
        return quota

    def prune(self) -> None:
        """Drop idle quotas whenever their number has doubled, since keys come and go."""
        if len(self.by_account) >= self._prune_at:
            now = self.clock.now()
            self.by_account = {k: x for k, x in self.by_account.items() if not x.is_idle(now)}
            self.unsaved.intersection_update(self.by_account.values())
            self._prune_at = 2 * len(self.by_account) + _MIN_PRUNING_SIZE

    def refusal(self, quotas: Sequence[Quota], team: str, reached: Sequence[Excess]) -> Failure:
        """Count a refusal, and return its error, which names the limit that lasts longest."""
        excess = max(reached)
        self.book.note_refusal(team, excess.limit)
        why = f"too many requests: {excess.message}; try again in {duration_text(excess.seconds)}"
        return Failure(REASON_OVER_LIMIT, why, retry_after=excess.seconds, limits=self.left(quotas))

    def left(self, quotas: Sequence[Quota]) -> RateLimits:
        shown = RateLimits()
        for quota in quotas:
            quota.show(shown, self.clock.now())
        return shown

    def enter(self, quotas: Sequence[Quota], is_background: bool, is_new: bool) -> None:
        """Count a request as in flight. Only a new one counts against the request rate."""
        for quota in quotas:
            quota.running[is_background] += 1
            quota.requests.take(is_new, self.clock.now())
            quota.unpublished_requests += is_new
            self._changed(quota)

    def charge(self, quotas: Sequence[Quota], tokens: int) -> None:
        """Charge tokens for a request in flight. A negative number is a refund."""
        for quota in quotas:
            quota.tokens.take(tokens, self.clock.now())
            quota.running_tokens += tokens
            quota.unpublished_tokens += tokens
            self._changed(quota)

    def leave(
        self, quotas: Sequence[Quota], is_background: bool, charged: int, seconds: float | None
    ) -> None:
        """Count a request as ended. `seconds` is its duration if it succeeded, else None."""
        for quota in quotas:
            quota.running[is_background] -= 1
            quota.running_tokens -= charged
            if seconds is not None:
                quota.note_success(seconds, charged)
            self._changed(quota)
            if quota.on_release:
                quota.on_release()

    def _changed(self, quota: Quota) -> None:
        self.unsaved.add(quota)
        if self.on_change:
            self.on_change(quota)
