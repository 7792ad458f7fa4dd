"""Which engines and prefill/decode pairs could serve a request, regardless of their load.

Eligibility depends only on a request's `Requirements`, which most requests share. So it is computed
with one scan of the pool, and cached until an engine joins, leaves, halts or changes its profile.

A *target* is an engine or one of its data-parallel ranks. A *halted* engine is attached but out of
service, for example drained, paused or unhealthy.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from control_plane.admission.facts import Operation
from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import Demand
from control_plane.routing.targets import Targets
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL

_MAX_CACHED = 1024


class Requirements(Struct, frozen=True):
    """The fields of a `Demand` that decide eligibility. The defaults describe a plain request."""

    pool: Pool
    operation: Operation | str = Operation.GENERATE
    is_splittable: bool = True
    weights_version: str | None = None
    resume_capability: int = 0
    engine_name: str = ""
    min_context: int = 0
    #: The smallest of the pool's context limits that surely fits the request.
    wanted_context: float = 0
    rank: int | None = None


class Pair(NamedTuple):
    """Any of these prefill targets can hand off to any of these decode targets, by `method`."""

    prefill: TargetSet
    decode: TargetSet
    method: str


@dataclass(frozen=True, slots=True)
class Eligible:
    """The targets that meet some requirements. False if there is no way to serve the request."""

    mixed: TargetSet
    pairs: tuple[Pair, ...]
    #: Prefill and decode targets that can serve a whole request if they have to.
    alone: TargetSet
    #: Targets that would have to load the model first.
    cold: TargetSet

    @property
    def prefillers(self) -> TargetSet:
        """The targets that may have to prefill the prompt."""
        members = self.mixed | self.alone
        for pair in self.pairs:
            members |= pair.prefill
        return members

    def __bool__(self) -> bool:
        return bool(self.mixed or self.pairs or self.alone)


def requirements_of(demand: Demand) -> Requirements:
    facts = demand.facts
    wanted: float = 0
    if len(limits := demand.pool.context_limits) > 1:
        tokens = demand.context_tokens
        wanted = min((limit for limit in limits if limit >= tokens), default=math.inf)
    return Requirements(
        demand.pool,
        facts.operation,
        facts.is_splittable,
        demand.weights_version,
        demand.resume_capability,
        demand.engine_name,
        demand.min_context,
        wanted,
        facts.rank,
    )


def supports(engine: Engine, operation: Operation | str) -> bool:
    if isinstance(operation, str):
        return operation in engine.abilities.relay_paths
    return operation is not Operation.EMBED or engine.abilities.embeds


def why_ineligible(engine: Engine, needs: Requirements) -> str:
    """The reason that `explain` shows, or "" if the engine meets the requirements."""
    if needs.pool.name not in engine.models:
        return "serves other models"
    if not supports(engine, needs.operation):
        return "does not serve this route"
    if needs.engine_name not in ("", engine.name):
        return "another engine holds the request's state"
    if needs.weights_version not in (None, engine.weights_versions[needs.pool.name]):
        return "has different weights from the partial answer"
    if engine.resume_capability < needs.resume_capability:
        return "cannot continue the partial answer"
    if context_limit(engine, needs.pool) < needs.min_context:
        return "its context is too small"
    if needs.rank is not None and 0 < engine.ranks <= needs.rank:
        return "lacks the rank that the client asks for"
    return ""


def context_limit(engine: Engine, pool: Pool) -> float:
    return engine.models[pool.name].context_limit or math.inf


class Eligibility:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._cache: dict[Requirements, Eligible] = {}
        self._partnered: dict[Pool, TargetSet] = {}

    def __getitem__(self, needs: Requirements) -> Eligible:
        """The eligible targets among the engines that are not halted."""
        if (eligible := self._cache.get(needs)) is None:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            eligible = self._cache[needs] = self._compute(needs)
        return eligible

    def invalidate(self) -> None:
        self._cache.clear()
        self._partnered.clear()

    def can_serve(self, demand: Demand, even_halted: bool) -> bool:
        """Whether some attached engine or pair could take the request, now or once it is free."""
        needs = requirements_of(demand)
        engines = [
            each
            for each in demand.pool.engines
            if each not in demand.barred
            and (even_halted or not each.halted)
            and not why_ineligible(each, needs)
        ]
        return bool(self._among(engines, needs))

    def partnered(self, pool: Pool) -> TargetSet:
        """The prefill and decode targets that have a compatible partner, halted or not."""
        if pool not in self._partnered:
            self._partnered[pool] = 0
            for pair in self._pairs(pool, pool.engines):
                self._partnered[pool] |= pair.prefill | pair.decode
        return self._partnered[pool]

    def _compute(self, needs: Requirements) -> Eligible:
        # Lengths are estimates, so a request that seems to fit no context goes to the largest.
        pool = needs.pool
        usable = [each for each in pool.engines if not (each.halted or why_ineligible(each, needs))]
        limits = {min(context_limit(each, pool), needs.wanted_context) for each in usable}
        for limit in sorted(limits, reverse=True):
            if eligible := self._among(
                [e for e in usable if context_limit(e, pool) >= limit], needs
            ):
                return eligible
        return self._among([], needs)

    def _among(self, engines: list[Engine], needs: Requirements) -> Eligible:
        members = partial(self._targets.members, rank=needs.rank)
        mixed = members(each for each in engines if each.role == ROLE_MIXED)
        alone = members(each for each in engines if each.abilities.works_alone)
        if not needs.is_splittable:
            alone = alone or members(engines)
        cold = members(each for each in engines if each.models[needs.pool.name].cold)
        pairs = tuple(self._pairs(needs.pool, engines, needs.rank)) if needs.is_splittable else ()
        return Eligible(mixed, pairs, alone & ~mixed, cold)

    def _pairs(
        self, pool: Pool, engines: Iterable[Engine], rank: int | None = None
    ) -> Iterator[Pair]:
        """Partners share their weights, their KV group and a transfer method.

        A prefill engine's pairs come in the order in which it prefers its methods.
        """
        prefills: dict[tuple[str, str, tuple[str, ...]], TargetSet] = defaultdict(int)
        decodes: dict[tuple[str, str, str], TargetSet] = defaultdict(int)
        for engine in engines:
            if engine.role == ROLE_MIXED:
                continue
            bits, group = self._targets.members([engine], rank), engine.profile.kv_group
            methods = tuple(transfer.method for transfer in engine.profile.transfers)
            weights = engine.weights_versions[pool.name]
            if engine.role == ROLE_PREFILL:
                prefills[weights, group, methods] |= bits
            for method in methods if engine.role == ROLE_DECODE else ():
                decodes[weights, group, method] |= bits
        for (weights, group, methods), prefill in prefills.items():
            for method in methods:
                if decode := decodes[weights, group, method]:
                    yield Pair(prefill, decode, method)
