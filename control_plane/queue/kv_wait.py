"""The wait for free KV capacity, so that a new prompt does not evict a live conversation.

Requests are served in fair-queue order, oldest first within a team. If the first does not fit,
smaller ones of the same team and class may go ahead. Another tenant's request may do so only if it
is far smaller, or else the large requests of a high class would starve.

This wait never ends in an error. At its deadline the request is placed without regard to KV memory.
"""

import math
from collections import Counter
from random import Random

from control_plane.fleet.registry import Pool
from control_plane.queue.timers import Deadline, Timers
from control_plane.queue.wait_list import Dispatcher, PlacementWait, cost_of, lane_of
from control_plane.queue.waiter import Waiter
from control_plane.routing.demand import Demand
from control_plane.routing.kv_shortage import Shortage
from control_plane.routing.placement import Wait, kv_hold_ends_at
from control_plane.routing.state import FleetState
from tokenplane.v1.history_pb2 import WAIT_REASON_KV_MEMORY

_FAR_SMALLER = 4
_SIZE_CLASSES_PER_DOUBLING = 4


class KvWait(PlacementWait):
    def __init__(self, timers: Timers, routing: FleetState, scheduler: Dispatcher, rng: Random):
        super().__init__("kv_memory", timers, routing, scheduler)
        #: The number of waiters for each model that has any.
        self.counts: Counter[Pool] = Counter()
        #: For each waiter, the time at which its hold stops being worth the delay.
        self._worth_until: dict[Waiter, float] = {}
        self._rng = rng
        self._poll_timer: Deadline | None = None

    def add(self, waiter: Waiter, wait: Wait) -> None:
        demand, state, now = waiter.demand, waiter.waits, self._timers.now()
        state.crowded, state.since, state.is_protected = 0, now, True
        # Whether a prompt fits depends on its size and, through `_may_overtake`, on its tenant.
        lane, tokens = lane_of(waiter), demand.prompt.tokens
        lane = lane._replace(shape=(lane, int(math.log2(tokens) * _SIZE_CLASSES_PER_DOUBLING)))
        self.queue.add(
            waiter, lane, (0, demand.arrived_at), demand.arrived_at, cost_of(waiter, tokens)
        )
        self.counts[demand.pool] += 1
        self._worth_until[waiter] = demand.arrived_at + wait.worth_seconds
        self._limit(waiter)
        self._schedule_poll()
        state.report(WAIT_REASON_KV_MEMORY, now)
        waiter.wait_began()

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        super().remove(waiter)
        del self._worth_until[waiter]
        self.counts -= Counter([waiter.demand.pool])
        waiter.waits.since = self._timers.now()  # This wait does not use up --max-waiting-time.

    def settings_changed(self) -> None:
        """Apply a new --max-hold-time to the requests that are already waiting."""
        for waiter in self.waiters:
            self._limit(waiter)

    def shortage(self, pool: Pool, *more: Demand) -> Shortage:
        waiting = [each.demand for each in self.waiters if each.demand.pool is pool]
        return self._routing.kv_shortage(pool, [*waiting, *more])

    def _limit(self, waiter: Waiter) -> None:
        def expire() -> None:
            self.remove(waiter)
            waiter.waits.may_wait_for_kv = False
            self._scheduler.enter(waiter)

        ends_at = kv_hold_ends_at(waiter.demand, self._routing.settings)
        ends_at = min(ends_at, self._worth_until[waiter])
        self._set_deadline(waiter, ends_at - self._timers.now(), expire)

    def _schedule_poll(self) -> None:
        """Capacity frees up as idle TTLs expire, which raises no event, so the list polls.

        The interval is random, so that replicas do not all hand out the same capacity at once.
        """
        if self._poll_timer is None and self.waiters:
            delay = self._routing.kv.period * self._rng.uniform(0.5, 1.5)
            self._poll_timer = self._timers.call_later(delay, self._poll)

    def _poll(self) -> None:
        first_declined: dict[Pool, Demand] = {}

        def take(waiter: Waiter) -> bool:
            demand = waiter.demand
            ahead = first_declined.get(demand.pool)
            if (ahead is None or _may_overtake(demand, ahead)) and self._scheduler.offer(waiter):
                return True
            first_declined.setdefault(demand.pool, demand)
            return False

        self._poll_timer = None
        try:
            self.queue.serve(self._timers.now(), self._routing.settings.max_hold_time / 3, take)
        finally:
            self._schedule_poll()


def _may_overtake(demand: Demand, ahead: Demand) -> bool:
    if demand.facts.tenant == ahead.facts.tenant:
        return True
    return _FAR_SMALLER * demand.prompt.tokens <= ahead.prompt.tokens
