"""The requests that wait for KV memory, and the order in which they get it.

The order is the queue's: by class, then by the teams' shares, then oldest first. If the first in
line does not fit, others of its team and class that do fit go ahead. Any other request does so
only if it is far smaller, or the large requests of a high class would never get their turn.
"""

import math
from collections import Counter
from collections.abc import Callable
from random import Random

from control_plane.fleet.registry import Pool
from control_plane.routing.demand import Demand
from control_plane.routing.kv_capacity import KvCapacity
from control_plane.routing.placement import Decision
from control_plane.routing.queue import Queue
from control_plane.routing.waiter import Waiter, lane_of
from data_plane.runtime.clock import Clock, Timer

_FAR_SMALLER = 4
_SIZES_PER_DOUBLING = 4


class KvWait:
    """`place` sends a request if it can, and then removes it. `submit` takes one that is let go."""

    def __init__(
        self,
        rooms: KvCapacity,
        clock: Clock,
        rng: Random,
        place: Callable[[Waiter], bool],
        submit: Callable[[Waiter], None],
    ) -> None:
        self._rooms, self._clock, self._rng = rooms, clock, rng
        self._place, self._submit = place, submit
        self.queue: Queue[Waiter] = Queue()
        self._next_look: Timer | None = None
        self._longest = 0.0
        #: Those that wait, each with the end of its time.
        self.waiters: dict[Waiter, Timer] = {}
        #: How many wait for each model.
        self.counts: Counter[Pool] = Counter()

    def limit_to(self, seconds: float) -> None:
        """Set --max-hold-time, also for those that wait already."""
        self._longest = seconds
        for waiter, timer in self.waiters.items():
            timer.cancel()
            self._set_timer(waiter)

    def applies_to(self, decision: Decision, waiter: Waiter | None = None) -> bool:
        """Whether the request has to wait. The decision learns which engines are crowded.

        A newcomer gets no room while others wait for it.
        """
        if not self._rooms.protected:
            return False
        demand = decision.demand
        if demand.resumes or not (decision.policy.holds and demand.may_wait_for_kv):
            return False
        if self._end_of(demand) <= decision.now:
            return False
        return not decision.mind_kv_memory(waiter in self.waiters or demand.pool not in self.counts)

    def add(self, waiter: Waiter) -> None:
        demand = waiter.demand
        demand.crowded, demand.waiting_since = 0, self._clock.now()
        lane, tokens = lane_of(waiter), demand.prompt_tokens
        lane = lane._replace(fit=(lane, int(math.log2(tokens) * _SIZES_PER_DOUBLING)))
        self.queue.add(waiter, lane, (0, demand.arrived_at), demand.arrived_at, demand.cost(tokens))
        self.counts[demand.pool] += 1
        self._set_timer(waiter)
        self._plan_look()
        demand.is_owed = True
        waiter.queued(False)

    def remove(self, waiter: Waiter) -> None:
        """Safe to call for a request that does not wait here. --max-waiting-time begins anew."""
        if timer := self.waiters.pop(waiter, None):
            timer.cancel()
            self.queue.remove(waiter)
            demand, now = waiter.demand, self._clock.now()
            self.counts -= Counter([demand.pool])
            waiter.kv_wait_seconds += now - demand.waiting_since
            demand.waiting_since = now

    def _end_of(self, demand: Demand) -> float:
        """Half of the time to its deadline is left for the answer."""
        return demand.arrived_at + min(self._longest, (demand.deadline - demand.arrived_at) / 2)

    def _set_timer(self, waiter: Waiter) -> None:
        def let_go() -> None:
            self.remove(waiter)
            waiter.demand.may_wait_for_kv = False
            self._submit(waiter)

        left = max(self._end_of(waiter.demand) - self._clock.now(), 0)
        self.waiters[waiter] = self._clock.call_later(left, let_go)

    def _serve(self) -> None:
        first_refused: dict[Pool, Demand] = {}

        def offer(waiter: Waiter) -> bool:
            demand = waiter.demand
            ahead = first_refused.get(demand.pool)
            if (ahead is None or _may_pass(demand, ahead)) and self._place(waiter):
                return True
            first_refused.setdefault(demand.pool, demand)
            return False

        self.queue.serve(self._clock.now(), self._longest / 3, offer)

    def _plan_look(self) -> None:
        """The moment is random, so that replicas do not all give the same room away at once."""
        if self._next_look is None and self.waiters:
            delay = self._rooms.period * self._rng.uniform(0.5, 1.5)
            self._next_look = self._clock.call_later(delay, self._look)

    def _look(self) -> None:
        self._next_look = None
        try:
            self._serve()
        finally:
            self._plan_look()


def _may_pass(demand: Demand, ahead: Demand) -> bool:
    if demand.share == ahead.share:
        return True
    return _FAR_SMALLER * demand.prompt_tokens <= ahead.prompt_tokens
