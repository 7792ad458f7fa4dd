"""The wait for an engine: all eligible ones are full, backlogged, paused or gone.

Within a team, short prefills go first, but they overtake a long one only for a bounded time.

By default a request waits for a busy engine for as long as its client does, and is refused only if
no engine could take it for a while. If --max-waiting-time is set, it ends every wait: a request
that was merely held is then sent anyway, and any other is refused. `shedding.py` may refuse a
request earlier, and reverses the order in an overload.
"""

import math

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.queue.overload import TenantQueue
from control_plane.queue.shedding import LoadShedder
from control_plane.queue.timers import Deadline, Timers
from control_plane.queue.wait_list import Dispatcher, PlacementWait, cost_of, lane_of, shape_of
from control_plane.queue.waiter import Waiter
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import requirements_of
from control_plane.routing.placement import Wait
from control_plane.routing.state import FleetState
from data_plane.contract.failure import Failure
from tokenplane.v1 import history_pb2 as history
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE

_MAX_AGING_SECONDS = 10.0
# Shorter requests may overtake a request for this many times its own prefill time.
_OVERTAKE_FACTOR = 3.0
# The first element of a rank.
_IN_ORDER, _NEWEST_FIRST = range(2)
# How often a wait is checked for an outage, and for a limit that an operator has set since.
_CHECK_SECONDS = 5.0
_TIMER_ACCURACY = 0.001


class EngineWait(PlacementWait):
    def __init__(self, timers: Timers, routing: FleetState, scheduler: Dispatcher) -> None:
        super().__init__("engine", timers, routing, scheduler)
        self.shedder = LoadShedder(timers, routing, self._shed, self._reorder)
        #: When the passage of time alone may make a waiting request placeable.
        self.wake_at = math.inf
        self._wake_timer: Deadline | None = None
        self._paused: set[Engine] = set()

    def add(self, waiter: Waiter, wait: Wait) -> None:
        state = waiter.waits
        state.crowded, since = wait.crowded, state.since
        tokens, prefill_seconds = self._routing.estimate_prefill(waiter.demand)
        rank = _IN_ORDER, since + min(_OVERTAKE_FACTOR * prefill_seconds, 2 * self._aging())
        tenant = self.shedder.add(waiter)
        if tenant is not None and tenant.is_overloaded:
            # Under LIFO the first request is always young, so it ages from its tenant's last start.
            rank, since = (_NEWEST_FIRST, -since), tenant.served_at
        self.queue.add(waiter, lane_of(waiter), rank, since, cost_of(waiter, tokens))
        self._limit(waiter)
        state.report(self.reason_for(waiter.demand.pool), self._timers.now())
        waiter.wait_began()
        if tenant is not None:
            self.shedder.trim(tenant)
        self._schedule_wake()

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        super().remove(waiter)
        waiter.waits.last_engine_wait = self._timers.now() - waiter.waits.since
        self.shedder.remove(waiter, has_started)

    def reason_for(self, pool: Pool) -> history.WaitReason.ValueType:
        """Why the model's requests wait, as operators see it."""
        if pool.is_paused:
            return history.WAIT_REASON_PAUSED
        is_up = self._routing.is_up(pool)
        return history.WAIT_REASON_BUSY if is_up else history.WAIT_REASON_NO_ENGINE

    # Dispatching

    def dispatch(self) -> None:
        """Start every waiting request that can be placed now."""
        self.queue.serve(self._timers.now(), self._aging(), self._scheduler.offer)
        self._schedule_wake()

    def wake(self) -> None:
        if self._wake_timer is not None:
            self._wake_timer.cancel()
        self.wake_at, self._wake_timer = math.inf, None
        self.dispatch()

    def _schedule_wake(self) -> None:
        now = self._timers.now()
        if self.waiters and (at := self._routing.targets.next_change(now)) < self.wake_at:
            if self._wake_timer is not None:
                self._wake_timer.cancel()
            # An early timer would only be set again.
            self.wake_at = at
            self._wake_timer = self._timers.call_later(at - now + _TIMER_ACCURACY, self.wake)

    def _aging(self) -> float:
        """The wait after which a lower priority class gets every other turn."""
        return min(self._routing.settings.queue_time_limit / 3, _MAX_AGING_SECONDS)

    # Changes to the fleet

    def eligibility_changed(self, engine: Engine) -> None:
        if engine in self._routing.targets.by_engine and not engine.halted:
            self.shedder.capacity_changed(engine)
        # Shapes depend on the pool's context limits, if it has several.
        if any(len(pool.context_limits) > 1 for pool in self._routing.pools_of(engine)):
            self.queue.reshape(shape_of)

    def engine_changed(self, engine: Engine) -> None:
        """Restart the time limits when an operator's pause ends, so that it does not count."""
        if engine.condition.paused:
            self._paused.add(engine)
        elif engine in self._paused:
            self._paused.remove(engine)
            for waiter in self.waiters:
                if waiter.demand.pool.name in engine.models:
                    waiter.waits.since = self._timers.now()
                    self._limit(waiter)

    def engine_left(self, engine: Engine) -> None:
        self._paused.discard(engine)

    # Refusing

    def _limit(self, waiter: Waiter) -> None:
        left = self._ends_at(waiter) - self._timers.now()
        self._set_deadline(waiter, min(left, _CHECK_SECONDS), lambda: self._check(waiter))

    def _ends_at(self, waiter: Waiter) -> float:
        state, settings = waiter.waits, self._routing.settings
        outage_began = max(state.since, state.servable_at)
        return min(
            state.since + settings.queue_time_limit, outage_began + settings.outage_time_limit
        )

    def _check(self, waiter: Waiter) -> None:
        pool, now = waiter.demand.pool, self._timers.now()
        if pool.is_paused or self._is_servable(waiter.demand):
            waiter.waits.servable_at = now
        if self._ends_at(waiter) > now + _TIMER_ACCURACY:
            self._limit(waiter)
        elif self._scheduler.offer(waiter, may_hold=False):
            pass
        elif pool.is_paused:
            self._set_deadline(waiter, 1, lambda: self._check(waiter))
        else:
            self._refuse(waiter, self._why_expired(pool))

    def _is_servable(self, demand: Demand) -> bool:
        """Whether some engine will take the request once it is free."""
        eligibility = self._routing.eligibility
        # A frozen server may only be busy with a slow image, and would queue the request itself.
        if any(x.condition.frozen and x not in demand.barred for x in demand.pool.engines):
            return eligibility.can_serve(demand, even_halted=True)
        if demand.barred:
            return eligibility.can_serve(demand, even_halted=False)
        return bool(eligibility[requirements_of(demand)])

    def _why_expired(self, pool: Pool) -> str:
        limit = self._routing.settings.outage_time_limit
        if self._routing.is_up(pool):
            return f"all engines of {pool.name!r} are busy: none was free within {limit:g} s"
        return f"no engine of {pool.name!r} is up: none came within {limit:g} s"

    def _shed(self, waiter: Waiter) -> None:
        if waiter in self.waiters:
            name = waiter.demand.pool.name
            self._refuse(waiter, f"all engines of {name!r} are busy: the model is overloaded")

    def _reorder(self, tenant: TenantQueue) -> None:
        for waiter in tenant.waiters:
            since = waiter.waits.since
            rank = (_NEWEST_FIRST, -since) if tenant.is_overloaded else (_IN_ORDER, since)
            self.queue.rerank(waiter, rank)

    def _refuse(self, waiter: Waiter, why: str) -> None:
        retry_after = self.shedder.refused(waiter.demand)
        self.remove(waiter)
        waiter.refuse(Failure(REASON_UNAVAILABLE, why, retry_after=retry_after))
