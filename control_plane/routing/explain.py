"""A routing decision, spelt out for an operator."""

from control_plane.routing.bitset import TargetSet
from control_plane.routing.eligibility import context_limit, need_of, objection
from control_plane.routing.placement import Decision
from control_plane.routing.policies.least_tokens import LeastTokens
from control_plane.routing.prompt import BLOCK_TOKENS
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.target import Target
from tokenplane.v1.admin_pb2 import ExplainRouteResponse
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL


def explain(decision: Decision, settings: RoutingSettings) -> ExplainRouteResponse:
    demand = decision.demand
    reply = ExplainRouteResponse(
        model=demand.pool.name, policy=settings.policy_in_force, prompt_tokens=demand.prompt_tokens
    )
    if pick := decision.pick(settings, may_hold=True):
        reply.MergeFrom(
            ExplainRouteResponse(
                engine=pick.account.engine.name,
                rank=pick.account.rank,
                prefill_engine=pick.prefill.engine.name if pick.prefill else "",
                prefill_rank=pick.prefill.rank if pick.prefill else None,
            )
        )
    scores = _scores(decision)
    accounts = decision.targets.by_number.values()
    for account in sorted(accounts, key=lambda each: (each.engine.name, each.rank)):
        cached = account.cache.match(demand.prefix_hashes) * BLOCK_TOKENS
        candidate = reply.candidates.add(
            engine=account.engine.name,
            rank=account.rank,
            role=account.engine.role,
            cached_tokens=min(cached, demand.prompt_tokens),
        )
        if account in scores:
            candidate.score = scores[account]
        else:
            candidate.excluded = _reason(account, decision)
    return reply


def _scores(decision: Decision) -> dict[Target, float]:
    """Decode engines are always chosen by their active tokens."""
    whole, pairs = decision.ways()
    prefills: TargetSet = 0
    decodes: TargetSet = 0
    for pair in pairs:
        prefills, decodes = prefills | pair.prefill, decodes | pair.decode
    scores: dict[Target, float] = {}
    for role, eligible in (ROLE_MIXED, whole), (ROLE_PREFILL, prefills), (ROLE_DECODE, decodes):
        if free := decision.free(eligible) & ~decision.crowded:
            policy = LeastTokens() if role == ROLE_DECODE else decision.policy
            accounts, offer = decision.targets.listed(free), decision.offer(eligible, free, role)
            scores.update(zip(accounts, policy.scores(offer, accounts), strict=True))
    return scores


def _reason(account: Target, decision: Decision) -> str:
    engine, targets, demand = account.engine, decision.targets, decision.demand
    need = need_of(demand)
    if reason := objection(engine, need) or engine.halted:
        return reason
    if demand.rank is not None and account.rank not in (None, demand.rank):
        return "the client asks for another rank"
    for members, reason in (
        (targets.full, "at its capacity"),
        (targets.busy, "answered busy a moment ago"),
        (targets.unhealthy, "its breaker has tripped" if engine.breaker.tripped else "is silent"),
        (decision.crowded, "would evict a live conversation"),
        (decision.plan.cold, "would have to load the model"),
    ):
        if members & account.bit:
            return reason
    if context_limit(engine, demand.pool) < need.wanted_context:
        return "its context may be too small"
    return "has no partner for this request"
