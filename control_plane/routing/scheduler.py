"""Places each request on an engine or a pair, or holds it until one has room."""

from random import Random
from typing import Protocol

from control_plane.engine import Engine
from control_plane.registry import Pool, Registry
from control_plane.routing.demand import Demand
from control_plane.routing.ledger import Lease, Route
from control_plane.routing.settings import RoutingSettings
from data_plane.transport.clock import Clock, Timer
from data_plane.transport.failure import Failure
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.admin_pb2 import ExplainRouteResponse
from tokenplane.v1.engine_pb2 import CacheChanges
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL
from tokenplane.v1.step_pb2 import End

_BUSY_SECONDS = 0.05


class Waiter(Protocol):
    """A submitted request. It gets one of the two calls, unless it is withdrawn first."""

    demand: Demand

    def launch(self, route: Route) -> None: ...

    def fail(self, failure: Failure) -> None: ...


class Scheduler:
    def __init__(
        self, settings: RoutingSettings, registry: Registry, clock: Clock, rng: Random
    ) -> None:
        self.settings = settings
        self._registry = registry
        self._clock = clock
        self._rng = rng
        self._queue: dict[Waiter, Timer] = {}

    def submit(self, waiter: Waiter) -> None:
        demand = waiter.demand
        if route := self._route(demand):
            waiter.launch(route)
        elif demand.pool.engines and not any(_able(each, demand) for each in demand.pool.engines):
            why = f"no engine of the model {demand.pool.name!r} serves this route"
            waiter.fail(Failure(error.REASON_UNSUPPORTED, why))
        elif len(self._queue) >= self.settings.max_queue and not demand.resumes:
            waiter.fail(Failure(error.REASON_OVER_LIMIT, "the queue is full (--max-queue)"))
        else:
            left = demand.waiting_since + self.settings.max_waiting_time - self._clock.now()
            self._queue[waiter] = self._clock.call_later(max(left, 0), lambda: self._expire(waiter))

    def withdraw(self, waiter: Waiter) -> None:
        """Safe to call for a request that is not waiting."""
        if timer := self._queue.pop(waiter, None):
            timer.cancel()

    def prefilled(self, lease: Lease) -> None:
        """The attempt's first token has come. Never called for a silent or a prefill attempt."""

    def release(self, lease: Lease, ending: End | None, failure: Failure | None) -> None:
        """End a lease. Called exactly once for each."""
        lease.end()
        if failure is not None and failure.reason == error.REASON_BUSY:
            lease.engine.busy_until = self._clock.now() + _BUSY_SECONDS
            self._clock.call_later(_BUSY_SECONDS * 1.1, self._wake)
        self._wake()

    def can_serve(self, demand: Demand) -> bool:
        """Whether some attached engine could take it, now or after waiting."""
        return any(_fits(engine, demand) for engine in demand.pool.engines)

    def ready(self, pool: Pool) -> bool:
        """Whether some engine or pair of the model takes new work."""
        live = [engine for engine in pool.engines if not engine.halted]
        return any(
            each.role == ROLE_MIXED
            or each.abilities.works_alone
            or any(_method(each, other) for other in live)
            for each in live
        )

    def without_partner(self, engine: Engine) -> bool:
        others = [o for name in engine.models for o in self._registry.pools[name].engines]
        return engine.role != ROLE_MIXED and not any(
            _method(engine, other) or _method(other, engine) for other in others
        )

    def cached_blocks(self, engine: Engine) -> int:
        return 0

    def prefill_speed(self, engine: Engine) -> float:
        return 0.0

    def explain(self, demand: Demand) -> ExplainRouteResponse:
        """Where the request would go, without any side effect."""
        return ExplainRouteResponse(model=demand.pool.name, policy=self.settings.policy)

    def configure(self, settings: RoutingSettings) -> None:
        """Change settings while running. Raises Failure, and changes nothing, if they are wrong."""
        self.settings = settings

    def forget_caches(self) -> None:
        """Empty the prefix index."""

    def engine_joined(self, engine: Engine) -> None:
        """It is in the registry. Its first cache report and `engine_changed` follow."""

    def engine_changed(self, engine: Engine) -> None:
        """Its profile, its condition or its work elsewhere has changed."""
        self._wake()

    def engine_left(self, engine: Engine) -> None:
        """It is out of the registry. Its leases are released after this."""
        self._wake()

    def cache_changed(self, engine: Engine, changes: CacheChanges) -> None:
        """Exact if `engine.abilities.reports_cache`; else prompts that other replicas sent it."""

    def _wake(self) -> None:
        for waiter in list(self._queue):
            if waiter in self._queue and (route := self._route(waiter.demand)):
                self.withdraw(waiter)
                waiter.launch(route)

    def _expire(self, waiter: Waiter) -> None:
        pool = waiter.demand.pool
        if self.settings.max_waiting_time < 0 or any(e.condition.paused for e in pool.engines):
            self._queue[waiter] = self._clock.call_later(1, lambda: self._expire(waiter))
            return
        del self._queue[waiter]
        why = f"no engine of {pool.name!r} was free within {self.settings.max_waiting_time:g} s"
        waiter.fail(Failure(error.REASON_UNAVAILABLE, why))

    def _route(self, demand: Demand) -> Route | None:
        now = self._clock.now()
        fitting = [each for each in demand.pool.engines if _fits(each, demand) and not each.halted]

        def best(engines: list[Engine]) -> Engine | None:
            engines = [each for each in engines if each.breaker.admits(now)] or engines
            engines = [each for each in engines if each not in demand.avoided] or engines
            free = [each for each in engines if not each.full and each.busy_until <= now]
            self._rng.shuffle(free)
            return min(free, key=lambda e: e.active_tokens + e.tokens_elsewhere, default=None)

        prefills = [each for each in fitting if any(_method(each, other) for other in fitting)]
        if prefills and not demand.request.HasField("embedding"):
            prefill = best(prefills)
            decode = prefill and best([each for each in fitting if _method(prefill, each)])
            if not prefill or not decode:
                return None
            leases = Lease(decode, demand, ROLE_DECODE), Lease(prefill, demand, ROLE_PREFILL)
            return Route(*leases, _method(prefill, decode))
        mixed = [each for each in fitting if each.role == ROLE_MIXED]
        engine = best(mixed or [each for each in fitting if each.abilities.works_alone])
        return Route(Lease(engine, demand, ROLE_MIXED)) if engine else None


def _able(engine: Engine, demand: Demand) -> bool:
    request = demand.request
    if request.HasField("relay"):
        return request.relay.path in engine.abilities.relay_paths
    return engine.abilities.embeds or not request.HasField("embedding")


def _fits(engine: Engine, demand: Demand) -> bool:
    return (
        _able(engine, demand)
        and engine not in demand.barred
        and demand.engine_name in ("", engine.name)
        and demand.weights_version in (None, engine.weights_version)
        and (engine.abilities.resumes or not demand.resumes)
        and engine.models[demand.pool.name].context_limit >= demand.least_context
    )


def _method(prefill: Engine, decode: Engine) -> str:
    if (prefill.role, decode.role) != (ROLE_PREFILL, ROLE_DECODE):
        return ""
    if prefill.weights_version != decode.weights_version:
        return ""
    if prefill.profile.kv_group != decode.profile.kv_group:
        return ""
    theirs = {each.method for each in decode.profile.transfers}
    return next((each.method for each in prefill.profile.transfers if each.method in theirs), "")
