"""Merges the replicas' partial replies to an admin RPC into one. table.py picks the function.

Each function takes the request and the replies, of which the coordinating replica's comes first.
It also runs on a single reply, because some fields, such as percentiles, are computed only here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from google.protobuf.message import Message

from control_plane.observe.events import merged
from control_plane.observe.rates import add_period, finalize, summed
from control_plane.services.insight import DEFAULT_EVENTS, busiest, timelines_limit
from control_plane.services.usage import COUNTS
from data_plane.contract.wording import waits_for
from tokenplane.v1 import admin_pb2 as pb
from tokenplane.v1 import history_pb2
from tokenplane.v1.overview_pb2 import ModelStatus, TeamStatus
from tokenplane.v1.usage_pb2 import GetUsageResponse, TeamUsage

Item = TypeVar("Item", bound=Message)
Merge = Callable[[Any, Sequence[Any]], Any]


@dataclass(frozen=True)
class Fields:
    """A merge that is given field by field, with each field's name under one of three rules."""

    summed: tuple[str, ...] = ()
    concatenated: tuple[str, ...] = ()
    #: The first reply's value is kept.
    first: tuple[str, ...] = ()

    def __call__(self, _: object, replies: Sequence[Any]) -> Any:
        whole = replies[0]
        for reply in replies[1:]:
            _add(whole, reply, *self.summed)
            for field in self.concatenated:
                getattr(whole, field).extend(getattr(reply, field))
        return whole


def requests(request: pb.ListRequestsRequest, replies: Sequence[Any]) -> Any:
    """The oldest requests of all replicas, up to the limit."""
    whole = Fields(summed=("total",), concatenated=("requests",))(request, replies)
    whole.requests.sort(key=lambda each: -each.age.ToNanoseconds())
    del whole.requests[request.limit or 1000 :]
    return whole


def timelines(request: object, replies: Sequence[Any]) -> Any:
    whole = Fields(concatenated=("stories",))(request, replies)
    whole.stories.sort(key=lambda each: each.time.ToNanoseconds())
    return whole


def listed_timelines(request: history_pb2.ListTimelinesRequest, replies: Sequence[Any]) -> Any:
    whole = Fields(concatenated=("timelines",))(request, replies)
    if request.filter == history_pb2.TIMELINE_FILTER_SLOWEST:
        whole.timelines.sort(key=lambda x: -x.first_token.ToNanoseconds())
    else:
        whole.timelines.sort(key=lambda x: -x.time.ToNanoseconds() - x.duration.ToNanoseconds())
    del whole.timelines[timelines_limit(request) :]
    return whole


def poison(_: object, replies: Sequence[pb.ListPoisonResponse]) -> pb.ListPoisonResponse:
    entries = _unique((x for reply in replies for x in reply.requests), lambda x: x.hash)
    return pb.ListPoisonResponse(requests=sorted(entries, key=lambda x: -x.age.ToNanoseconds()))


def cleared_poison(_: object, replies: Sequence[pb.ClearPoisonResponse]) -> pb.ClearPoisonResponse:
    """Replicas share their poison entries, so a sum would count each entry several times."""
    return max(replies, key=lambda reply: reply.cleared)


def events(
    request: history_pb2.ListEventsRequest, replies: Sequence[history_pb2.ListEventsResponse]
) -> history_pb2.ListEventsResponse:
    listed = merged(event for reply in replies for event in reply.events)
    return history_pb2.ListEventsResponse(events=listed[-(request.limit or DEFAULT_EVENTS) :])


def history(
    _: object, replies: Sequence[history_pb2.GetHistoryResponse]
) -> history_pb2.GetHistoryResponse:
    models = [model for reply in replies for model in reply.models]
    whole = history_pb2.GetHistoryResponse(
        all_models=summed(x for each in models for x in each.periods)
    )
    # Every model gets the same periods, including those in which it had no requests.
    empty = [
        history_pb2.Period(start=each.start, seconds=each.seconds) for each in whole.all_models
    ]
    for name in sorted({model.model for model in models}):
        own = [period for model in models if model.model == name for period in model.periods]
        whole.models.add(model=name, periods=summed(empty + own))
    for periods in (whole.all_models, *(model.periods for model in whole.models)):
        for period in periods:
            finalize(period)
    return whole


def usage(_: object, replies: Sequence[GetUsageResponse]) -> GetUsageResponse:
    shared, separate = _by_usage_source(replies, lambda reply: reply)
    rows: dict[tuple[str, str, str, bool, str], TeamUsage] = {}
    for group, combine in ((shared, _raise_to), (separate, _add)):
        for row in (row for reply in group for row in reply.usage):
            names = row.day, row.team, row.key, row.is_subject, row.model
            if (total := rows.setdefault(names, row)) is not row:
                combine(total, row, *COUNTS)
    used = [*shared, *separate]
    return GetUsageResponse(
        usage=[rows[names] for names in sorted(rows)],
        from_store=all(reply.from_store for reply in used),
        store_is_shared=all(reply.store_is_shared for reply in used),
        partial=max(reply.partial for reply in used),
    )


def _by_usage_source(
    replies: Sequence[Item], source_of: Callable[[Item], GetUsageResponse]
) -> tuple[list[Item], list[Item]]:
    """Split the replies into those that have read a shared store, and those to add to them.

    Each of the first covers every replica, so the largest of their counts is the most recent. They
    also cover a replica that has the same store but could not read it.
    """
    sources = [(reply, source_of(reply)) for reply in replies]
    shared = [reply for reply, x in sources if x.store_is_shared and x.from_store]
    return shared, [reply for reply, x in sources if not (shared and x.store_is_shared)]


def fleet(
    request: pb.GetFleetRequest, replies: Sequence[pb.GetFleetResponse]
) -> pb.GetFleetResponse:
    def each(field: str) -> list[Any]:
        return [item for reply in replies for item in getattr(reply, field)]

    engines = _engines(each("engines"))
    attached = {engine.profile.name for engine in engines}
    lost = [x for x in _unique(each("lost"), lambda x: x.name) if x.name not in attached]
    changes = _unique(each("changes"), lambda x: x.summary + x.overridden)
    recent = history_pb2.Period()
    for reply in replies:
        add_period(recent, reply.recent)
    finalize(recent)
    return pb.GetFleetResponse(
        time=replies[0].time,
        recent=recent,
        engines=engines,
        totals=_totals([reply.totals for reply in replies]),
        models=_models(each("models"), engines),
        teams=_teams(replies),
        usage_partial=max(
            _source_of(x).partial for x in chain(*_by_usage_source(replies, _source_of))
        ),
        lost=sorted(lost, key=lambda x: x.time.ToNanoseconds()),
        upstreams=each("upstreams"),
        batches=sorted(_unique(each("batches"), lambda x: x.batch.id), key=lambda x: x.batch.id),
        config_problems=_unique(each("config_problems"), lambda x: x.process),
        changes=sorted(changes, key=lambda x: x.time.ToNanoseconds()),
        replicas=sorted(each("replicas"), key=lambda x: x.name),
    )


def _engines(views: Sequence[pb.EngineStatus]) -> list[pb.EngineStatus]:
    """One status per engine name, with the load from all replicas.

    `elsewhere` is recomputed, because it is empty if each replica has its own sidecar (--upstream).
    """
    engines: dict[str, pb.EngineStatus] = {}
    leases = Counter[str]()
    for view in views:
        first = engines.setdefault(name := view.profile.name, view)
        leases[name] += view.leases
        if first is not view:
            first.active_tokens += view.active_tokens
            first.elsewhere.attempts = leases[name] - first.leases
            first.state = view.state if first.state == "ready" else first.state
    return [engines[name] for name in sorted(engines)]


def _totals(parts: Sequence[pb.Totals]) -> pb.Totals:
    totals = pb.Totals(uptime=max((x.uptime for x in parts), key=lambda x: x.ToNanoseconds()))
    for part in parts:
        _add(
            totals,
            part,
            "waiting",
            "running",
            "requests",
            "failures",
            "output_tokens",
            "first_tokens",
        )
        _add(totals.background, part.background, "running", "waiting", "share", "preemptions")
    totals.background.share = min(totals.background.share, 1)
    totals.first_token_time.FromNanoseconds(sum(x.first_token_time.ToNanoseconds() for x in parts))
    return totals


def _models(parts: Sequence[ModelStatus], engines: Sequence[pb.EngineStatus]) -> list[ModelStatus]:
    models = {name: ModelStatus(name=name) for name in sorted({part.name for part in parts})}
    waits = Counter[tuple[str, history_pb2.WaitReason.ValueType]]()
    for part in parts:
        _add(models[part.name], part, "running", "waiting", "demand_engines")
        add_period(models[part.name].recent, part.recent)
        waits.update({(part.name, wait.reason): wait.requests for wait in part.waits})
    for (name, reason), count in waits.most_common():
        models[name].waits.add(reason=reason, requests=count, description=waits_for(reason))
    usages: dict[str, list[float]] = {name: [] for name in models}
    for engine in engines:
        for name in usages.keys() & {model.name for model in engine.profile.models}:
            models[name].engines += 1
            models[name].ready_engines += engine.state == "ready"
            usages[name] += [engine.load.kv_usage] * engine.load.HasField("kv_usage")
    for name, model in models.items():
        finalize(model.recent)
        if usages[name]:
            model.kv_usage = sum(usages[name]) / len(usages[name])
    return list(models.values())


def _teams(replies: Sequence[pb.GetFleetResponse]) -> list[TeamStatus]:
    teams: dict[str, TeamStatus] = {}
    for part in (part for reply in replies for part in reply.teams):
        team = teams.setdefault(part.name, TeamStatus(name=part.name))
        _add(team, part, "running", "waiting", "refused_today")
        _raise_to(team, part, "tokens_per_day", "tokens_per_month")
    shared, separate = _by_usage_source(replies, _source_of)
    for group, combine in ((shared, _raise_to), (separate, _add)):
        for part in (part for reply in group for part in reply.teams):
            combine(teams[part.name], part, "requests_today", "tokens_today", "tokens_this_month")
    return busiest(teams.values())


def _source_of(reply: pb.GetFleetResponse) -> GetUsageResponse:
    return reply.replicas[0].usage_source


def _raise_to(total: Item, part: Item, *fields: str) -> None:
    for field in fields:
        setattr(total, field, max(getattr(total, field), getattr(part, field)))


def _add(total: Item, part: Item, *fields: str) -> None:
    for field in fields:
        setattr(total, field, getattr(total, field) + getattr(part, field))


def _unique(items: Iterable[Item], key: Callable[[Item], str]) -> list[Item]:
    firsts: dict[str, Item] = {}
    for item in items:
        firsts.setdefault(key(item), item)
    return list(firsts.values())
