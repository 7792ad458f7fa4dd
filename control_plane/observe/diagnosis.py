"""Derives the list of current problems from a fleet status that is merged over all replicas.

`tokenplane status`, `tokenplane top` and the dashboard display this list and add nothing to it, so
a new kind of problem is added only here.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from control_plane.observe.rates import KEPT_SECONDS
from control_plane.observe.wording import headline, replica_text
from data_plane.contract.names import OTHER_FIELDS
from data_plane.contract.weights import weights_versions
from data_plane.contract.wording import FAULTY_STATES, counted, waits_for
from tokenplane.v1.admin_pb2 import GetFleetResponse
from tokenplane.v1.history_pb2 import (
    EVENT_KIND_REPLICA_STARTED,
    TIMELINE_FILTER_FAILED,
    WAIT_REASON_SPARE_CAPACITY,
    FleetEvent,
    ListTimelinesRequest,
)
from tokenplane.v1.overview_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Problem
from tokenplane.v1.profile_pb2 import ROLE_PREFILL

_MAX_NAMES = 3
_REFUSALS = {
    "unauthenticated": "for lack of a valid API key",
    "over_limit": "by a rate limit or quota",
    "invalid_request": "as invalid",
    "too_large": "as too large",
    "not_found": "for naming something that does not exist",
    "unavailable": "for lack of an engine or of capacity",
}
# For other reasons, the facade may refuse a request before it has a timeline.
_REFUSALS_WITH_TIMELINES = ("over_limit", "unavailable", "timeout")

_error = partial(Problem, severity=SEVERITY_ERROR)
_warning = partial(Problem, severity=SEVERITY_WARNING)


def diagnose(fleet: GetFleetResponse) -> None:
    """Fill in `fleet.partial`, and `fleet.problems`: shortages, other errors, other warnings."""
    for checks in (
        (_of_capacity,),
        (_of_processes, _of_requests, _of_weights, _of_engines),
    ):
        problems = [problem for check in checks for problem in check(fleet)]
        fleet.problems.extend(sorted(problems, key=lambda each: each.severity != SEVERITY_ERROR))
    if note := _gap_in_figures(fleet):
        fleet.partial.CopyFrom(note)


def _gap_in_figures(fleet: GetFleetResponse) -> Problem | None:
    """Each replica keeps its own counts, events and timelines, which end with its process."""
    if fleet.missed:
        missed = _some([replica_text(each.replica) for each in fleet.missed])
        return _warning(summary=f"Figures are partial, because {missed} did not answer")
    if not fleet.replicas:
        return None
    # A replica that is added to running ones leaves no gap.
    oldest = min(fleet.replicas, key=lambda each: each.start_time.ToNanoseconds())
    start = FleetEvent(kind=EVENT_KIND_REPLICA_STARTED, time=oldest.start_time, replica=oldest.name)
    gaps = [start, *(x.last_departure for x in fleet.replicas if x.HasField("last_departure"))]
    gap = max(gaps, key=lambda each: each.time.ToNanoseconds())
    if fleet.time.seconds - gap.time.seconds >= KEPT_SECONDS:
        return None
    return _warning(
        summary=f"Figures are partial, because {headline(gap)}",
        time=gap.time,
        detail="rates, events and timelines "
        + ("begin then" if gap is start else "lack what it had recorded"),
    )


def _of_processes(fleet: GetFleetResponse) -> Iterator[Problem]:
    for missed in fleet.missed:
        yield _error(summary=f"Replica {missed.replica} did not answer", detail=missed.error)
    for replica in fleet.replicas:
        if replica.store_error:
            yield _error(summary=f"{replica.name} cannot use the store", detail=replica.store_error)
    yield from {x.summary: x for each in fleet.replicas for x in each.key_problems}.values()
    for each in fleet.config_problems:
        if error := each.state.error:
            yield _error(summary=f"{each.process} keeps its earlier settings", detail=error)
        if keys := each.state.needs_restart:
            yield _warning(summary=f"{each.process} needs a restart for {', '.join(keys)}")
    for change in fleet.changes:
        if change.overridden:
            summary = f"A change by RPC ({change.summary}) was undone"
            yield _warning(summary=summary, time=change.time, detail=change.overridden)


def _of_capacity(fleet: GetFleetResponse) -> Iterator[Problem]:
    for model in fleet.models:
        lost = sum(model.name in each.models for each in fleet.lost)
        cause = f"it has lost {counted(lost, 'engine')}" if lost else ""
        # An expected model without engines is a problem only while it has requests.
        if not model.ready_engines and (model.engines or model.demand_engines):
            yield _error(summary=f"{model.name} has no ready engine", detail=cause)
        for wait in (each for each in model.waits if each.reason != WAIT_REASON_SPARE_CAPACITY):
            requests = counted(wait.requests, "request")
            yield _warning(
                summary=f"{model.name} has {requests} waiting for {waits_for(wait.reason)}",
                detail=cause,
            )


def _of_requests(fleet: GetFleetResponse) -> Iterator[Problem]:
    failed = partial(ListTimelinesRequest, filter=TIMELINE_FILTER_FAILED)
    served = {model.name for model in fleet.models if model.engines}
    for name, count in sorted(fleet.recent.unknown_models.items(), key=lambda x: (-x[1], x[0])):
        is_named = name != OTHER_FIELDS
        yield _warning(
            summary=f"{counted(count, 'request')} for {name if is_named else 'other models'} got "
            "404 in the last 5 minutes",
            detail="it had no engine then, or the API key may not use it"
            if name in served
            else f"no engine serves {'that model' if is_named else 'them'}",
            requests=failed(model=name if is_named else ""),
        )
    for reason, count in sorted(fleet.recent.refusals.items()):
        yield _warning(
            summary=f"{counted(count, 'request')} {'was' if count == 1 else 'were'} refused "
            f"{_REFUSALS.get(reason, f'({reason})')} in the last 5 minutes",
            requests=failed() if reason in _REFUSALS_WITH_TIMELINES else None,
        )
    for model in fleet.models:
        if model.recent.failures:
            requests = counted(model.recent.failures, "request")
            yield _warning(
                summary=f"{requests} to {model.name} failed in the last 5 minutes",
                requests=failed(model=model.name),
            )
        for cause, count in sorted(model.recent.relayed.items()):
            yield _warning(
                summary=f"{model.name} relayed {counted(count, 'request')} in the last 5 minutes "
                f"because of {cause}",
                detail="a relayed answer does not survive an engine failure",
            )


def _of_engines(fleet: GetFleetResponse) -> Iterator[Problem]:
    if len(fleet.lost) > _MAX_NAMES:
        yield _error(
            summary=f"{len(fleet.lost):,} engines were lost, the last",
            time=fleet.lost[-1].time,
            detail=_some([lost.name for lost in reversed(fleet.lost)]),
        )
    else:
        for lost in reversed(fleet.lost):
            yield _error(summary=f"{lost.name} was lost", time=lost.time, detail=lost.cause)
    down = [upstream for upstream in fleet.upstreams if upstream.state == "down"]
    # Each replica reports its own view of an upstream.
    for url, reason in dict.fromkeys((upstream.url, upstream.reason) for upstream in down):
        yield _error(summary=f"Upstream {url} is down", detail=reason)
    reported = {upstream.engine for upstream in down}
    for engine in fleet.engines:
        name, condition = engine.profile.name, engine.condition
        is_faulty = engine.state in FAULTY_STATES
        # The state of a drained or paused engine does not show that it is also unhealthy.
        if (is_faulty or condition.trouble) and name not in reported:
            state = engine.state if is_faulty else "unhealthy"
            yield _error(summary=f"{name} is {state}", detail=condition.trouble)
        if condition.drained and condition.drain_reason:
            yield _warning(summary=f"{name} is drained", detail=condition.drain_reason)
        if engine.without_partner:
            partner = "decode" if engine.profile.role == ROLE_PREFILL else "prefill"
            yield _warning(
                summary=f"{name} has no partner",
                detail=f"no {partner} engine shares its model, weights version, --kv-group and a "
                "transfer method",
            )


def _of_weights(fleet: GetFleetResponse) -> Iterator[Problem]:
    """Report each model whose engines cannot all continue each other's answers."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    descriptions, parents = {}, {}
    for profile in (engine.profile for engine in fleet.engines):
        versions = weights_versions(profile)
        for model in profile.models:
            declared = profile.weights_version and f"version {profile.weights_version}"
            reported = model.weights_identity or "unknown weights"
            key = model.name, versions[model.name]
            descriptions[key] = reported if model.parent else declared or reported
            groups[model.name][versions[model.name]].append(profile.name)
            parents[model.name] = model.parent
    for name, by_version in sorted(groups.items()):
        if len(by_version) < 2 or len(groups.get(parents[name], ())) > 1:
            continue  # An adapter differs wherever its base model does, which is reported.
        listed = [f"{descriptions[name, x]} on {_some(names)}" for x, names in by_version.items()]
        remedy = (
            "Load the adapter from the same source on each"
            if parents[name]
            else "If the weights are the same, give the engines the same --weights-version"
        )
        yield _warning(
            summary=f"{name} has limited failover, because an answer continues only on the same "
            "weights",
            detail=f"{_some(listed, '; ')}. {remedy}",
        )


def _some(items: list[str], separator: str = ", ") -> str:
    more = len(items) - _MAX_NAMES
    return separator.join(items[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
