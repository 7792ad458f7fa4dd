"""The wait of background requests for spare capacity.

Teams share that capacity by weight, and a team's requests start in the order of their arrival, so a
preempted one goes first. The wait has no time limit while an engine could serve the request, and is
never shed. It has a --max-queue of its own.

Spare capacity changes with time as well as with events, so the list polls while any background work
exists. Without such work `is_active` is False, and the scheduler calls nothing here.
"""

import math
from collections import Counter

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.queue.fair_queue import Lane, victim_for
from control_plane.queue.preemption import Preemptor
from control_plane.queue.timers import Deadline, Timers
from control_plane.queue.wait_list import Dispatcher, PlacementWait, cost_of, shape_of
from control_plane.queue.waiter import Waiter
from control_plane.routing.background.lease import BackgroundLease
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import requirements_of
from control_plane.routing.lease import Lease, Leases
from control_plane.routing.placement import Wait
from control_plane.routing.state import FleetState
from control_plane.routing.target import Target
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT, REASON_UNAVAILABLE
from tokenplane.v1.history_pb2 import WAIT_REASON_NO_ENGINE, WAIT_REASON_SPARE_CAPACITY
from tokenplane.v1.output_pb2 import Usage

# A poll reads every target and every background attempt, so a large fleet is polled less often.
_POLL_SECONDS, _POLL_SECONDS_PER_ITEM = 0.02, 0.0001
_CHECK_SECONDS = 5.0
_RETRY_AFTER = 5.0
# Smaller requests may overtake one that lacks KV memory for this long.
_OVERTAKEN_SECONDS = 30.0


class BackgroundWait(PlacementWait):
    def __init__(self, timers: Timers, routing: FleetState, scheduler: Dispatcher) -> None:
        super().__init__("background", timers, routing, scheduler)
        self.is_active = False
        self.preemptor = Preemptor(routing.spare)
        #: The number of waiters for each model that has any.
        self.counts: Counter[Pool] = Counter()
        self._dispatch_timer: Deadline | None = None

    def activate(self) -> None:
        """Call it before a background request is placed."""
        if not self.is_active:
            self.is_active = True
            self._routing.spare.advance(self._timers.now())
            self._timers.call_later(_POLL_SECONDS, self._poll)

    def add(self, waiter: Waiter, wait: Wait) -> None:
        demand, state = waiter.demand, waiter.waits
        if not (state.is_protected or self._make_space(waiter)):
            waiter.refuse(_queue_full())
            return
        # Whether a prompt fits into the KV memory depends on its size.
        shape = shape_of(waiter), (demand.prompt.tokens + demand.facts.output_tokens).bit_length()
        cost = 0.0 if state.is_protected else cost_of(waiter, demand.prompt.tokens)
        lane = Lane(*demand.facts.tenant, shape)
        self.queue.add(waiter, lane, (0, demand.arrived_at), demand.arrived_at, cost)
        self.counts[demand.pool] += 1
        state.servable_at = self._timers.now()
        self._set_deadline(waiter, _CHECK_SECONDS, lambda: self._check(waiter))
        self.dispatch_soon()
        self.update_reason(waiter)

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        super().remove(waiter)
        self.counts -= Counter([waiter.demand.pool])

    def update_reason(self, waiter: Waiter) -> None:
        reason = WAIT_REASON_SPARE_CAPACITY if self._is_servable(waiter) else WAIT_REASON_NO_ENGINE
        if reason != waiter.waits.reason:
            waiter.waits.report(reason, self._timers.now())
            waiter.wait_began()

    def dispatch_soon(self) -> None:
        """Background work starts on a later turn, once interactive requests have taken theirs."""
        if self.waiters and self._dispatch_timer is None:
            self._dispatch_timer = self._timers.call_later(0, self._dispatch)

    # Events

    def started(self, leases: Leases) -> None:
        for lease in filter(None, (leases.lease, leases.prefill)):
            self._routing.spare.refresh(lease.target, self._timers.now())

    def prefilled(self, lease: Lease) -> bool:
        """Returns whether the event concerns no interactive request, as `released` does."""
        self._routing.spare.prefilled(lease, self._timers.now())
        self.dispatch_soon()
        return isinstance(lease, BackgroundLease)

    def released(self, lease: Lease, outcome: Usage | Failure) -> bool:
        self.preemptor.holders.pop(lease, None)
        self._routing.spare.released(lease, outcome, self._timers.now())
        self.dispatch_soon()
        return isinstance(lease, BackgroundLease) and not lease.is_pinned

    def load_changed(self, engine: Engine) -> None:
        self._routing.spare.load_changed(engine, self._timers.now())
        self.engine_changed(engine)

    def engine_changed(self, engine: Engine) -> None:
        """Yield at once to the requests that the engine has just reported."""
        now, capacity = self._timers.now(), self._routing.spare
        for target in self._routing.targets.by_engine.get(engine, ()):
            self.preemptor.shed(capacity.of(target), now)
            capacity.refresh(target, now)
        self.dispatch_soon()

    def _poll(self) -> None:
        now, capacity = self._timers.now(), self._routing.spare
        if not (self.waiters or capacity.leases):
            self.is_active = False
            return
        items = len(self._routing.targets.by_number) + capacity.leases / 10
        self._timers.call_later(max(_POLL_SECONDS, items * _POLL_SECONDS_PER_ITEM), self._poll)
        capacity.advance(now)
        for spare in capacity.occupied():
            self.preemptor.shed(spare, now)
        self.dispatch_soon()

    def _dispatch(self) -> None:
        self._dispatch_timer = None
        now, capacity = self._timers.now(), self._routing.spare
        draining: list[Target] = []

        def offer(waiter: Waiter) -> bool:
            if self._scheduler.offer(waiter):
                return True
            if (target := self._target_to_drain(waiter.demand, now)) is not None:
                capacity.closed |= target.bit
                draining.append(target)
            return False

        self.queue.serve(now, math.inf, offer)
        for target in draining:
            capacity.refresh(target, now)

    def _target_to_drain(self, demand: Demand, now: float) -> Target | None:
        """A target to close to later requests, which would otherwise keep a large prompt out."""
        if now < demand.arrived_at + _OVERTAKEN_SECONDS:
            return None
        targets, capacity = self._routing.targets, self._routing.spare
        eligible = self._routing.eligibility[requirements_of(demand)].prefillers
        for target in targets.listed(eligible & ~(capacity.closed | targets.unhealthy)):
            spare = capacity.of(target)
            if not spare.has_kv_for(demand, now) and spare.has_kv_once_drained(demand, now):
                return target
        return None

    # Refusing

    def _make_space(self, newcomer: Waiter) -> bool:
        """In a full queue, refuse the newest request of a team that has more than its share."""
        if len(self.waiters) < self._routing.settings.max_queue:
            return True
        victim = victim_for(newcomer.demand.facts.tenant, self.queue)
        if victim is None or victim.waits.is_protected:
            return False
        self.remove(victim)
        victim.refuse(_queue_full())
        return True

    def _is_servable(self, waiter: Waiter) -> bool:
        demand, eligibility = waiter.demand, self._routing.eligibility
        if demand.pool.is_paused:
            return True
        if demand.barred:
            return eligibility.can_serve(demand, even_halted=False)
        return bool(eligibility[requirements_of(demand)])

    def _check(self, waiter: Waiter) -> None:
        now, limit = self._timers.now(), self._routing.settings.outage_time_limit
        if self._is_servable(waiter):
            waiter.waits.servable_at = now
        if now <= waiter.waits.servable_at + limit:
            self._set_deadline(waiter, _CHECK_SECONDS, lambda: self._check(waiter))
            return
        self.remove(waiter)
        why = f"no engine of {waiter.demand.pool.name!r} is up: none came within {limit:g} s"
        waiter.refuse(Failure(REASON_UNAVAILABLE, why, retry_after=_RETRY_AFTER))


def _queue_full() -> Failure:
    why = "the queue of background requests is full (--max-queue)"
    return Failure(REASON_OVER_LIMIT, why, retry_after=_RETRY_AFTER)
