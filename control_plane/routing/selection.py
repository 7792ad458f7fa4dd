"""Narrows a request's eligible targets to the candidates from which the policy picks.

A request can be served in up to three modes: by a mixed engine, by a prefill/decode pair, or by a
prefill or decode engine alone.

1. Each target has a penalty. One that has already failed this request is worse than an untried one,
   and an unhealthy one is worse still. A mode's penalty is that of its best targets.
2. Only the modes with the lowest penalty are used, and only their best targets. If all of those are
   full, the request waits for them rather than go to a worse one.
3. If both a mixed engine and a pair are free, a short prefill goes to the mixed engine and a long
   one to the pair.
4. The policy picks among the free targets. For a pair it picks the prefill target, and the partner
   with the fewest active tokens decodes.

All sets of targets are bitsets, so no step scans the fleet.
"""

from collections.abc import Callable
from random import Random

from msgspec import Struct

from control_plane.routing.background.capacity import SpareCapacity
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import Eligibility, Pair, requirements_of
from control_plane.routing.kv_capacity import KvCapacity
from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.target import Target
from control_plane.routing.targets import Targets
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Role

#: The number of the target that was picked last, by model and role.
LastPicks = dict[tuple[str, Role.ValueType], int]

# Penalties add up, and the lowest wins.
_AVOIDED, _UNHEALTHY, _NO_TARGET = 2, 6, 99
# Above _AVOIDED, so that an engine works outside its role only when the pairs are really broken.
_OUT_OF_ROLE = 3


class FleetView(Struct, frozen=True):
    """The fleet at one moment. A placement only reads it, apart from drawing from `rng`."""

    settings: RoutingSettings
    policy: Policy
    targets: Targets
    eligibility: Eligibility
    kv: KvCapacity
    spare: SpareCapacity
    last_picks: LastPicks
    rng: Random
    now: float


class Placement(Struct, frozen=True):
    """Where to send a request. It has no effect until `FleetState.commit` applies it."""

    #: The target that generates the answer.
    target: Target
    #: Set for a prefill/decode pair, with the KV transfer method.
    prefill: Target | None
    method: str
    #: The targets that were passed over for lack of free KV capacity.
    crowded: TargetSet
    #: The policy's state updates.
    on_commit: list[Callable[[], None]]


class Selection:
    """The working state of one placement. The `excluded` targets are treated as full."""

    __slots__ = ("_excluded", "_on_commit", "crowded", "demand", "eligible", "fleet")

    def __init__(
        self, demand: Demand, fleet: FleetView, excluded: TargetSet = 0, crowded: TargetSet = 0
    ) -> None:
        self.demand, self.fleet = demand, fleet
        self.eligible = fleet.eligibility[requirements_of(demand)]
        #: The targets that must not prefill the prompt, since that would evict a live conversation.
        self.crowded = crowded
        self._excluded = excluded
        self._on_commit: list[Callable[[], None]] = []

    def exclude_crowded(self, may_use_free: bool) -> bool:
        """Rule out the targets that lack KV capacity. Returns False if that rules out all."""
        members, pairs = self.best_modes()
        for pair in pairs:
            members |= pair.prefill
        members = self._best(members)[1]
        self.crowded = members ^ self.fleet.kv.able_to_take(self.demand, members, may_use_free)
        return self.crowded != members or not members

    def pick(self, held: TargetSet) -> Placement | None:
        """Returns None if no target is free, or if all free targets are among `held`."""
        eligible, fleet = self.eligible, self.fleet
        single, pairs = eligible.mixed, eligible.pairs
        if pairs or eligible.alone:
            single, pairs = self.best_modes()
        free = self.free(single) & ~self.crowded
        if not free & ~held:
            free = 0
        elif not fleet.policy.holds:  # Such a policy would not weigh the queue inside an engine.
            free &= ~held
        if pairs and not (free and self._is_short_prefill(free)):
            placement = self._pick_pair(pairs, held)
            if placement is not None:
                return placement
        if not free:
            return None
        target = self._choose(self.candidates(single, free, ROLE_MIXED))
        return Placement(target, None, "", self.crowded, self._on_commit)

    def best_modes(self) -> tuple[TargetSet, tuple[Pair, ...]]:
        """The single targets and the pairs of the modes that have the lowest penalty."""
        eligible, penalty = self.eligible, self._penalty
        mixed, alone = penalty(eligible.mixed), penalty(eligible.alone) + _OUT_OF_ROLE
        pairs = {pair: max(penalty(pair.prefill), penalty(pair.decode)) for pair in eligible.pairs}
        best = min(mixed, alone, *pairs.values())
        single = eligible.mixed if mixed == best else eligible.alone if alone == best else 0
        return single, tuple(pair for pair in pairs if pairs[pair] == best)

    def free(self, members: TargetSet) -> TargetSet:
        """The lowest-penalty members that have a free slot, preferring a loaded model."""
        targets = self.fleet.targets
        members = self._best(members)[1] & ~(targets.full | targets.busy | self._excluded)
        return members & ~self.eligible.cold or members

    def candidates(self, eligible: TargetSet, free: TargetSet, role: Role.ValueType) -> Candidates:
        fleet, demand = self.fleet, self.demand
        last = fleet.last_picks.get((demand.pool.name, role), -1)
        return Candidates(
            fleet.targets, demand, eligible, free, last, fleet.now, fleet.rng, self._on_commit
        )

    def _choose(self, candidates: Candidates) -> Target:
        if candidates.free & candidates.free - 1:  # More than one bit is set.
            return self.fleet.policy.choose(candidates)
        return candidates.next_of(candidates.free)

    def _is_short_prefill(self, members: TargetSet) -> bool:
        tokens = self.fleet.targets.least_uncached(self.demand, members)
        return tokens < self.fleet.settings.mixed_prefill_tokens

    def _pick_pair(self, pairs: tuple[Pair, ...], held: TargetSet) -> Placement | None:
        prefills = decodes = eligible = 0
        for pair in pairs:
            eligible |= pair.prefill
            if free := self.free(pair.decode):
                decodes |= free
                prefills |= self.free(pair.prefill) & ~self.crowded
        local_tokens = self.fleet.settings.local_prefill_tokens
        if local_tokens and (alone := decodes & self.eligible.alone):
            decode = self._least_loaded_decode(alone)
            if decode.uncached_tokens(self.demand) < local_tokens:
                return Placement(decode, None, "", self.crowded, self._on_commit)
        # A prefill backlog is no reason to hold a request back from a decode target.
        if not (prefills & ~held and decodes & ~(held & self.fleet.targets.saturated)):
            return None
        prefill = self._choose(self.candidates(eligible, prefills, ROLE_PREFILL))
        pairs = tuple(pair for pair in pairs if pair.prefill & prefill.bit)
        partners = 0
        for pair in pairs:
            partners |= pair.decode & decodes
        decode = self._least_loaded_decode(partners)
        method = next(pair.method for pair in pairs if pair.decode & decode.bit)
        return Placement(decode, prefill, method, self.crowded, self._on_commit)

    def _least_loaded_decode(self, members: TargetSet) -> Target:
        return self.candidates(members, members, ROLE_DECODE).least_tokens(members)

    def _penalty(self, members: TargetSet) -> int:
        return self._best(members)[0]

    def _best(self, members: TargetSet) -> tuple[int, TargetSet]:
        """The lowest penalty among the members, and the members that have it."""
        demand, targets, penalty = self.demand, self.fleet.targets, 0
        if demand.barred:
            members &= ~targets.members(demand.barred)
        if not members:
            return _NO_TARGET, 0
        if members & ~targets.unhealthy:
            members &= ~targets.unhealthy
        else:
            penalty = _UNHEALTHY
        if demand.avoided:
            if not (others := members & ~targets.members(demand.avoided)):
                return penalty + _AVOIDED, members
            members = others
        return penalty, members
