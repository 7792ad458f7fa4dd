"""Routes: a public name that splits traffic over several models, and falls back to others.

The split is weighted rendezvous hashing: each model draws a number from the conversation and its
own name, and the best draw relative to its weight wins. So every replica picks the same model for
every turn of a conversation, and when a weight rises, conversations move only to that model.
"""

import math
from collections.abc import Iterable
from random import Random

from xxhash import xxh3_64_intdigest

from control_plane.admission.conversation import conversation_of
from control_plane.admission.facts import RequestFacts
from control_plane.fleet.registry import Pool, Registry
from control_plane.queue.scheduler import Scheduler
from control_plane.routing.demand import Demand
from control_plane.routing.state import FleetState
from control_plane.settings import RouteSettings
from data_plane.contract.failure import Failure
from data_plane.contract.names import OUTSIDE_PREFIX
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request

# After these failures, another model may still answer.
_BUSY = (error.REASON_BUSY, error.REASON_OVER_LIMIT, error.REASON_UNAVAILABLE)
_BROKEN = (error.REASON_ENGINE_FAILED, error.REASON_ENGINE_LOST, error.REASON_TIMEOUT)
# These mean that a model cannot serve this request. From the request's first choice they are final,
# since a client must learn that its conversation is too long for the model that it asked for.
_UNSUITED = (error.REASON_CONTEXT_EXCEEDED, error.REASON_UNSUPPORTED)


class RouteChoice:
    """A route's models for one request: those of the split, best first, and then the fallbacks."""

    def __init__(
        self,
        settings: RouteSettings,
        request: Request,
        facts: RequestFacts,
        registry: Registry,
        routing: FleetState,
        rng: Random,
    ) -> None:
        self.settings, self._registry, self._is_up = settings, registry, routing.is_up
        self.split = [name for name, weight in settings.weights.items() if weight]
        self._failed: set[Pool] = set()
        self._is_overflow = False
        if len(self.split) > 1:
            conversation = conversation_of(request).encode(errors="replace") or rng.randbytes(8)
            seed = xxh3_64_intdigest(conversation, xxh3_64_intdigest(settings.name.encode()))
            self.split.sort(key=lambda name: _draw(name, seed) / settings.weights[name])
        if facts.state_key:  # Only one engine has the previous response.
            holding = registry.models_holding(facts.state_key)
            self.split = [name for name in self.split if name in holding] or self.split

    @property
    def has_several(self) -> bool:
        return len(self.split) + len(self.settings.fallback) > 1

    def first(self, skip_down: bool) -> Pool | None:
        """The model to start with. `skip_down` is False while engines may still be reconnecting."""
        pools = self._pools() if skip_down else _find(self._registry, self.split[:1], ())
        return next(filter(self._is_up, pools), pools[0] if pools else None)

    def skipped_first_choice(self, pool: Pool) -> str:
        """The name of the request's first choice, or "" if that is `pool`."""
        pools = _find(self._registry, self.split[:1], ())
        return "" if pool in pools else pools[0].name if pools else self.split[0]

    def while_waiting(self, demand: Demand, scheduler: Scheduler, now: float) -> Pool | None:
        """The model that a waiting request should move to, if any."""
        if not self._is_up(demand.pool):
            return next(filter(self._is_up, self._pools()), None)
        if demand.facts.is_background:  # It has asked to wait for spare capacity.
            return None
        if max(now - demand.arrived_at, scheduler.expected_wait(demand)) < self.settings.max_wait:
            return None
        others = (pool for pool in self._fallbacks() if pool is not demand.pool)
        return next((x for x in others if self._is_up(x) and scheduler.has_spare_capacity(x)), None)

    def after_failure(self, pool: Pool, failure: Failure) -> Pool | None:
        """The model to try after `pool` has failed the request, if any."""
        if failure.reason in (*_BUSY, *_BROKEN):
            self._is_overflow = failure.reason in _BUSY and self._is_up(pool)
        elif not (failure.reason in _UNSUITED and self.skipped_first_choice(pool)):
            return None
        self._failed.add(pool)
        # Overflow goes only to fallbacks. Otherwise a canary would get more than its weight.
        pools = self._fallbacks() if self._is_overflow else self._pools()
        return next(filter(self._is_up, pools), None)

    def _pools(self) -> list[Pool]:
        pools = _find(self._registry, self.split, self.settings.fallback)
        return [pool for pool in pools if pool not in self._failed]

    def _fallbacks(self) -> list[Pool]:
        pools = _find(self._registry, (), self.settings.fallback)
        return [pool for pool in pools if pool not in self._failed]


def pools_of(route: RouteSettings, registry: Registry) -> list[Pool]:
    split = [name for name, weight in route.weights.items() if weight]
    return _find(registry, split, route.fallback)


def describe(route: RouteSettings, registry: Registry) -> Model:
    """A route as a model. Any model may get the next turn, so no engine may store a response."""
    limits = [max(pool.context_limits, default=0) for pool in pools_of(route, registry)]
    smallest = min(filter(None, limits), default=0)
    return Model(name=route.name, context_limit=smallest, stores_no_responses=True)


def _find(registry: Registry, split: Iterable[str], fallbacks: Iterable[str]) -> list[Pool]:
    """If the fleet and an external provider share a model name, a fallback means the provider's."""
    pools = [registry.find(name) or registry.find(OUTSIDE_PREFIX + name) for name in split]
    pools += [registry.find(OUTSIDE_PREFIX + name) or registry.find(name) for name in fallbacks]
    return [pool for pool in pools if pool is not None]


def _draw(name: str, seed: int) -> float:
    return -math.log((xxh3_64_intdigest(name.encode(), seed) + 1) / 2**64)
