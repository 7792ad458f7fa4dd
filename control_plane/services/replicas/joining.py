"""How the replies of several replicas become one. The called replica's reply comes first."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from control_plane.history import events
from control_plane.history.rates import add_period, conclude, summed
from control_plane.services.insight import USUAL_EVENTS, busiest
from tokenplane.v1 import admin_pb2 as pb
from tokenplane.v1 import history_pb2 as history
from tokenplane.v1.overview_pb2 import ModelStatus, TeamStatus
from tokenplane.v1.usage_pb2 import GetUsageResponse, TeamUsage

Item = TypeVar("Item", bound=Message)
Join = Callable[[Any, Sequence[Any]], Any]


def join(ask: Any, replies: Sequence[Any]) -> Any:
    return _SPECIAL.get(type(replies[0]), _plain)(ask, replies)


def _plain(_: object, replies: Sequence[Any]) -> Any:
    """Lists are joined, counts are added, and of all else the first reply's stands."""
    whole = replies[0]
    for reply in replies[1:]:
        for field, value in reply.ListFields():
            if field.type == field.TYPE_UINT32:
                setattr(whole, field.name, getattr(whole, field.name) + value)
            elif hasattr(value, "extend"):
                getattr(whole, field.name).extend(value)
    return whole


def _requests(ask: pb.ListRequestsRequest, replies: Sequence[Any]) -> Any:
    whole = _plain(ask, replies)
    whole.requests.sort(key=lambda each: -each.age.ToNanoseconds())
    del whole.requests[ask.limit or 1000 :]
    return whole


def _stories(ask: object, replies: Sequence[Any]) -> Any:
    (whole := _plain(ask, replies)).stories.sort(key=lambda each: each.time.ToNanoseconds())
    return whole


def _poison(_: object, replies: Sequence[pb.ListPoisonResponse]) -> pb.ListPoisonResponse:
    entries = _once((x for reply in replies for x in reply.requests), lambda x: x.hash)
    return pb.ListPoisonResponse(requests=sorted(entries, key=lambda x: -x.age.ToNanoseconds()))


def _cleared(_: object, replies: Sequence[pb.ClearPoisonResponse]) -> pb.ClearPoisonResponse:
    return max(replies, key=lambda reply: reply.cleared)


def _events(
    ask: history.ListEventsRequest, replies: Sequence[history.ListEventsResponse]
) -> history.ListEventsResponse:
    merged = events.merged(event for reply in replies for event in reply.events)
    return history.ListEventsResponse(events=merged[-(ask.limit or USUAL_EVENTS) :])


def _history(
    _: object, replies: Sequence[history.GetHistoryResponse]
) -> history.GetHistoryResponse:
    models = [model for reply in replies for model in reply.models]
    whole = history.GetHistoryResponse(
        all_models=summed(x for each in models for x in each.periods)
    )
    empty = [history.Period(start=each.start, seconds=each.seconds) for each in whole.all_models]
    for name in sorted({model.model for model in models}):
        own = [period for model in models if model.model == name for period in model.periods]
        whole.models.add(model=name, periods=summed(empty + own))
    for periods in (whole.all_models, *(model.periods for model in whole.models)):
        for period in periods:
            conclude(period)
    return whole


def _usage(_: object, replies: Sequence[GetUsageResponse]) -> GetUsageResponse:
    stored = [reply for reply in replies if reply.from_store][:1]
    rows: dict[tuple[str, str, str], TeamUsage] = {}
    for row in (row for reply in stored or replies for row in reply.usage):
        total = rows.setdefault(
            (row.day, row.team, row.model), TeamUsage(day=row.day, team=row.team, model=row.model)
        )
        _add(total, row, "requests", "prompt_tokens", "cached_tokens", "output_tokens")
    return GetUsageResponse(usage=[rows[key] for key in sorted(rows)], from_store=bool(stored))


def _fleet(ask: pb.GetFleetRequest, replies: Sequence[pb.GetFleetResponse]) -> pb.GetFleetResponse:
    def each(field: str) -> list[Any]:
        return [item for reply in replies for item in getattr(reply, field)]

    engines = _engines(each("engines"))
    attached = {engine.profile.name for engine in engines}
    lost = [x for x in _once(each("lost"), lambda x: x.name) if x.name not in attached]
    return pb.GetFleetResponse(
        time=replies[0].time,
        engines=engines,
        totals=_totals([reply.totals for reply in replies]),
        models=_models(each("models"), engines),
        teams=_teams(each("teams")),
        lost=sorted(lost, key=lambda x: x.time.ToNanoseconds()),
        upstreams=each("upstreams"),
        config_problems=_once(each("config_problems"), lambda x: x.process),
        replicas=sorted(each("replicas"), key=lambda x: x.name),
    )


def _engines(views: Sequence[pb.EngineStatus]) -> list[pb.EngineStatus]:
    """A replica knows an engine's whole load, unless each has a sidecar of its own for it."""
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
    totals.first_token_time.FromNanoseconds(sum(x.first_token_time.ToNanoseconds() for x in parts))
    return totals


def _models(parts: Sequence[ModelStatus], engines: Sequence[pb.EngineStatus]) -> list[ModelStatus]:
    models = {name: ModelStatus(name=name) for name in sorted({part.name for part in parts})}
    waits = Counter[tuple[str, history.WaitReason.ValueType]]()
    for part in parts:
        _add(models[part.name], part, "running", "waiting", "demand_engines")
        add_period(models[part.name].recent, part.recent)
        waits.update({(part.name, wait.reason): wait.requests for wait in part.waits})
    for (name, reason), count in waits.most_common():
        models[name].waits.add(reason=reason, requests=count)
    usages: dict[str, list[float]] = {name: [] for name in models}
    for engine in engines:
        for name in usages.keys() & {model.name for model in engine.profile.models}:
            models[name].engines += 1
            models[name].ready_engines += engine.state == "ready"
            usages[name] += [engine.load.kv_usage] * engine.load.HasField("kv_usage")
    for name, model in models.items():
        conclude(model.recent)
        if usages[name]:
            model.kv_usage = sum(usages[name]) / len(usages[name])
    return list(models.values())


def _teams(parts: Sequence[TeamStatus]) -> list[TeamStatus]:
    teams: dict[str, TeamStatus] = {}
    for part in parts:
        team = teams.setdefault(part.name, TeamStatus(name=part.name))
        _add(team, part, "running", "waiting", "requests_today", "tokens_today", "refused_today")
        team.tokens_per_day = max(team.tokens_per_day, part.tokens_per_day)
    return busiest(teams.values())


def _add(total: Item, part: Item, *fields: str) -> None:
    for field in fields:
        setattr(total, field, getattr(total, field) + getattr(part, field))


def _once(items: Iterable[Item], key: Callable[[Item], str]) -> list[Item]:
    firsts: dict[str, Item] = {}
    for item in items:
        firsts.setdefault(key(item), item)
    return list(firsts.values())


_SPECIAL: dict[type, Join] = {
    pb.ListRequestsResponse: _requests,
    pb.ListPoisonResponse: _poison,
    pb.ClearPoisonResponse: _cleared,
    pb.GetFleetResponse: _fleet,
    history.GetRequestResponse: _stories,
    history.ListEventsResponse: _events,
    history.GetHistoryResponse: _history,
    GetUsageResponse: _usage,
}
