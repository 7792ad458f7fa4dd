"""Who is eligible: the engines and pairs that could serve a kind of request."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import COUNTING, Demand
from control_plane.routing.targets import Targets
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL

# Chat and completions, and SGLang's native route.
_SPLIT_ROUTES = ("", "/generate")
_MOST_PLANS = 1024


class Need(NamedTuple):
    """What requests must have in common to share a plan. The fields are those of `Demand`."""

    pool: Pool
    route: str = ""
    weights_version: str | None = None
    reach: int = 0
    engine_name: str = ""
    least_context: int = 0
    #: The smallest of the pool's context limits that surely holds the request.
    wanted_context: float = 0
    rank: int | None = None


class Pair(NamedTuple):
    """Any of these prefill engines can work with any of these decode engines."""

    prefill: TargetSet
    decode: TargetSet
    method: str


@dataclass(frozen=True, slots=True)
class Plan:
    mixed: TargetSet
    pairs: tuple[Pair, ...]
    #: Prefill and decode engines that can serve the whole request, if they have to.
    alone: TargetSet
    #: Engines that would have to load the model first.
    cold: TargetSet

    @property
    def computing(self) -> TargetSet:
        """The engines that may have to compute a prompt."""
        members = self.mixed | self.alone
        for pair in self.pairs:
            members |= pair.prefill
        return members

    def __bool__(self) -> bool:
        return bool(self.mixed or self.pairs or self.alone)


def need_of(demand: Demand) -> Need:
    wanted: float = 0
    if len(limits := demand.pool.context_limits) > 1:
        tokens = demand.context_tokens
        wanted = min((limit for limit in limits if limit >= tokens), default=math.inf)
    return Need(
        demand.pool,
        demand.route,
        demand.weights_version,
        demand.reach,
        demand.engine_name,
        demand.least_context,
        wanted,
        demand.rank,
    )


def serves_route(engine: Engine, route: str) -> bool:
    if route == "embedding":
        return engine.abilities.embeds
    return route in ("", COUNTING) or route in engine.abilities.relay_paths


def objection(engine: Engine, need: Need) -> str:
    """Why an engine could never take such a request, or ""."""
    if need.pool.name not in engine.models:
        return "serves other models"
    if not serves_route(engine, need.route):
        return "does not serve this route"
    if need.engine_name not in ("", engine.name):
        return "another engine holds the request's state"
    if need.weights_version not in (None, engine.weights_versions[need.pool.name]):
        return "has other weights than the answer so far"
    if engine.reach < need.reach:
        return "cannot go on from where the answer stands"
    if context_limit(engine, need.pool) < need.least_context:
        return "its context is too small"
    if need.rank is not None and 0 < engine.ranks <= need.rank:
        return "lacks the rank that the client asks for"
    return ""


def context_limit(engine: Engine, pool: Pool) -> float:
    return engine.models[pool.name].context_limit or math.inf


class Plans:
    """A plan costs a scan of its pool, and lasts until an engine comes, goes, changes or halts."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._plans: dict[Need, Plan] = {}
        self._partnered: dict[Pool, TargetSet] = {}

    def __getitem__(self, need: Need) -> Plan:
        if (plan := self._plans.get(need)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[need] = self._plan(need)
        return plan

    def forget(self) -> None:
        self._plans.clear()
        self._partnered.clear()

    def partnered(self, pool: Pool) -> TargetSet:
        """The prefill and decode engines that have a partner, halted or not."""
        if pool not in self._partnered:
            self._partnered[pool] = 0
            for pair in self._pairs(pool, pool.engines):
                self._partnered[pool] |= pair.prefill | pair.decode
        return self._partnered[pool]

    def _plan(self, need: Need) -> Plan:
        """Lengths are estimates, so a request that seems to fit nowhere goes to the largest."""
        pool = need.pool
        able = [each for each in pool.engines if not each.halted and not objection(each, need)]
        limits = {min(context_limit(each, pool), need.wanted_context) for each in able}
        for least in sorted(limits, reverse=True):
            if plan := self.among([e for e in able if context_limit(e, pool) >= least], need):
                return plan
        return self.among([], need)

    def among(self, engines: list[Engine], need: Need) -> Plan:
        members = partial(self._targets.members, rank=need.rank)
        splits = need.route in _SPLIT_ROUTES
        mixed = members(each for each in engines if each.role == ROLE_MIXED)
        alone = members(each for each in engines if each.abilities.works_alone)
        if not splits:
            alone = alone or members(engines)
        cold = members(each for each in engines if each.models[need.pool.name].cold)
        pairs = tuple(self._pairs(need.pool, engines, need.rank)) if splits else ()
        return Plan(mixed, pairs, alone & ~mixed, cold)

    def _pairs(
        self, pool: Pool, engines: Iterable[Engine], rank: int | None = None
    ) -> Iterator[Pair]:
        """Each kind of prefill engine lists its methods in its own order of preference."""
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
