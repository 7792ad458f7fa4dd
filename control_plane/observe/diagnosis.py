"""Derives the list of current problems from a fleet status that is merged over all replicas.

`tokenplane status`, `tokenplane top` and the dashboard display this list and add nothing to it, so
a new kind of problem is added only here.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from data_plane.contract.weights import weights_versions
from data_plane.contract.wording import FAULTY_STATES, counted, waits_for
from tokenplane.v1.admin_pb2 import GetFleetResponse
from tokenplane.v1.overview_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Problem
from tokenplane.v1.profile_pb2 import ROLE_PREFILL

_MAX_NAMES = 3

_error = partial(Problem, severity=SEVERITY_ERROR)
_warning = partial(Problem, severity=SEVERITY_WARNING)


def diagnose(fleet: GetFleetResponse) -> None:
    """Fill in `fleet.problems`, errors first."""
    checks = (_of_processes, _of_models, _of_weights, _of_engines)
    problems = [problem for check in checks for problem in check(fleet)]
    fleet.problems.extend(sorted(problems, key=lambda each: each.severity != SEVERITY_ERROR))


def _of_processes(fleet: GetFleetResponse) -> Iterator[Problem]:
    for missed in fleet.missed:
        yield _error(summary=f"Replica {missed.replica} did not answer", detail=missed.error)
    for replica in fleet.replicas:
        if replica.store_error:
            yield _error(summary=f"{replica.name} cannot use the store", detail=replica.store_error)
    for each in fleet.config_problems:
        if error := each.state.error:
            yield _error(summary=f"{each.process} keeps its earlier settings", detail=error)
        if keys := each.state.needs_restart:
            yield _warning(summary=f"{each.process} needs a restart for {', '.join(keys)}")
    for change in fleet.changes:
        if change.overridden:
            summary = f"A change by RPC ({change.summary}) was undone"
            yield _warning(summary=summary, time=change.time, detail=change.overridden)


def _of_models(fleet: GetFleetResponse) -> Iterator[Problem]:
    for model in fleet.models:
        # An expected model without engines is a problem only while it has requests.
        if not model.ready_engines and (model.engines or model.demand_engines):
            yield _error(summary=f"{model.name} has no ready engine")
        for wait in model.waits:
            requests = counted(wait.requests, "request")
            yield _warning(
                summary=f"{model.name} has {requests} waiting for {waits_for(wait.reason)}"
            )
        if model.recent.failures:
            requests = counted(model.recent.failures, "request")
            yield _warning(summary=f"{requests} to {model.name} failed in the last 5 minutes")
        for cause, count in sorted(model.recent.relayed.items()):
            yield _warning(
                summary=f"{model.name} relayed {counted(count, 'request')} in the last 5 minutes "
                f"because of {cause}",
                detail="a relayed answer does not survive an engine failure",
            )


def _of_engines(fleet: GetFleetResponse) -> Iterator[Problem]:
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
