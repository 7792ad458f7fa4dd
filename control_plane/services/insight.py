"""This replica's implementation of the read-only AdminService RPCs: status, history and usage.

Each method returns a partial reply. `replicas/merge.py` completes it, even with a single replica.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from control_plane.batches.runner import Runner
from control_plane.jobs.scaling import wanted_by
from control_plane.observe.history import History
from control_plane.observe.rates import KEPT_SECONDS, RECENT_SECONDS, add_period
from control_plane.plane import ControlPlane
from control_plane.services import views
from control_plane.services.handlers import Context
from control_plane.services.upstreams import UpstreamService
from control_plane.services.usage import UsageReports
from control_plane.store.changes import Changes
from control_plane.store.store import Store
from data_plane.contract.failure import Failure
from data_plane.contract.names import UNKNOWN_MODEL
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.admin_pb2 import GetFleetRequest, GetFleetResponse
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND
from tokenplane.v1.overview_pb2 import ModelStatus, Problem, ReplicaStatus, TeamStatus
from tokenplane.v1.usage_pb2 import GetUsageRequest, GetUsageResponse

DEFAULT_EVENTS = 100
_DEFAULT_TIMELINES, _MAX_TIMELINES = 20, 1000
_DEFAULT_STEP = 60
_MAX_TEAMS = 100


class ProblemSource(Protocol):
    def problems(self) -> list[Problem]: ...


class InsightService:
    def __init__(
        self,
        plane: ControlPlane,
        history: History,
        upstreams: UpstreamService,
        batches: Runner,
        changes: Changes,
        store: Store,
        usage: UsageReports,
        keys: ProblemSource,
    ) -> None:
        self._plane, self._history, self._upstreams, self._store = plane, history, upstreams, store
        self._changes, self._usage = changes, usage
        self._batches, self._keys = batches, keys

    @property
    def _name(self) -> str:
        return self._plane.processes.announcement.address

    async def get_fleet(self, request: GetFleetRequest, _: Context) -> GetFleetResponse:
        plane = self._plane
        pool = plane.registry.find(request.model) if request.model else None
        only = pool.name if pool else request.model
        replica = ReplicaStatus(
            name=self._name,
            engines=len(plane.registry.engines),
            requests=len(plane.jobs),
            last_departure=self._history.replicas.last_departure,
            key_problems=self._keys.problems(),
            store_error=self._store.error,
        )
        fleet = GetFleetResponse(
            engines=views.engine_statuses(plane, request.model),
            totals=views.totals(plane),
            models=[model for model in self._models() if only in ("", model.name)],
            lost=[x for x in self._history.engines.lost.values() if not only or only in x.models],
            upstreams=self._upstreams.statuses(),
            batches=[x for x in self._batches.statuses() if only in ("", x.batch.model)],
            config_problems=plane.processes.problems(),
            changes=self._changes.shown(),
            replicas=[replica],
        )
        rates = self._history.rates
        fleet.time.FromMilliseconds(round(plane.usage.wall() * 1000))
        fleet.replicas[0].start_time.FromMilliseconds(round(rates.began * 1000))
        for model in [only] if only else {UNKNOWN_MODEL, *rates.by_model}:
            add_period(fleet.recent, rates.recent(model, RECENT_SECONDS))
        await self._add_teams(fleet)
        return fleet

    def _models(self) -> Iterable[ModelStatus]:
        plane = self._plane
        demands = dict.fromkeys(plane.registry.pools, 0.0) | plane.demands()
        models = {
            name: ModelStatus(
                name=name,
                demand_engines=demand,
                recent=self._history.rates.recent(name, RECENT_SECONDS),
            )
            for name, demand in demands.items()
        }
        waits = Counter[tuple[str, pb.WaitReason.ValueType]]()
        for job in plane.jobs:
            if (model := models.get(job.model or wanted_by(job))) is None:
                continue
            if job.running:
                model.running += 1
            else:
                model.waiting += 1
                waits[model.name, job.waits.reason or pb.WAIT_REASON_RETRY] += 1
        for (name, reason), count in waits.items():
            models[name].waits.add(reason=reason, requests=count)
        return models.values()

    async def _add_teams(self, fleet: GetFleetResponse) -> None:
        teams, source = await self._usage.today()
        for job in self._plane.jobs:
            team = teams[job.caller.team]
            team.running += job.running is not None
            team.waiting += job.running is None
        for name, team in teams.items():
            team.name = name
        for team in busiest(teams.values()):
            self._usage.add_limits(team)
            fleet.teams.append(team)
        source.ClearField("usage")
        fleet.replicas[0].usage_source.CopyFrom(source)

    async def list_events(self, request: pb.ListEventsRequest, _: Context) -> pb.ListEventsResponse:
        reply = pb.ListEventsResponse(
            events=list(self._history.log.events)[-(request.limit or DEFAULT_EVENTS) :]
        )
        for event in reply.events:
            event.replicas.append(self._name)
        return reply

    async def get_request(self, request: pb.GetRequestRequest, _: Context) -> pb.GetRequestResponse:
        if not (stories := self._history.timelines(request.request_id, self._name)):
            why = f"no recent request has the id {request.request_id[:200]!r}"
            raise Failure(REASON_NOT_FOUND, why, "request_id")
        return pb.GetRequestResponse(stories=stories[-DEFAULT_EVENTS:])

    async def list_timelines(
        self, request: pb.ListTimelinesRequest, _: Context
    ) -> pb.ListTimelinesResponse:
        if request.filter not in pb.TimelineFilter.values():
            raise Failure.invalid(f"there is no filter {request.filter}", "filter")
        query = pb.ListTimelinesRequest(
            filter=request.filter, model=request.model, limit=timelines_limit(request)
        )
        return pb.ListTimelinesResponse(timelines=self._history.list_timelines(query, self._name))

    async def get_history(self, request: pb.GetHistoryRequest, _: Context) -> pb.GetHistoryResponse:
        span, step = (each.ToNanoseconds() / 1e9 for each in (request.span, request.step))
        if min(span, step) < 0:
            raise Failure.invalid(
                "a span or a step cannot be negative", "span" if span < 0 else "step"
            )
        span, step = (
            min(span or KEPT_SECONDS, KEPT_SECONDS),
            min(step or _DEFAULT_STEP, KEPT_SECONDS),
        )
        rates, reply = self._history.rates, pb.GetHistoryResponse()
        for model in rates.by_model:
            if request.model in ("", model):
                reply.models.add(model=model, periods=rates.periods(model, span, step))
        return reply

    async def get_usage(self, request: GetUsageRequest, _: Context) -> GetUsageResponse:
        return await self._usage.usage(request)


def busiest(teams: Iterable[TeamStatus]) -> list[TeamStatus]:
    """The teams with the most requests in flight, and then the most tokens today."""
    return sorted(teams, key=lambda x: (-x.running - x.waiting, -x.tokens_today, x.name))[
        :_MAX_TEAMS
    ]


def timelines_limit(request: pb.ListTimelinesRequest) -> int:
    return min(request.limit or _DEFAULT_TIMELINES, _MAX_TIMELINES)
