"""Places each request on an engine or a pair, or holds it until one is ready for it."""

import copy
import math
from collections.abc import Callable, Sequence
from random import Random

from control_plane.fleet.engine import SHORT_REST, Engine
from control_plane.fleet.registry import Pool, Registry
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import Need, Plans, need_of, objection, serves_route
from control_plane.routing.engine_wait import EngineWait
from control_plane.routing.explain import explain
from control_plane.routing.kv_capacity import KvCapacity
from control_plane.routing.kv_shortage import Shortage, shortage_of
from control_plane.routing.kv_wait import KvWait
from control_plane.routing.lease import Lease, Leases
from control_plane.routing.other_replicas import OtherAttempts
from control_plane.routing.placement import Decision, Turns
from control_plane.routing.policies.catalog import policy_for
from control_plane.routing.queue import Share, to_give_way
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.stagger import LEAST_TOKENS, Stagger
from control_plane.routing.target import Target
from control_plane.routing.targets import Targets
from control_plane.routing.waiter import Waiter, fit_of
from data_plane.access.callers import Caller
from data_plane.contract.failure import Failure
from data_plane.contract.steering import RANK_HEADER
from data_plane.runtime.clock import Clock, Timer
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.admin_pb2 import ExplainRouteResponse
from tokenplane.v1.engine_pb2 import CacheChanges, OtherAttempt
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Role
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

_BUSY_SECONDS = 0.05
# The longest that an engine's Retry-After keeps work from it.
_LONGEST_REST = 300.0


class Scheduler:
    def __init__(
        self, settings: RoutingSettings, registry: Registry, clock: Clock, rng: Random
    ) -> None:
        self.settings = settings
        self.policy = policy_for(settings)
        #: Called when the models that can be served may have changed. They must only take note.
        self.on_replan: list[Callable[[], None]] = []
        self._registry = registry
        self._clock = clock
        self._rng = rng
        self._targets = Targets()
        self._plans = Plans(self._targets)
        self._rooms = KvCapacity(self._targets)
        self._others: dict[Engine, OtherAttempts] = {}
        self._stagger = Stagger(clock, rng, self._enter)
        self._kv_wait = KvWait(self._rooms, clock, rng, self.place, self._enter)
        self._kv_wait.limit_to(settings.max_hold_time)
        self._turns: Turns = {}
        self._engine_wait = EngineWait(self, clock)
        self._queued = self._engine_wait.waiters
        self._alarm: Timer | None = None
        self._alarm_at = math.inf

    # Requests

    def demand_of(self, request: Request, pool: Pool, caller: Caller, now: float) -> Demand:
        demand = Demand(request, pool, caller, now)
        if request.HasField("relay") and request.relay.state_key:
            demand.engine_name = self._registry.holder(request.relay.state_key).engine_name
        return demand

    def submit(self, waiter: Waiter) -> None:
        demand = waiter.demand
        if (
            self.policy.holds
            and (now := self._clock.now()) < self._stagger.until
            and not demand.resumes
        ):
            tokens, seconds = self._decision(demand, now, self._rng).least_prefill()
            if tokens >= LEAST_TOKENS:
                self._stagger.delay(waiter, seconds)
                return
        self._enter(waiter)

    def _enter(self, waiter: Waiter) -> None:
        demand = waiter.demand
        self._serve_if_due()
        if self.place(waiter):
            return
        engines = demand.pool.engines
        if engines and not any(serves_route(each, demand.route) for each in engines):
            why = f"no engine of the model {demand.pool.name!r} serves this route"
            waiter.refuse(Failure(error.REASON_UNSUPPORTED, why))
        elif self._lacks_rank(demand):
            why = f"no engine or pair of {demand.pool.name!r} has data-parallel rank {demand.rank}"
            waiter.refuse(Failure.invalid(why, RANK_HEADER))
        elif not demand.is_owed and (rest := self._rest_asked(demand)) > SHORT_REST:
            why = f"the engines of {demand.pool.name!r} have asked for a rest of {rest:.0f} s"
            waiter.refuse(Failure(error.REASON_BUSY, why, retry_after=rest))
        elif self._has_place_in_queue() or demand.broke_here:
            self._enqueue(waiter)
        elif self.make_room(demand.share):
            self._enter(waiter)
        elif not self.place(waiter, may_hold=False):
            waiter.refuse(self._engine_wait.full(demand))

    def make_room(self, newcomer: Share, may_send: bool = True) -> bool:
        """Send or refuse a waiting request that has less of a claim than a newcomer, if any has."""
        waiter = to_give_way(newcomer, self._engine_wait.queue, self._kv_wait.queue)
        if waiter is not None and not (may_send and self.place(waiter, may_hold=False)):
            refusal = self._engine_wait.full(waiter.demand)
            self.withdraw(waiter)
            waiter.refuse(refusal)
        return waiter is not None

    def withdraw(self, waiter: Waiter, has_started: bool = False) -> None:
        """Safe to call for a request that is not waiting."""
        self._stagger.remove(waiter)
        self._kv_wait.remove(waiter)
        if self._queued:
            self._engine_wait.remove(waiter, has_started)

    def gave_up(self, demand: Demand) -> None:
        """Its client has left, or its deadline has passed. It has been withdrawn."""
        self._engine_wait.gave_up(demand)

    def prefilled(self, lease: Lease) -> None:
        """The attempt's first token has come. Never called for a silent or a prefill attempt."""
        now = self._clock.now()
        lease.prefilled(now)
        self._changed(lease.target, now)

    def release(self, lease: Lease, ending: End | None, failure: Failure | None) -> None:
        """End a lease. Called exactly once for each."""
        now, usage = self._clock.now(), None
        if failure is None:
            usage = ending.usage if ending else Usage()
            if lease.role == ROLE_PREFILL:
                lease.prefilled(now)
        elif failure.reason == error.REASON_BUSY:
            engine, rest = lease.engine, min(failure.retry_after, _LONGEST_REST)
            engine.busy_until = max(engine.busy_until, now + max(rest, _BUSY_SECONDS))
            self._engine_wait.bounced(lease.demand)
            if failure.http is None:
                lease.demand.found_full.add(lease.engine)
        else:
            lease.demand.found_full.discard(lease.engine)
        lease.end(usage, now)
        self._changed(lease.target, now)

    # Questions

    def can_serve(self, demand: Demand, even_halted: bool) -> bool:
        """Whether some attached engine or pair could take it, now or when it has room."""
        need = need_of(demand)
        engines = [
            each
            for each in demand.pool.engines
            if each not in demand.barred and (even_halted or not each.halted)
        ]
        return bool(self._plans.among([e for e in engines if not objection(e, need)], need))

    def ready(self, pool: Pool) -> bool:
        """Whether some engine or pair of the model takes new work."""
        return bool(self._plans[Need(pool)])

    def is_up(self, pool: Pool) -> bool:
        """The same, but engines that have tripped or stalled do not count."""
        return self.ready(pool) and any(each.state == "ready" for each in pool.engines)

    def has_room(self, pool: Pool) -> bool:
        """Whether one more request is likely to begin at once."""
        engines = (each for each in pool.engines if each.state == "ready")
        return pool not in self._kv_wait.counts and not all(
            each.full or each.is_saturated for each in engines
        )

    def expected_wait(self, demand: Demand) -> float:
        return self._engine_wait.expected_seconds(demand)

    def without_partner(self, engine: Engine) -> bool:
        bits, pools = self._targets.members([engine]), self._registry.pools
        return engine.role != ROLE_MIXED and not any(
            self._plans.partnered(pools[name]) & bits for name in engine.models
        )

    def accounts(self, engine: Engine) -> Sequence[Target]:
        """One for each of the engine's ranks."""
        return self._targets.by_engine[engine]

    def cached_blocks(self, engine: Engine) -> int:
        return sum(len(account.cache) for account in self.accounts(engine))

    def prefill_speed(self, engine: Engine) -> float:
        """Tokens a second over all its ranks, or 0 if that is not known yet."""
        return sum(each.backlog.speed for each in self.accounts(engine) if each.backlog.measured)

    def _rest_asked(self, demand: Demand) -> float:
        """The seconds until the first of its engines wants work again."""
        plan = self._plans[need_of(demand)]
        if not plan or plan.computing & ~self._targets.busy:
            return 0
        accounts = self._targets.listed(plan.computing)
        return min(each.engine.busy_until for each in accounts) - self._clock.now()

    def _lacks_rank(self, demand: Demand) -> bool:
        """Whether the fleet could serve the request, but not on the rank that it asks for."""
        if demand.rank is None or self.can_serve(demand, even_halted=True):
            return False
        on_any_rank = copy.copy(demand)
        on_any_rank.rank = None
        return self.can_serve(on_any_rank, even_halted=True)

    def explain(self, demand: Demand) -> ExplainRouteResponse:
        """Where the request would go, without any side effect."""
        decision = self._decision(demand, self._clock.now(), copy.copy(self._rng))
        waits = self._kv_wait.applies_to(decision)
        reply = explain(decision, self.settings)
        if waits:
            reply.waits_for_kv_memory = True
            reply.more_engines_needed = self._shortage(demand.pool, demand).engines
        return reply

    def kv_shortages(self) -> dict[Pool, Shortage]:
        """For the models whose requests wait for KV memory."""
        self._rooms.advance(self._clock.now())
        return {pool: self._shortage(pool) for pool in self._kv_wait.counts}

    def _shortage(self, pool: Pool, *more: Demand) -> Shortage:
        demands = [each.demand for each in self._kv_wait.waiters if each.demand.pool is pool]
        plan = self._plans[Need(pool)]
        accounts = self._targets.listed(plan.computing)
        return shortage_of([*demands, *more], accounts)

    # Operators

    def configure(self, settings: RoutingSettings) -> None:
        """Change settings while running."""
        self.settings, self.policy = settings, policy_for(settings)
        self._targets.divide_index(settings.max_index_blocks)
        self._kv_wait.limit_to(settings.max_hold_time)
        self._serve()

    def list_engines(self, names: Sequence[str]) -> None:
        """The order in which the operator named engines, by which the bucket policy groups them."""
        self._targets.listed_names = {name: place for place, name in enumerate(names)}
        self.policy.fleet_changed()

    def forget_caches(self) -> None:
        """Empty the prefix index."""
        for account in self._targets.by_number.values():
            account.forget_cache()

    # Engines

    def engine_joined(self, engine: Engine) -> None:
        """It is in the registry. Its first cache report and `engine_changed` follow."""
        self._targets.add(engine)
        self._others[engine] = OtherAttempts(self.accounts(engine), self._rng)
        for account in self.accounts(engine):
            self._targets.refresh(account, self._clock.now())
        self._replan(engine)

    def engine_changed(self, engine: Engine) -> None:
        """Its profile, its condition or its work elsewhere has changed."""
        if engine not in self._targets.by_engine:
            return
        if len(self.accounts(engine)) != max(engine.ranks, 1):
            self._targets.remove(engine)
            self.engine_joined(engine)
        now, eligibility_changed = self._clock.now(), False
        if self.accounts(engine)[0].was_paused and not engine.condition.paused:
            self._engine_wait.restart_waits(lambda pool: pool.name in engine.models)
        for account in self.accounts(engine):
            eligibility_changed |= account.sync()
            self._targets.refresh(account, now)
        if eligibility_changed:
            self._replan(engine)
        if self._queued:
            self._serve()

    def engine_left(self, engine: Engine) -> None:
        """It is out of the registry. Its leases are released after this."""
        self._targets.remove(engine)
        del self._others[engine]
        self._replan(engine)
        self._serve()

    def cache_changed(self, engine: Engine, changes: CacheChanges) -> None:
        """Exact if `engine.abilities.reports_cache`; else prompts that other replicas sent it."""
        for rank, account in enumerate(self.accounts(engine)):
            if changes.cleared:
                account.forget_cache()
            if rank == changes.rank:
                account.cache.apply(changes)

    def load_changed(self, engine: Engine) -> None:
        loads = engine.load.ranks or [engine.load]
        for account, load in zip(self.accounts(engine), loads, strict=False):
            if account.memory is not None and 0 <= load.kv_usage <= 1:
                account.memory.note_usage(load.kv_usage)
        self.standing_changed(engine)

    def mark_suspects(self, engine: Engine) -> None:
        """It has got a suspect, within a launch. So this must not begin another."""
        for account in self._targets.by_engine.get(engine, ()):
            self._targets.refresh(account, self._clock.now())

    def standing_changed(self, engine: Engine) -> None:
        """It has become saturated or doubted, has ceased to be, or has lost a suspect."""
        for account in self._targets.by_engine.get(engine, ()):
            self._changed(account, self._clock.now())

    def others_changed(self, engine: Engine, moments: Sequence[OtherAttempt]) -> None:
        now = self._clock.now()
        self._others[engine].apply(moments, now)
        if moments[-1].seconds_ago == 0:  # Otherwise it may be this replica's own past.
            self._stagger.note_others(now)
        for account in self.accounts(engine):
            self._changed(account, now)

    def _replan(self, engine: Engine) -> None:
        for account in self._targets.by_engine.get(engine, ()):
            self._rooms.configure(account)
        self._plans.forget()
        for callback in self.on_replan:
            callback()
        if not engine.halted and engine in self._targets.by_engine:
            self._engine_wait.engines_changed(lambda pool: pool.name in engine.models)
        self.policy.fleet_changed()
        self._targets.divide_index(self.settings.max_index_blocks)
        pools = self._registry.pools
        self._turns = {key: last for key, last in self._turns.items() if key[0] in pools}
        if any(len(pools[name].context_limits) > 1 for name in engine.models if name in pools):
            self._engine_wait.queue.refit(fit_of)

    def _changed(self, account: Target, now: float) -> None:
        self._targets.refresh(account, now)
        if self._queued:
            self._serve()

    # Placing

    def _decision(self, demand: Demand, now: float, rng: Random) -> Decision:
        self._targets.advance(now)
        self._rooms.advance(now)
        plan = self._plans[need_of(demand)]
        return Decision(
            self._targets, self._rooms, self.policy, self._turns, rng, demand, plan, now, []
        )

    def place(self, waiter: Waiter, may_hold: bool = True) -> bool:
        """Choose, and count the load, in one step. True also if it begins to wait for KV memory."""
        demand, now = waiter.demand, self._clock.now()
        decision = self._decision(demand, now, self._rng)
        if may_hold and self._kv_wait.applies_to(decision, waiter):
            has_place = waiter in self._queued or self._has_place_in_queue()
            if waiter in self._kv_wait.waiters or not has_place:
                return False
            self.withdraw(waiter)
            self._kv_wait.add(waiter)
            return True
        pick = decision.pick(self.settings, may_hold)
        if pick is None:
            return False
        for update in decision.on_commit:
            update()
        if pick.prefill is None:
            route = Leases(self._lease(pick.account, demand, ROLE_MIXED, now))
        else:
            decode = self._lease(pick.account, demand, ROLE_DECODE, now)
            route = Leases(
                decode, self._lease(pick.prefill, demand, ROLE_PREFILL, now), pick.method
            )
        self.withdraw(waiter, has_started=True)
        waiter.launch(route)
        return True

    def _lease(self, account: Target, demand: Demand, role: Role.ValueType, now: float) -> Lease:
        lease = Lease(account, demand, role, now)
        self._turns[demand.pool.name, role] = account.number
        self._targets.refresh(account, now)
        return lease

    # Waiting

    def _enqueue(self, waiter: Waiter) -> None:
        demand, now = waiter.demand, self._clock.now()
        decision = self._decision(demand, now, self._rng)
        tokens, seconds = decision.least_prefill()
        self._kv_wait.applies_to(decision)  # It works out which engines are crowded.
        demand.crowded = decision.crowded
        self._engine_wait.add(waiter, demand.cost(tokens), seconds)
        self._set_alarm()

    def _has_place_in_queue(self) -> bool:
        return len(self._queued) + len(self._kv_wait.waiters) < self.settings.max_queue

    def _serve(self) -> None:
        self._engine_wait.serve()
        self._set_alarm()

    def _serve_if_due(self) -> None:
        """A late timer must not let a newcomer take the place of those who wait."""
        if self._alarm is not None and self._alarm_at <= self._clock.now():
            self._ring()

    def _set_alarm(self) -> None:
        now = self._clock.now()
        if self._queued and (at := self._targets.next_change(now)) < self._alarm_at:
            if self._alarm is not None:
                self._alarm.cancel()
            # Timers are good to a millisecond, and one that rings early would only ring again.
            self._alarm_at, self._alarm = at, self._clock.call_later(at - now + 0.001, self._ring)

    def _ring(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at, self._alarm = math.inf, None
        self._serve()
