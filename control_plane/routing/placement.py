"""Who is preferred: one engine or a pair, and among which engines the policy picks.

A request can be served in up to three ways: by a mixed engine, by a prefill and a decode engine
together, or by one of those two alone. Its `Plan` has the eligible engines for each way.

1. Each way is as good as its best engines. An engine that has failed this request is worse than
   an untried one, and one that is tripped or doubted is worse still. That is its penalty.
2. Only the ways with the least penalty are used, and in them only the engines that have it. If
   all of those are full, the request waits for them, and does not go to a worse one.
3. Where a mixed engine and a pair are both free, a short prefill goes to the mixed engine and a
   long one to the pair.
4. The policy picks among the free engines. For a pair it picks the prefill engine, and the
   partner with the fewest active tokens decodes.

All sets of engines are bits (`members.py`), so no step scans the fleet.
"""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from control_plane.routing.backlog import DEFAULT_SPEED
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import Pair, Plan
from control_plane.routing.kv_capacity import KvCapacity
from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.target import Target
from control_plane.routing.targets import Targets
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Role

#: For each model and leg, the number of the engine that was picked last.
Turns = dict[tuple[str, Role.ValueType], int]

# Penalties. They add up, and the least wins.
_SOUND, _AVOIDED, _RESTING, _NONE = 0, 2, 6, 99
# An engine works outside its role only when the pairs are broken, not after a single fault.
_OUT_OF_ROLE = 3


class Pick(NamedTuple):
    #: The engine that answers.
    account: Target
    prefill: Target | None = None
    method: str = ""


@dataclass(slots=True)
class Decision:
    """One request at one moment. It changes nothing."""

    targets: Targets
    rooms: KvCapacity
    policy: Policy
    turns: Turns
    rng: Random
    demand: Demand
    plan: Plan
    now: float
    on_commit: list[Callable[[], None]]
    #: The engines that may not compute its prompt, since they would evict a live conversation.
    crowded: TargetSet = 0
    #: The engines that run a suspect, if this request is to run apart from those.
    with_suspects: TargetSet = 0

    def mind_kv_memory(self, may_take_room: bool) -> bool:
        """Rule out the crowded engines, and say whether any is left."""
        whole, pairs = self.ways()
        members = whole
        for pair in pairs:
            members |= pair.prefill
        members = self._best(members)[1]
        self.crowded = members ^ self.rooms.able_to_take(self.demand, members, may_take_room)
        return self.crowded != members or not members

    def pick(self, settings: RoutingSettings, may_hold: bool) -> Pick | None:
        """None if the request has to wait. With `may_hold`, also for engines that would take it."""
        plan, targets, held = self.plan, self.targets, 0
        if may_hold and not self.demand.resumes:
            held = targets.backlogged & targets.measured if self.policy.holds else 0
            held |= targets.saturated
        self.with_suspects = targets.with_suspects if may_hold and self.demand.awaits_trial else 0
        whole, pairs = self.ways() if plan.pairs or plan.alone else (plan.mixed, ())
        free = self.free(whole) & ~self.crowded
        if not free & ~held:
            free = 0
        elif not self.policy.holds:  # It would not weigh a queue inside an engine.
            free &= ~held
        if pairs and not (free and self._uncached(free) < settings.mixed_prefill_tokens):
            pick = self._pick_pair(pairs, held, settings.local_prefill_tokens)
            if pick:
                return pick
        return Pick(self._choose(self.offer(whole, free, ROLE_MIXED))) if free else None

    def ways(self) -> tuple[TargetSet, tuple[Pair, ...]]:
        """Engines for the whole request, and pairs, as far as they have the least penalty."""
        plan, penalty = self.plan, self._penalty
        mixed, alone = penalty(plan.mixed), penalty(plan.alone) + _OUT_OF_ROLE
        pairs = {pair: max(penalty(pair.prefill), penalty(pair.decode)) for pair in plan.pairs}
        best = min(mixed, alone, *pairs.values())
        whole = plan.mixed if mixed == best else plan.alone if alone == best else 0
        return whole, tuple(pair for pair in pairs if pairs[pair] == best)

    def free(self, members: TargetSet) -> TargetSet:
        """Those that have room, among those with the least penalty."""
        taken = self.targets.full | self.targets.busy | self.with_suspects
        members = self._best(members)[1] & ~taken
        return members & ~self.plan.cold or members

    def least_prefill(self) -> tuple[int, float]:
        """The tokens to compute on the engine with the best cache, and about how long they take."""
        members = self.plan.computing
        tokens = self._uncached(members)
        if not members:
            return tokens, tokens / DEFAULT_SPEED
        return tokens, tokens / self.offer(members, members, ROLE_MIXED).next_of(
            members
        ).backlog.speed

    def offer(self, eligible: TargetSet, free: TargetSet, role: Role.ValueType) -> Candidates:
        last = self.turns.get((self.demand.pool.name, role), -1)
        return Candidates(
            self.targets, self.demand, eligible, free, last, self.now, self.rng, self.on_commit
        )

    def _choose(self, offer: Candidates) -> Target:
        if offer.free & offer.free - 1:
            return self.policy.choose(offer)
        return offer.next_of(offer.free)

    def _pick_pair(
        self, pairs: tuple[Pair, ...], held: TargetSet, local_tokens: int
    ) -> Pick | None:
        prefills = decodes = eligible = 0
        for pair in pairs:
            eligible |= pair.prefill
            if free := self.free(pair.decode):
                decodes |= free
                prefills |= self.free(pair.prefill) & ~self.crowded
        if local_tokens and (alone := decodes & self.plan.alone):
            decode = self.offer(alone, alone, ROLE_DECODE).least_tokens(alone)
            if decode.uncached_tokens(self.demand) < local_tokens:
                return Pick(decode)
        if not (prefills & ~held and decodes & ~(held & self.targets.saturated)):
            return None
        prefill = self._choose(self.offer(eligible, prefills, ROLE_PREFILL))
        pairs = tuple(pair for pair in pairs if pair.prefill & prefill.bit)
        partners = 0
        for pair in pairs:
            partners |= pair.decode & decodes
        decode = self.offer(partners, partners, ROLE_DECODE).least_tokens(partners)
        return Pick(decode, prefill, next(p.method for p in pairs if p.decode & decode.bit))

    def _uncached(self, members: TargetSet) -> int:
        _, holders = self.targets.index.longest(self.demand.prefix_hashes, members)
        if not holders:
            return self.demand.uncached_tokens(0)
        return self.targets.by_number[holders.bit_length() - 1].uncached_tokens(self.demand)

    def _penalty(self, members: TargetSet) -> int:
        return self._best(members)[0]

    def _best(self, members: TargetSet) -> tuple[int, TargetSet]:
        """The least penalty among these engines, and those that have it."""
        demand, targets, penalty = self.demand, self.targets, _SOUND
        if demand.barred:
            members &= ~targets.members(demand.barred)
        if not members:
            return _NONE, 0
        if members & ~targets.unhealthy:
            members &= ~targets.unhealthy
        else:
            penalty = _RESTING
        if demand.avoided:
            if not (others := members & ~targets.members(demand.avoided - demand.found_full)):
                return penalty + _AVOIDED, members
            members = others
        return penalty, members
