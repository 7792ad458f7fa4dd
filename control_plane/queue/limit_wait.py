"""The wait for a rate limit. It is part of admission, and comes before every other wait.

A request that has reached a limit is refused at once, with two exceptions:

- Its team has set `max_limit_wait`, and the limit is expected to admit it within that time.
- It exceeds `max_concurrency` only by requests on other replicas. The news that one has ended takes
  a moment to arrive, and its client may have sent this request in the meantime.

Each key's requests wait in order of arrival, and the keys of a team take turns. So a key that sends
many requests delays mostly its own, and a key that has reached its own limit blocks no other.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from control_plane.admission.facts import RequestFacts
from control_plane.queue.timers import Deadline, Timers
from control_plane.queue.wait_list import WaitList
from control_plane.queue.waiter import Waiter
from control_plane.teams.quota import Excess, Quota
from control_plane.teams.quotas import Quotas
from data_plane.access.callers import Account, Caller
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT
from tokenplane.v1.history_pb2 import WAIT_REASON_RATE_LIMIT, WAIT_REASON_UNSPECIFIED

#: How long to wait for other replicas to report that a request has ended.
REPLICA_GRACE_SECONDS = 0.5
_MIN_DELAY = 0.001


class _Entry(NamedTuple):
    caller: Caller
    quotas: Sequence[Quota]
    is_background: bool
    deadline: float
    admit: Callable[[], None]


#: The waiting requests of one key and class, oldest first.
_Lane = dict[Waiter, _Entry]


class LimitWait(WaitList):
    def __init__(self, timers: Timers, quotas: Quotas, max_queue: Callable[[], int]) -> None:
        super().__init__("limit", timers)
        self._quotas, self._max_queue = quotas, max_queue
        self._entries: dict[Waiter, _Entry] = {}
        #: Each team's lanes, by key and `is_background`. The first has the next turn.
        self._teams: dict[str, dict[tuple[Account, bool], _Lane]] = {}
        self._wake_ups: dict[str, Deadline] = {}

    def check(self, caller: Caller, quotas: Sequence[Quota], facts: RequestFacts) -> float:
        """Return 0 if a new request may start, or else how long it may wait. Raises Failure."""
        if caller.owner in self._teams:
            self._dispatch(caller.owner)  # A late timer must not let a newcomer overtake.
        now, is_background = self._timers.now(), facts.is_background
        if not [x for quota in quotas for x in quota.reached(now, is_background)]:
            return 0
        lanes = self._teams.get(caller.owner, {})
        in_lane = len(lanes.get((caller.account, is_background), ()))
        # Each other key gets one turn for each of this key's, up to and including this request.
        in_team = sum(min(len(x), in_lane + 1) for k, x in lanes.items() if k[1] == is_background)
        reached = [
            excess
            for quota in quotas
            for excess in quota.reached(
                now, is_background, in_team if quota.limits.kind == "team" else in_lane
            )
        ]
        patience = caller.max_limit_wait
        if facts.timeout is not None:
            patience = max(min(patience, facts.timeout), 0)
        needed = max(excess.wait for excess in reached)
        if needed > patience or (
            len(self.waiters) >= self._max_queue() and not self.evict(in_lane + 1)
        ):
            raise self._quotas.refusal(quotas, caller.team, reached)
        return patience if needed else REPLICA_GRACE_SECONDS

    def add(
        self,
        waiter: Waiter,
        caller: Caller,
        quotas: Sequence[Quota],
        is_background: bool,
        seconds: float,
        admit: Callable[[], None],
    ) -> None:
        """Call `admit` once the quotas allow it, or refuse the request after `seconds`."""
        now, team = self._timers.now(), caller.owner
        entry = self._entries[waiter] = _Entry(caller, quotas, is_background, now + seconds, admit)
        lanes = self._teams.setdefault(team, {})
        lanes.setdefault((caller.account, is_background), {})[waiter] = entry
        for quota in quotas:
            quota.waiting[is_background] += 1
            quota.on_release = partial(self._wake_in, team, 0)
        self._set_deadline(waiter, seconds, partial(self._expire, waiter))
        self._wake_in(team, 0)
        waiter.waits.report(WAIT_REASON_RATE_LIMIT, now)
        waiter.wait_began()

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        super().remove(waiter)
        entry = self._entries.pop(waiter)
        for quota in entry.quotas:
            quota.waiting[entry.is_background] -= 1
            if not any(quota.waiting):
                quota.on_release = None
        team, name = entry.caller.owner, (entry.caller.account, entry.is_background)
        lanes = self._teams[team]
        del lanes[name][waiter]
        if not lanes[name]:
            del lanes[name]
        elif has_started:
            lanes[name] = lanes.pop(name)
        if not lanes:
            del self._teams[team]
            self._wake_ups.pop(team).cancel()

    def evict(self, longer_than: int = 0) -> bool:
        """Refuse the newest request of the longest lane, if that is longer than `longer_than`."""
        lanes = (lane for team in self._teams.values() for lane in team.values())
        if len(longest := max(lanes, key=len, default={})) <= longer_than:
            return False
        self._refuse(next(reversed(longest)))
        return True

    def _dispatch(self, team: str) -> None:
        """Admit the team's requests that can start, and refuse those that cannot start in time."""
        has_progressed, delays = True, list[float]()
        while has_progressed:
            has_progressed, delays = False, []
            for lane in list(self._teams.get(team, {}).values()):
                if not lane:  # A callback has cancelled its last request.
                    continue
                waiter, entry = next(iter(lane.items()))
                reached, now = self._reached(entry), self._timers.now()
                delay = max((x.wait for x in reached if x.limit != "max_concurrency"), default=0)
                if not reached:
                    self.remove(waiter, has_started=True)
                    waiter.waits.since = now
                    waiter.waits.report(WAIT_REASON_UNSPECIFIED, now)
                    waiter.guard(entry.admit)
                elif delay and now + delay > entry.deadline + _MIN_DELAY:
                    self._refuse(waiter)
                else:
                    delays.append(delay)
                    continue
                has_progressed = True
        if team in self._teams and any(delays):
            self._wake_in(team, min(filter(None, delays)) + _MIN_DELAY)

    def _wake_in(self, team: str, seconds: float) -> None:
        if team in self._teams:
            if previous := self._wake_ups.get(team):
                previous.cancel()
            self._wake_ups[team] = self._timers.call_later(seconds, partial(self._dispatch, team))

    def _reached(self, entry: _Entry) -> list[Excess]:
        now, is_background = self._timers.now(), entry.is_background
        return [x for each in entry.quotas for x in each.reached(now, is_background, 0, True)]

    def _expire(self, waiter: Waiter) -> None:
        self._dispatch(self._entries[waiter].caller.owner)
        if waiter in self._entries:
            self._refuse(waiter)

    def _refuse(self, waiter: Waiter) -> None:
        entry = self._entries[waiter]
        self.remove(waiter)
        if reached := self._reached(entry):
            waiter.refuse(self._quotas.refusal(entry.quotas, entry.caller.team, reached))
        else:
            why = "the queue is full (--max-queue, or --max-concurrency)"
            waiter.refuse(Failure(REASON_OVER_LIMIT, why))
