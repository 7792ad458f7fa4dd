"""Routes: which of its models a public name stands for, for one request.

Each model of a split draws a number from the conversation and its own name, and the best draw for
its weight wins (weighted rendezvous hashing). So every replica picks the same model for every turn,
and when a weight rises, conversations move only to that model.
"""

import math
from collections.abc import Iterable
from random import Random

from xxhash import xxh3_64_intdigest

from control_plane.fleet.registry import Pool, Registry
from control_plane.routing.conversation import conversation_of
from control_plane.routing.demand import Demand
from control_plane.routing.scheduler import Scheduler
from control_plane.settings import RouteSettings
from data_plane.contract.names import OUTSIDE_PREFIX
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request


class Choices:
    """The models of one request's route: those of the split, best first, and then the fallbacks."""

    def __init__(
        self,
        route: RouteSettings,
        request: Request,
        registry: Registry,
        scheduler: Scheduler,
        rng: Random,
    ) -> None:
        self.route, self._registry, self._scheduler = route, registry, scheduler
        self.sides = [name for name, weight in route.weights.items() if weight]
        self._failed: set[Pool] = set()
        if len(self.sides) > 1:
            conversation = conversation_of(request).encode(errors="replace") or rng.randbytes(8)
            seed = xxh3_64_intdigest(conversation, xxh3_64_intdigest(route.name.encode()))
            self.sides.sort(key=lambda name: _draw(name, seed) / route.weights[name])
        if key := request.relay.state_key:  # Only one engine has the previous response.
            holding = registry.models_holding(key)
            self.sides = [x for x in self.sides if x in holding] or self.sides

    @property
    def has_several(self) -> bool:
        return len(self.sides) + len(self.route.fallback) > 1

    def first(self, may_be_down: bool) -> Pool | None:
        """Where the request goes, or waits. Just after a start, no model counts as down."""
        pools = self._pools() if may_be_down else _found(self._registry, self.sides[:1], ())
        return next(filter(self._scheduler.is_up, pools), pools[0] if pools else None)

    def passed_over(self, pool: Pool) -> str:
        """The model that the request would have had, or "" if that is this one."""
        pools = _found(self._registry, self.sides[:1], ())
        return "" if pool in pools else pools[0].name if pools else self.sides[0]

    def while_waiting(self, demand: Demand, now: float) -> Pool | None:
        """Where a request that waits had better go."""
        if not self._scheduler.is_up(demand.pool):
            return next(filter(self._scheduler.is_up, self._pools()), None)
        wait = max(now - demand.arrived_at, self._scheduler.expected_wait(demand))
        if wait < self.route.max_wait:
            return None
        others = (pool for pool in self._fallbacks() if pool is not demand.pool)
        return next(
            (x for x in others if self._scheduler.is_up(x) and self._scheduler.has_room(x)), None
        )

    def after_failure(self, pool: Pool, was_busy: bool) -> Pool | None:
        """A split's other side takes no overflow, or a canary would get more than its share."""
        self._failed.add(pool)
        is_overflow = was_busy and self._scheduler.is_up(pool)
        pools = self._fallbacks() if is_overflow else self._pools()
        return next(filter(self._scheduler.is_up, pools), None)

    def _pools(self) -> list[Pool]:
        pools = _found(self._registry, self.sides, self.route.fallback)
        return [pool for pool in pools if pool not in self._failed]

    def _fallbacks(self) -> list[Pool]:
        pools = _found(self._registry, (), self.route.fallback)
        return [pool for pool in pools if pool not in self._failed]


def pools_of(route: RouteSettings, registry: Registry) -> list[Pool]:
    sides = [name for name, weight in route.weights.items() if weight]
    return _found(registry, sides, route.fallback)


def describe(route: RouteSettings, registry: Registry) -> Model:
    """Any of its models may get the next turn, so no engine can be left to store a response."""
    limits = [max(pool.context_limits, default=0) for pool in pools_of(route, registry)]
    least = min(filter(None, limits), default=0)
    return Model(name=route.name, context_limit=least, stores_no_responses=True)


def _found(registry: Registry, sides: Iterable[str], fallbacks: Iterable[str]) -> list[Pool]:
    """Where the fleet and an outside service have a model of one name, a fallback is the latter."""
    pools = [registry.find(name) or registry.find(OUTSIDE_PREFIX + name) for name in sides]
    pools += [registry.find(OUTSIDE_PREFIX + name) or registry.find(name) for name in fallbacks]
    return [pool for pool in pools if pool is not None]


def _draw(name: str, seed: int) -> float:
    return -math.log((xxh3_64_intdigest(name.encode(), seed) + 1) / 2**64)
