"""The placement decision: send a request now, make it wait, or refuse it.

`place` is a pure function. The scheduler acts on its result, and `explain` prints it.

Besides waiting because no engine is free, a request may be *held*: kept back from an engine that
would accept it, because it will be better served a little later. The queue decides through `Terms`
which holds apply, and lifts them rather than let the request fail.

A new reason to wait needs a name in `WaitFor`, its rule in `place`, and a `PlacementWait` of that
name in the `queue` package.
"""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from control_plane.fleet.engine import SHORT_COOLDOWN
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import Eligible, supports
from control_plane.routing.selection import FleetView, Placement, Selection
from control_plane.routing.settings import RoutingSettings
from data_plane.contract.failure import Failure
from data_plane.contract.steering import RANK_HEADER
from data_plane.contract.wording import duration_text
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_UNSUPPORTED

WaitFor = Literal["engine", "kv_memory", "background"]


class Wait(Struct, frozen=True):
    reason: WaitFor
    #: The targets that lack the free KV capacity for the request.
    crowded: TargetSet
    #: For "kv_memory": the most seconds, from the request's arrival, that the hold is worth.
    worth_seconds: float = math.inf


Decision = Placement | Wait | Failure


class Terms(Struct, frozen=True):
    """What the queue allows for one request. With the defaults, any accepting engine will do."""

    #: Hold the request while all free targets are backlogged or saturated.
    may_hold: bool = False
    #: Hold the request while prefilling it would evict a live conversation on every target.
    may_wait_for_kv: bool = False
    #: Other requests already wait for the free KV capacity, so this one must not use it.
    kv_is_reserved: bool = False
    #: The request is suspected of crashing engines, and must not run beside another suspect.
    needs_isolation: bool = False
    #: The request is not waiting yet. Once it waits, only the queue refuses it.
    may_refuse: bool = False
    #: The request has already run or been held, so an engine's Retry-After does not refuse it.
    is_protected: bool = False
    #: Other background requests already wait for the spare capacity.
    spare_is_reserved: bool = False


def place(demand: Demand, fleet: FleetView, terms: Terms) -> Decision:
    if demand.facts.is_background:
        return _place_in_background(demand, fleet, terms)
    targets = fleet.targets
    selection = Selection(demand, fleet, targets.with_suspects if terms.needs_isolation else 0)
    if (
        terms.may_wait_for_kv
        and fleet.kv.protected
        and _is_worth_holding_for_kv(demand, fleet)
        and not selection.exclude_crowded(may_use_free=not terms.kv_is_reserved)
    ):
        seconds = fleet.kv.longest_hold(demand, selection.crowded)
        if fleet.now < demand.arrived_at + seconds:
            return Wait("kv_memory", selection.crowded, seconds)
        selection.crowded = 0

    held = 0
    if terms.may_hold and not demand.resumes:
        held = targets.saturated
        if fleet.policy.holds:
            held |= targets.backlogged & targets.measured
    if (placement := selection.pick(held)) is not None:
        return placement

    if terms.may_refuse and (refusal := _refusal(demand, fleet, selection.eligible, terms)):
        return refusal
    return Wait("engine", selection.crowded)


def _place_in_background(demand: Demand, fleet: FleetView, terms: Terms) -> Decision:
    """Let the policy pick among the targets that have spare capacity: see `background/`."""
    targets, spare = fleet.targets, fleet.spare
    fleet = replace(fleet, last_picks=spare.last_picks)
    excluded = spare.closed | targets.unhealthy | targets.saturated
    excluded |= targets.with_suspects if terms.needs_isolation else 0
    while not terms.spare_is_reserved and (picked := Selection(demand, fleet, excluded).pick(0)):
        used = filter(None, (picked.target, picked.prefill))
        if not (
            crowded := sum(x.bit for x in used if not spare.of(x).has_kv_for(demand, fleet.now))
        ):
            return picked
        excluded |= crowded
    # With no eligible engines given, no Retry-After refuses it.
    refusal = terms.may_refuse and _refusal(demand, fleet, Eligible(0, (), 0, 0), terms)
    return refusal or Wait("background", 0)


def kv_hold_ends_at(demand: Demand, settings: RoutingSettings) -> float:
    """When a wait for KV memory ends. Half of the request's time is left for its answer."""
    half = (demand.deadline - demand.arrived_at) / 2
    return demand.arrived_at + min(settings.max_hold_time, half)


def _is_worth_holding_for_kv(demand: Demand, fleet: FleetView) -> bool:
    if demand.resumes or not fleet.policy.holds:
        return False
    return fleet.now < kv_hold_ends_at(demand, fleet.settings)


def _refusal(demand: Demand, fleet: FleetView, eligible: Eligible, terms: Terms) -> Failure | None:
    """The error for a request that waiting would not help."""
    facts, model, engines = demand.facts, demand.pool.name, demand.pool.engines
    if engines and not any(supports(engine, facts.operation) for engine in engines):
        return Failure(REASON_UNSUPPORTED, f"no engine of the model {model!r} serves this route")
    if _lacks_only_the_rank(demand, fleet):
        why = f"no engine or pair of {model!r} has data-parallel rank {facts.rank}"
        return Failure.invalid(why, RANK_HEADER)
    if not terms.is_protected and (seconds := _cooldown(eligible, fleet)) > SHORT_COOLDOWN:
        why = f"all engines of {model!r} are busy, and ask for a retry in {duration_text(seconds)}"
        return Failure(REASON_BUSY, why, retry_after=seconds)
    return None


def _lacks_only_the_rank(demand: Demand, fleet: FleetView) -> bool:
    can_serve = fleet.eligibility.can_serve
    if demand.facts.rank is None or can_serve(demand, even_halted=True):
        return False
    return can_serve(replace(demand, facts=replace(demand.facts, rank=None)), even_halted=True)


def _cooldown(eligible: Eligible, fleet: FleetView) -> float:
    """If all eligible engines have answered "busy", the seconds until the first accepts work."""
    if not eligible or eligible.prefillers & ~fleet.targets.busy:
        return 0
    busy = fleet.targets.listed(eligible.prefillers)
    return min(target.engine.health.busy_until for target in busy) - fleet.now
