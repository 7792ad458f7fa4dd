"""Describes a placement decision for `tokenplane explain`: each target's score or exclusion."""

from control_plane.admission.prompt import BLOCK_TOKENS
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import context_limit, requirements_of, why_ineligible
from control_plane.routing.placement import Decision, Wait
from control_plane.routing.policies.least_tokens import LeastTokens
from control_plane.routing.selection import FleetView, Placement, Selection
from control_plane.routing.target import Target
from data_plane.contract.failure import Failure
from tokenplane.v1.admin_pb2 import ExplainRouteResponse
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL


def explain(decision: Decision, demand: Demand, fleet: FleetView) -> ExplainRouteResponse:
    prompt, policy = demand.prompt, fleet.settings.policy_in_force
    reply = ExplainRouteResponse(model=demand.pool.name, policy=policy, prompt_tokens=prompt.tokens)
    match decision:
        case Placement(target=target, prefill=prefill):
            chosen = ExplainRouteResponse(
                engine=target.engine.name,
                rank=target.rank,
                prefill_engine=prefill.engine.name if prefill else "",
                prefill_rank=prefill.rank if prefill else None,
            )
            reply.MergeFrom(chosen)
        case Wait(reason=reason):
            reply.waits_for_kv_memory = reason == "kv_memory"
        case Failure():
            reply.refusal = decision.message
    crowded = 0 if isinstance(decision, Failure) else decision.crowded
    selection = Selection(demand, fleet, crowded=crowded)
    scores = _scores(selection)
    for target in sorted(fleet.targets.by_number.values(), key=lambda x: (x.engine.name, x.rank)):
        candidate = reply.candidates.add(
            engine=target.engine.name,
            rank=target.rank,
            role=target.engine.role,
            cached_tokens=min(target.cache.match(prompt.hashes) * BLOCK_TOKENS, prompt.tokens),
        )
        if target in scores:
            candidate.score = scores[target]
        else:
            candidate.excluded = _why_excluded(target, selection)
    return reply


def _scores(selection: Selection) -> dict[Target, float]:
    single, pairs = selection.best_modes()
    prefills: TargetSet = 0
    decodes: TargetSet = 0
    for pair in pairs:
        prefills, decodes = prefills | pair.prefill, decodes | pair.decode
    scores: dict[Target, float] = {}
    for role, eligible in (ROLE_MIXED, single), (ROLE_PREFILL, prefills), (ROLE_DECODE, decodes):
        if free := selection.free(eligible) & ~selection.crowded:
            # Decode targets are chosen by their active tokens under every policy.
            policy = LeastTokens() if role == ROLE_DECODE else selection.fleet.policy
            targets = selection.fleet.targets.listed(free)
            candidates = selection.candidates(eligible, free, role)
            scores.update(zip(targets, policy.scores(candidates, targets), strict=True))
    return scores


def _why_excluded(target: Target, selection: Selection) -> str:
    engine, targets, demand = target.engine, selection.fleet.targets, selection.demand
    needs = requirements_of(demand)
    if reason := why_ineligible(engine, needs) or engine.halted:
        return reason
    if needs.rank is not None and target.rank not in (None, needs.rank):
        return "the client asks for another rank"
    for members, reason in (
        (targets.full, "at its capacity"),
        (targets.busy, "answered busy a moment ago"),
        (targets.unhealthy, "its breaker has tripped" if engine.health.tripped else "is silent"),
        (selection.crowded, "would evict a live conversation"),
        (selection.eligible.cold, "would have to load the model"),
    ):
        if members & target.bit:
            return reason
    if context_limit(engine, demand.pool) < needs.wanted_context:
        return "its context may be too small"
    return "has no partner for this request"
