"""`FleetState`: everything that routing knows about the fleet, kept current from events.

Engine reports and the start and end of attempts change the state. `view` exposes it to `place`, and
`commit` applies a placement. Nothing here dispatches a waiting request: after an event, the caller
asks the scheduler to do that.
"""

import math
from collections.abc import Callable, Sequence
from random import Random

from control_plane.admission.facts import RequestFacts
from control_plane.admission.prompt import prompt_of
from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool, Registry
from control_plane.routing.background.capacity import SpareCapacity
from control_plane.routing.backlog import DEFAULT_SPEED
from control_plane.routing.bitset import numbers_after
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import Eligibility, Requirements, requirements_of
from control_plane.routing.kv_capacity import KvCapacity
from control_plane.routing.kv_shortage import Shortage, shortage_of
from control_plane.routing.lease import Lease, Leases
from control_plane.routing.other_replicas import OtherAttempts
from control_plane.routing.policies.catalog import policy_for
from control_plane.routing.selection import FleetView, LastPicks, Placement
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.target import Target
from control_plane.routing.targets import Targets
from data_plane.runtime.clock import Clock
from tokenplane.v1.engine_pb2 import CacheChanges, OtherAttempt
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Role
from tokenplane.v1.request_pb2 import Request


class FleetState:
    def __init__(
        self, settings: RoutingSettings, registry: Registry, clock: Clock, rng: Random
    ) -> None:
        self.settings = settings
        self.policy = policy_for(settings)
        self.targets = Targets()
        self.eligibility = Eligibility(self.targets)
        self.kv = KvCapacity(self.targets)
        self.spare = SpareCapacity(self.targets)
        #: Called when an engine has joined, left, halted or changed its profile. The callbacks
        #: run in the middle of that update, so they must not dispatch requests.
        self.on_eligibility_change: list[Callable[[Engine], None]] = []
        #: When an engine last reported a current attempt of another replica.
        self.other_replica_seen_at: float | None = None
        self._registry, self._clock, self._rng = registry, clock, rng
        self._other_attempts: dict[Engine, OtherAttempts] = {}
        self._last_picks: LastPicks = {}

    # Placements

    def demand_of(
        self,
        request: Request,
        facts: RequestFacts,
        pool: Pool,
        arrived_at: float,
        deadline: float = math.inf,
        route_name: str = "",
    ) -> Demand:
        prompt = prompt_of(request, facts, pool.name)
        holder = self._registry.holder(facts.state_key).engine_name if facts.state_key else ""
        return Demand(facts, prompt, pool, route_name or pool.name, arrived_at, deadline, holder)

    def view(self) -> FleetView:
        """Bring the state up to the present, and return it as the input of a placement."""
        now = self._clock.now()
        self.targets.advance(now)
        self.kv.advance(now)
        return FleetView(
            self.settings,
            self.policy,
            self.targets,
            self.eligibility,
            self.kv,
            self.spare,
            self._last_picks,
            self._rng,
            now,
        )

    def commit(self, placement: Placement, demand: Demand, now: float) -> Leases:
        """Count a placement's load, so that the next placement sees it."""
        for update in placement.on_commit:
            update()
        if placement.prefill is None:
            return Leases(self._lease(placement.target, demand, ROLE_MIXED, now))
        decode = self._lease(placement.target, demand, ROLE_DECODE, now)
        prefill = self._lease(placement.prefill, demand, ROLE_PREFILL, now)
        return Leases(decode, prefill, placement.method)

    def _lease(self, target: Target, demand: Demand, role: Role.ValueType, now: float) -> Lease:
        if demand.facts.is_background:
            return self.spare.lease(target, demand, role, now)
        lease = Lease(target, demand, role, now)
        self._last_picks[demand.pool.name, role] = target.number
        self.targets.refresh(target, now)
        return lease

    def prefilled(self, lease: Lease) -> None:
        """Record an attempt's first token."""
        now = self._clock.now()
        lease.prefilled(now)
        self.targets.refresh(lease.target, now)

    def release(self, lease: Lease, usage: Usage | None) -> None:
        """End a lease, exactly once. `usage` is None if the attempt failed."""
        now = self._clock.now()
        if usage is not None and lease.role == ROLE_PREFILL:
            lease.prefilled(now)  # A prefill leg has no first token.
        lease.end(usage, now)
        self.targets.refresh(lease.target, now)

    # Queries

    def is_ready(self, pool: Pool) -> bool:
        """Whether some engine or pair of the model accepts new work."""
        return bool(self.eligibility[Requirements(pool)])

    def is_up(self, pool: Pool) -> bool:
        """Whether the model is ready, with an engine that has neither tripped nor stalled."""
        return self.is_ready(pool) and any(each.state == "ready" for each in pool.engines)

    def estimate_prefill(self, demand: Demand) -> tuple[int, float]:
        """The tokens to prefill on the target with the best cache hit, and roughly their time."""
        targets, members = self.view().targets, self.eligibility[requirements_of(demand)].prefillers
        tokens = targets.least_uncached(demand, members)
        if not members:
            return tokens, tokens / DEFAULT_SPEED
        last = self._last_picks.get((demand.pool.name, ROLE_MIXED), -1)
        return tokens, tokens / targets.by_number[numbers_after(members, last, 1)[0]].backlog.speed

    def kv_shortage(self, pool: Pool, waiting: Sequence[Demand]) -> Shortage:
        members = self.eligibility[Requirements(pool)].prefillers
        return shortage_of(waiting, self.targets.listed(members))

    def lacks_partner(self, engine: Engine) -> bool:
        """Whether it is a prefill or decode engine that no other engine can pair with."""
        bits = self.targets.members([engine])
        return engine.role != ROLE_MIXED and not any(
            self.eligibility.partnered(pool) & bits for pool in self.pools_of(engine)
        )

    def pools_of(self, engine: Engine) -> list[Pool]:
        pools = self._registry.pools
        return [pools[name] for name in engine.models if name in pools]

    def targets_of(self, engine: Engine) -> Sequence[Target]:
        """One target for each of the engine's ranks."""
        return self.targets.by_engine[engine]

    def cached_blocks(self, engine: Engine) -> int:
        return sum(len(target.cache) for target in self.targets_of(engine))

    def prefill_speed(self, engine: Engine) -> float:
        """Tokens per second over all ranks, or 0 if that has not been measured."""
        return sum(each.backlog.speed for each in self.targets_of(engine) if each.backlog.measured)

    # Operator actions

    def configure(self, settings: RoutingSettings) -> None:
        self.settings, self.policy = settings, policy_for(settings)
        self.targets.divide_index(settings.max_index_blocks)

    def list_engines(self, names: Sequence[str]) -> None:
        """Record the order of the operator's upstreams, by which the bucket policy groups them."""
        self.targets.listed_names = {name: position for position, name in enumerate(names)}
        self.policy.fleet_changed()

    def forget_caches(self) -> None:
        """Empty the prefix index and the KV memory models."""
        for target in self.targets.by_number.values():
            target.forget_cache()

    # Engine events

    def engine_joined(self, engine: Engine) -> None:
        self.targets.add(engine)
        self._other_attempts[engine] = OtherAttempts(self.targets_of(engine), self._rng)
        self.refresh(engine)
        self._eligibility_changed(engine)

    def engine_changed(self, engine: Engine) -> None:
        """Apply a change to the engine's profile, its condition or other replicas' load on it."""
        if engine not in self.targets.by_engine:
            return
        if len(self.targets_of(engine)) != max(engine.ranks, 1):
            self.targets.remove(engine)
            self.engine_joined(engine)
        changed = [target.sync() for target in self.targets_of(engine)]
        self.refresh(engine)
        if any(changed):
            self._eligibility_changed(engine)

    def engine_left(self, engine: Engine) -> None:
        """Remove the engine's targets. Its leases are released afterwards."""
        self.targets.remove(engine)
        del self._other_attempts[engine]
        self._eligibility_changed(engine)

    def cache_changed(self, engine: Engine, changes: CacheChanges) -> None:
        for rank, target in enumerate(self.targets_of(engine)):
            if changes.cleared:
                target.forget_cache()
            if rank == changes.rank:
                target.cache.apply(changes)

    def load_changed(self, engine: Engine) -> None:
        loads = engine.load.ranks or [engine.load]
        for target, load in zip(self.targets_of(engine), loads, strict=False):
            if target.memory is not None and 0 <= load.kv_usage <= 1:
                # The gauge cannot tell background work, which yields its memory, from the rest.
                has_background = engine.background or target.background_elsewhere
                target.memory.note_usage(0 if has_background else load.kv_usage)
        self.refresh(engine)

    def other_attempts_changed(self, engine: Engine, events: Sequence[OtherAttempt]) -> None:
        now = self._clock.now()
        self._other_attempts[engine].apply(events, now)
        # Older events are history, and may be this replica's own attempts from before a restart.
        if events[-1].seconds_ago == 0:
            self.other_replica_seen_at = now
        self.refresh(engine)

    def refresh(self, engine: Engine) -> None:
        """Recompute which sets the engine's targets belong to. Ignores an engine that has left."""
        now = self._clock.now()
        for target in self.targets.by_engine.get(engine, ()):
            self.targets.refresh(target, now)

    def _eligibility_changed(self, engine: Engine) -> None:
        for target in self.targets.by_engine.get(engine, ()):
            self.kv.configure(target)
        self.eligibility.invalidate()
        self.policy.fleet_changed()
        self.targets.divide_index(self.settings.max_index_blocks)
        pools = self._registry.pools
        self._last_picks = {key: last for key, last in self._last_picks.items() if key[0] in pools}
        for callback in self.on_eligibility_change:
            callback(engine)
