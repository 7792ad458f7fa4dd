"""The scheduler: starts each request on an engine, or keeps it waiting until it can start.

A waiting request is in exactly one *wait list*. In the order in which it can meet them:

    limit       its team or key has reached a rate limit      the job calls `limit_wait.add`
    model       its model has no engine yet                   the job calls `model_wait.add`
    backoff     an attempt has failed                         the job calls `back_off`
    trial       it is suspected of crashing engines           `submit`
    stagger     another replica may pick the same engine      `submit`
    kv_memory   it would evict a live conversation            `place` returns a `Wait`
    engine      no eligible engine is free                    `place` returns a `Wait`
    background  it is background work, and nothing is spare   `place` returns a `Wait`

The scheduler makes no routing decision itself. It calls `place`, a pure function, and acts on the
result: it commits a `Placement` and launches the request, adds a `Wait` to the list of that name,
or passes a refusal on. Each list decides when to `offer` its requests again and in which order, and
what happens at their deadlines. All deadlines share one timer, and each list's name labels the wait
metrics.

Everything is synchronous. A placement's load is counted before the next decision is made, so two
requests never race for a slot. In return, `launch` must not call back into `dispatch`.
"""

import copy
from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from control_plane.admission.facts import Tenant
from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.health.trials import Trials
from control_plane.queue.background_wait import BackgroundWait
from control_plane.queue.engine_wait import EngineWait
from control_plane.queue.fair_queue import victim_for
from control_plane.queue.kv_wait import KvWait
from control_plane.queue.limit_wait import LimitWait
from control_plane.queue.model_wait import ModelWait
from control_plane.queue.preemption import Preemptible
from control_plane.queue.stagger import Stagger
from control_plane.queue.timers import Timers
from control_plane.queue.trial_wait import TrialWait
from control_plane.queue.wait_list import Delay, PlacementWait, WaitList
from control_plane.queue.waiter import Waiter, WaitState
from control_plane.routing.demand import Demand
from control_plane.routing.explain import explain
from control_plane.routing.kv_shortage import Shortage
from control_plane.routing.lease import Lease, Leases
from control_plane.routing.placement import Decision, Terms, Wait, place
from control_plane.routing.selection import FleetView, Placement
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.state import FleetState
from control_plane.teams.quotas import Quotas
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Clock
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.admin_pb2 import ExplainRouteResponse
from tokenplane.v1.history_pb2 import WAIT_REASON_RETRY, WAIT_REASON_UNSPECIFIED
from tokenplane.v1.output_pb2 import Usage


class Scheduler:
    def __init__(
        self, routing: FleetState, trials: Trials, quotas: Quotas, clock: Clock, rng: Random
    ) -> None:
        self._routing = routing
        self.timers = timers = Timers(clock)
        self.limit_wait = LimitWait(timers, quotas, lambda: routing.settings.max_queue)
        self.model_wait = ModelWait(timers)
        self._backoff = Delay("backoff", timers)
        self._trial_wait = TrialWait(timers, trials, self)
        self._stagger = Stagger(timers, routing, self, rng)
        self._engine_wait = EngineWait(timers, routing, self)
        self._kv_wait = KvWait(timers, routing, self, rng)
        self._background = BackgroundWait(timers, routing, self)
        #: The lists that share --max-queue.
        self._placement_waits: dict[str, PlacementWait] = {
            each.name: each for each in (self._engine_wait, self._kv_wait)
        }
        others = self.limit_wait, self.model_wait, self._backoff, self._trial_wait, self._stagger
        #: All wait lists, by name.
        self.lists: dict[str, WaitList] = {each.name: each for each in others}
        self.lists.update(self._placement_waits, background=self._background)
        routing.on_eligibility_change.append(self._engine_wait.eligibility_changed)

    # Starting a request

    def submit(self, waiter: Waiter) -> None:
        """Take a request that has a model and is in no wait list."""
        if waiter.health.needs_trial and self._trial_wait.delays(waiter):
            return
        if waiter.demand.facts.is_background:
            self._enter_background(waiter)
        elif self._routing.other_replica_seen_at is None or not self._stagger.delays(waiter):
            self.enter(waiter)

    def _enter_background(self, waiter: Waiter) -> None:
        background, fleet = self._background, self._routing.view()
        background.activate()
        terms = replace(
            self._terms(waiter), spare_is_reserved=waiter.demand.pool in background.counts
        )
        decision = place(waiter.demand, fleet, terms)
        if isinstance(decision, Placement):
            self._start(waiter, decision, fleet.now)
        elif isinstance(decision, Failure):
            waiter.refuse(decision)
        else:
            background.add(waiter, decision)

    def enter(self, waiter: Waiter) -> None:
        """Start, queue or refuse a request that is in no wait list."""
        if self._engine_wait.wake_at <= self.timers.now():
            self._engine_wait.wake()  # A late timer must not let a newcomer overtake the queue.
        fleet = self._routing.view()
        decision = self._place(waiter.demand, fleet, self._terms(waiter))
        if isinstance(decision, Placement):
            self._start(waiter, decision, fleet.now)
        elif isinstance(decision, Failure):
            waiter.refuse(decision)
        elif not self._is_full() or waiter.demand.interrupted_here:
            self._placement_waits[decision.reason].add(waiter, decision)
        elif self.evict_for(waiter.demand.facts.tenant):
            self.enter(waiter)
        elif not self.offer(waiter, may_hold=False):
            waiter.refuse(self._queue_full(waiter))

    def offer(self, waiter: Waiter, may_hold: bool = True) -> bool:
        """Decide again for a waiting request. Returns whether it has left its list.

        A *hold* keeps a request back from engines that would accept it, because they are
        backlogged or short of KV capacity. With `may_hold=False`, any of them will do.
        """
        fleet = self._routing.view()
        decision = self._place(waiter.demand, fleet, self._terms(waiter) if may_hold else Terms())
        if isinstance(decision, Placement):
            self._start(waiter, decision, fleet.now)
            return True
        # A request may move out of the engine list, but not back: one that waits for KV memory
        # stays there until it starts, even if it now lacks only a free engine.
        if isinstance(decision, Wait) and waiter.waits.current == "engine" != decision.reason:
            self._engine_wait.remove(waiter)
            self._placement_waits[decision.reason].add(waiter, decision)
            return True
        return False

    def _place(self, demand: Demand, fleet: FleetView, terms: Terms) -> Decision:
        """Decide, and preempt the background attempts that are in the way of a placement."""
        decision = place(demand, fleet, terms)
        while (
            self._background.is_active
            and isinstance(decision, Placement)
            and not demand.facts.is_background
            and not self._background.preemptor.make_room(decision, demand, fleet.now)
        ):
            decision = place(demand, fleet, terms)
        return decision

    def _terms(self, waiter: Waiter) -> Terms:
        demand, state, kv_wait = waiter.demand, waiter.waits, self._kv_wait
        return Terms(
            may_hold=True,
            may_wait_for_kv=state.may_wait_for_kv,
            kv_is_reserved=demand.pool in kv_wait.counts and waiter not in kv_wait.waiters,
            needs_isolation=waiter.health.needs_trial,
            may_refuse=not state.current,
            is_protected=state.is_protected or demand.resumes,
        )

    def _start(self, waiter: Waiter, placement: Placement, now: float) -> None:
        leases = self._routing.commit(placement, waiter.demand, now)
        self.withdraw(waiter, has_started=True)
        if waiter.waits.reason:
            waiter.waits.report(WAIT_REASON_UNSPECIFIED, now)
        if self._background.is_active:
            self._background.started(leases)
        waiter.launch(leases)

    # The queue's size limit

    def evict_for(self, newcomer: Tenant, may_start: bool = True) -> bool:
        """Start or refuse a waiting request that ranks below a new one, if there is one."""
        victim = victim_for(newcomer, *(each.queue for each in self._placement_waits.values()))
        if victim is not None and not (may_start and self.offer(victim, may_hold=False)):
            refusal = self._queue_full(victim)
            self.withdraw(victim)
            victim.refuse(refusal)
        return victim is not None

    def _is_full(self) -> bool:
        waiting = sum(len(each.waiters) for each in self._placement_waits.values())
        return waiting >= self._routing.settings.max_queue

    def _queue_full(self, waiter: Waiter) -> Failure:
        why = "the queue is full (--max-queue, or --max-concurrency)"
        retry_after = self._engine_wait.shedder.retry_after(waiter.demand)
        return Failure(error.REASON_OVER_LIMIT, why, retry_after=retry_after)

    # A running attempt

    def hold_preemptibly(self, job: Preemptible, leases: Leases) -> None:
        """Register the job of a background attempt, for as long as its leases last."""
        for lease in filter(None, (leases.lease, leases.prefill)):
            self._background.preemptor.holders[lease] = job

    def prefilled(self, lease: Lease) -> None:
        """Record an attempt's first token, which shortens its engine's backlog."""
        if self._background.is_active and self._background.prefilled(lease):
            return
        self._routing.prefilled(lease)
        self.dispatch()

    def release(self, lease: Lease, waits: WaitState, outcome: Usage | Failure) -> None:
        """End an attempt's lease, and give its slot to a waiting request."""
        if isinstance(outcome, Failure):
            if outcome.reason == error.REASON_BUSY and not lease.demand.facts.is_background:
                self._engine_wait.shedder.rejected_as_busy(lease.demand, waits)
            self._routing.release(lease, None)
        else:
            self._routing.release(lease, outcome)
        if not (self._background.is_active and self._background.released(lease, outcome)):
            self.dispatch()

    # Retrying, and leaving the queue

    def back_off(self, waiter: Waiter, seconds: float | None, then: Callable[[], None]) -> None:
        """Call `then` after a backoff. Without one, call it on the event loop's next turn."""
        if seconds is not None:
            waiter.waits.report(WAIT_REASON_RETRY, self.timers.now())
        self._backoff.add(waiter, seconds or 0, then)

    def requeue(self, waiter: Waiter, then: Callable[[], None]) -> None:
        """Call `then` soon, for a preempted request. A full queue does not refuse it."""
        waiter.waits.is_protected = True
        self._backoff.add(waiter, 0, then)

    def restart_time_limit(self, waiter: Waiter) -> None:
        """After an engine's fault, restart --max-waiting-time and exempt from load shedding."""
        waiter.waits.since, waiter.waits.is_protected = self.timers.now(), True

    def change_model(self, waiter: Waiter, then: Callable[[], None]) -> None:
        """Withdraw a request, reset its wait state to that at arrival, and call `then` soon."""
        self.withdraw(waiter)
        state = waiter.waits
        state.since, state.last_engine_wait = waiter.demand.arrived_at, 0
        state.is_protected, state.may_wait_for_kv = False, True
        self._backoff.add(waiter, 0, then)

    def withdraw(self, waiter: Waiter, has_started: bool = False) -> None:
        """Remove a request from its wait list, if it is in one."""
        state = waiter.waits
        if state.current:
            self.lists[state.current].remove(waiter, has_started)
        if state.trial_timer is not None:
            state.trial_timer.cancel()
            state.trial_timer = None

    def request_failed(self, waiter: Waiter, client_gave_up: bool) -> None:
        self.withdraw(waiter)
        waiter.waits.report(WAIT_REASON_UNSPECIFIED, self.timers.now())
        if client_gave_up and not waiter.demand.facts.is_background:
            self._engine_wait.shedder.gave_up(waiter.demand, waiter.waits)

    # Changes to the fleet. `FleetState` has already applied them.

    def dispatch(self) -> None:
        """Start the requests that wait for an engine and can now be placed."""
        if self._engine_wait.waiters:
            self._engine_wait.dispatch()

    def load_changed(self, engine: Engine) -> None:
        if self._background.is_active:
            self._background.load_changed(engine)
        self.dispatch()

    def engine_changed(self, engine: Engine) -> None:
        if self._background.is_active:
            self._background.engine_changed(engine)
        self._engine_wait.engine_changed(engine)
        self.dispatch()
        self.model_wait.models_changed()

    def engine_left(self, engine: Engine) -> None:
        self._engine_wait.engine_left(engine)
        self.dispatch()

    @property
    def settings(self) -> RoutingSettings:
        return self._routing.settings

    def configure(self, settings: RoutingSettings) -> None:
        """Change the settings of routing and the queue, also for the requests that are waiting."""
        self._routing.configure(settings)
        self._kv_wait.settings_changed()
        self.dispatch()

    def update_reason(self, waiter: Waiter) -> None:
        """Refresh what operators see of a wait for an engine: busy, paused, or none up."""
        if waiter in self._background.waiters:
            self._background.update_reason(waiter)
        elif waiter.waits.may_be_refused:
            waiter.waits.report(self._engine_wait.reason_for(waiter.demand.pool), self.timers.now())

    # Queries

    def explain(self, demand: Demand) -> ExplainRouteResponse:
        """The decision that `enter` would get for a new request, without acting on it."""
        fleet = self._routing.view()
        fleet = replace(fleet, rng=copy.copy(fleet.rng))
        is_reserved = demand.pool in self._kv_wait.counts
        terms = Terms(
            may_hold=True, may_wait_for_kv=True, kv_is_reserved=is_reserved, may_refuse=True
        )
        reply = explain(place(demand, fleet, terms), demand, fleet)
        if reply.waits_for_kv_memory:
            reply.more_engines_needed = self._kv_wait.shortage(demand.pool, demand).engines
        return reply

    def has_spare_capacity(self, pool: Pool) -> bool:
        """Whether one more request for the model is likely to start at once."""
        ready = (each for each in pool.engines if each.state == "ready")
        is_free = any(not (each.full or each.is_saturated) for each in ready)
        return is_free and pool not in self._kv_wait.counts

    def expected_wait(self, demand: Demand) -> float:
        return self._engine_wait.shedder.expected_wait(demand)

    def kv_shortages(self) -> dict[Pool, Shortage]:
        """The shortage of each model that has requests waiting for KV memory."""
        self._routing.kv.advance(self.timers.now())
        return {pool: self._kv_wait.shortage(pool) for pool in self._kv_wait.counts}
