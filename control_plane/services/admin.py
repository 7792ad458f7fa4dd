"""This replica's implementation of the AdminService commands.

Engine state, such as a drain or a pause, lives in the engine. A command is therefore forwarded to
the engine, which reports its new state to every replica.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from control_plane.fleet.engine import Engine
from control_plane.observe.history import History
from control_plane.plane import ControlPlane
from control_plane.services import live_settings, views
from control_plane.services.handlers import Context
from control_plane.services.replicas.delivery import assigned_engines, is_coordinator
from data_plane.contract.failure import Failure
from data_plane.contract.names import OUTSIDE, check_name
from tokenplane.v1 import admin_pb2 as pb
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.admin_pb2 import SCOPE_FLEET, SCOPE_REPLICA, Outcome
from tokenplane.v1.engine_pb2 import (
    Adapter,
    Check,
    ClearCache,
    ClearWeights,
    Command,
    Halt,
    Proceed,
)

# A scheduler reset waits this long for each engine, and succeeds even if one never answers.
_CLEAR_CACHE_SECONDS = 30.0
_MAX_CHECK_SECONDS = 600.0


class AdminService:
    def __init__(
        self,
        plane: ControlPlane,
        metrics: Callable[[], str],
        settings: live_settings.LiveSettings,
        history: History,
    ) -> None:
        self._plane = plane
        self._metrics = metrics
        self._settings = settings
        self._history = history

    # Engines

    async def list_engines(
        self, request: pb.ListEnginesRequest, _: Context
    ) -> pb.ListEnginesResponse:
        engines = views.engine_statuses(self._plane, request.model)
        return pb.ListEnginesResponse(
            scope=SCOPE_FLEET, engines=engines, totals=views.totals(self._plane)
        )

    async def watch_engines(self, request: pb.WatchEnginesRequest, context: Context) -> None:
        interval = max(request.interval.ToMilliseconds() / 1000 or 1.0, 0.1)
        while not self._plane.stopping:
            engines, totals = (
                views.engine_statuses(self._plane, request.model),
                views.totals(self._plane),
            )
            await context.write(
                pb.WatchEnginesResponse(scope=SCOPE_FLEET, engines=engines, totals=totals)
            )
            await asyncio.sleep(interval)
        raise Failure(error.REASON_SHUTTING_DOWN, "the control plane is shutting down")

    async def drain_engine(
        self, request: pb.DrainEngineRequest, context: Context
    ) -> pb.DrainEngineResponse:
        halt = Halt(wait=request.wait, reason=request.reason[:200])
        status = await self._send_one(context, request.name, Command(drain=halt))
        return pb.DrainEngineResponse(engine=status)

    async def resume_engine(
        self, request: pb.ResumeEngineRequest, context: Context
    ) -> pb.ResumeEngineResponse:
        status = await self._send_one(context, request.name, Command(resume=Proceed()))
        return pb.ResumeEngineResponse(engine=status)

    async def check_engines(
        self, request: pb.CheckEnginesRequest, context: Context
    ) -> pb.CheckEnginesResponse:
        limit = min(self._plane.settings.first_token_timeout, _MAX_CHECK_SECONDS)
        outcomes = await self._send(
            context, self._chosen(request.name, request.model), Command(check=Check()), limit
        )
        return pb.CheckEnginesResponse(outcomes=outcomes)

    # Requests

    async def list_requests(
        self, request: pb.ListRequestsRequest, _: Context
    ) -> pb.ListRequestsResponse:
        jobs = self._plane.jobs
        oldest = [
            views.request_status(self._plane, job)
            for job in itertools.islice(jobs, request.limit or 1000)
        ]
        return pb.ListRequestsResponse(requests=oldest, total=len(jobs))

    async def cancel_request(
        self, request: pb.CancelRequestRequest, _: Context
    ) -> pb.CancelRequestResponse:
        jobs = [job for job in self._plane.jobs if job.request.request_id == request.request_id]
        if not jobs:
            raise Failure(
                error.REASON_NOT_FOUND,
                f"no request {request.request_id[:200]!r} is waiting or running",
            )
        for job in jobs:
            job.fail(Failure(error.REASON_CANCELLED, "an operator cancelled the request"))
        return pb.CancelRequestResponse(cancelled=len(jobs))

    async def list_poison(self, request: pb.ListPoisonRequest, _: Context) -> pb.ListPoisonResponse:
        listed = sorted(self._plane.poison.listed(), key=lambda each: -each.age.ToNanoseconds())
        return pb.ListPoisonResponse(requests=listed)

    async def clear_poison(
        self, request: pb.ClearPoisonRequest, _: Context
    ) -> pb.ClearPoisonResponse:
        known = {entry.hash for entry in self._plane.poison.listed()}
        if request.all == bool(request.hashes):
            raise Failure.invalid("give either the hashes to clear, or all", "hashes")
        for hash in set(request.hashes) - known:
            raise Failure(error.REASON_NOT_FOUND, f"no poison request has the hash {hash[:64]!r}")
        self._plane.poison.clear(hashes := set(request.hashes) or known)
        return pb.ClearPoisonResponse(cleared=len(hashes))

    # Weights

    async def pause_model(
        self, request: pb.PauseModelRequest, context: Context
    ) -> pb.PauseModelResponse:
        outcomes = await self._send(
            context, self._serving(request.model), Command(pause=Halt(wait=True))
        )
        return pb.PauseModelResponse(outcomes=outcomes)

    async def resume_model(
        self, request: pb.ResumeModelRequest, context: Context
    ) -> pb.ResumeModelResponse:
        command = Command(unpause=Proceed())
        if request.HasField("weights_version"):
            command.unpause.weights_version = request.weights_version
        outcomes = await self._send(context, self._serving(request.model), command)
        return pb.ResumeModelResponse(outcomes=outcomes)

    async def clear_weights(
        self, request: pb.ClearWeightsRequest, context: Context
    ) -> pb.ClearWeightsResponse:
        command = Command(clear_weights=ClearWeights())
        outcomes = await self._send(context, self._chosen(request.name, request.model), command)
        return pb.ClearWeightsResponse(outcomes=outcomes)

    async def update_weights(
        self, request: pb.UpdateWeightsRequest, context: Context
    ) -> pb.UpdateWeightsResponse:
        command = Command()
        command.update_weights.source = request.source
        if request.HasField("weights_version"):
            command.update_weights.weights_version = request.weights_version
        outcomes = await self._send(context, self._chosen(request.name, request.model), command)
        return pb.UpdateWeightsResponse(outcomes=outcomes)

    # Adapters

    async def load_adapter(
        self, request: pb.LoadAdapterRequest, context: Context
    ) -> pb.LoadAdapterResponse:
        check_name(request.name)
        if not request.source:
            raise Failure.invalid("source is required: the adapter's hub name or folder", "source")
        if (taken := self._plane.registry.find(request.name)) and not taken.is_adapter:
            raise Failure.invalid(
                f"{request.name!r} already stands for the model {taken.name!r}", "name"
            )
        engines = self._among(request.engines, request.model) or self._serving(request.model)
        outcomes = await self._send(
            context,
            engines,
            Command(load_adapter=Adapter(name=request.name, source=request.source)),
        )
        return pb.LoadAdapterResponse(outcomes=outcomes)

    async def unload_adapter(
        self, request: pb.UnloadAdapterRequest, context: Context
    ) -> pb.UnloadAdapterResponse:
        pool = self._plane.registry.pools.get(request.name)
        holders = pool.engines if pool and pool.is_adapter else []
        if request.model:
            holders = [engine for engine in self._serving(request.model) if engine in holders]
        if not (engines := self._among(request.engines, request.model) or holders):
            why = f"no engine has an adapter named {request.name[:200]!r}"
            raise Failure(error.REASON_NOT_FOUND, why, "name")
        outcomes = await self._send(
            context, engines, Command(unload_adapter=Adapter(name=request.name))
        )
        return pb.UnloadAdapterResponse(outcomes=outcomes)

    # The scheduler

    async def reset_scheduler(
        self, request: pb.ResetSchedulerRequest, context: Context
    ) -> pb.ResetSchedulerResponse:
        waiting = self._plane.waiting()
        for job in waiting:
            why = "an operator reset the scheduler, which dropped this waiting request"
            job.fail(Failure(error.REASON_UNAVAILABLE, why))
        self._plane.routing.forget_caches()
        engines = self._managed_engines()
        outcomes = await self._send(
            context, engines, Command(clear_cache=ClearCache()), _CLEAR_CACHE_SECONDS
        )
        return pb.ResetSchedulerResponse(
            dropped=len(waiting),
            not_cleared=[outcome for outcome in outcomes if outcome.HasField("error")],
        )

    async def configure_shards(
        self, request: pb.ConfigureShardsRequest, context: Context
    ) -> pb.ConfigureShardsResponse:
        engines = self._managed_engines()
        outcomes = [
            outcome
            for outcome in await self._send(context, engines, Command(shards=request.shards))
            if Failure.from_status(outcome.error).reason != error.REASON_UNSUPPORTED
        ]
        if not outcomes and is_coordinator(context):
            raise Failure.invalid("shards belong to FastDeploy engines, and none is attached")
        return pb.ConfigureShardsResponse(outcomes=outcomes)

    async def explain_route(
        self, request: pb.ExplainRouteRequest, _: Context
    ) -> pb.ExplainRouteResponse:
        reply = self._plane.explain(request.request)
        reply.scope = SCOPE_REPLICA
        return reply

    # The replica

    async def get_config(self, request: pb.GetConfigRequest, _: Context) -> pb.GetConfigResponse:
        return pb.GetConfigResponse(
            scope=SCOPE_REPLICA,
            settings=self._settings.shown(),
            changeable=live_settings.changeable(),
        )

    async def update_config(
        self, request: pb.UpdateConfigRequest, _: Context
    ) -> pb.UpdateConfigResponse:
        if keys := await self._settings.change(request.settings):
            self._history.config_changed("an operator", keys)
        return pb.UpdateConfigResponse(settings=self._settings.shown())

    async def get_metrics(self, request: pb.GetMetricsRequest, _: Context) -> pb.GetMetricsResponse:
        return pb.GetMetricsResponse(scope=SCOPE_REPLICA, text=self._metrics())

    # Choosing engines

    def _named(self, name: str) -> Engine:
        engines = self._plane.registry.engines
        if name not in engines:
            known = ", ".join(sorted(engines)[:20]) or "none"
            raise Failure(error.REASON_NOT_FOUND, f"no engine is named {name!r}; attached: {known}")
        return engines[name]

    def _serving(self, model: str) -> list[Engine]:
        pool = self._plane.registry.find(model)
        if pool is None or not pool.engines:
            why = f"no engine serves {model!r}" if model else "name one of the fleet's models"
            raise Failure(error.REASON_UNKNOWN_MODEL, why, "model")
        return list(pool.engines)

    def _among(self, names: Sequence[str], model: str) -> list[Engine]:
        """The engines in `names`. If `model` is given, each of them must serve it."""
        engines = [self._named(name) for name in dict.fromkeys(names)]
        for engine in engines if model else ():
            if engine not in self._serving(model):
                raise Failure.invalid(f"{engine.name!r} does not serve {model!r}", "engines")
        return engines

    def _chosen(self, name: str, model: str) -> list[Engine]:
        """The engine `name`, else the engines of `model`, else all engines."""
        if name:
            return [self._named(name)]
        if model:
            return self._serving(model)
        if not (engines := self._managed_engines()):
            raise Failure(error.REASON_UNAVAILABLE, "no engine is attached")
        return engines

    def _managed_engines(self) -> list[Engine]:
        """All engines except external providers, which take no commands."""
        return [x for x in self._plane.registry.engines.values() if x.profile.kind != OUTSIDE]

    async def _send_one(self, context: Context, name: str, command: Command) -> pb.EngineStatus:
        for outcome in await self._send(context, [self._named(name)], command):
            if outcome.HasField("error"):
                raise Failure.from_status(outcome.error)
        return views.engine_status(self._plane, self._named(name))

    async def _send(
        self,
        context: Context,
        engines: Sequence[Engine],
        command: Command,
        seconds: float | None = None,
    ) -> list[Outcome]:
        """Send `command` to the engines, skipping those that another replica sends it to."""

        async def send(engine: Engine) -> Outcome:
            answer: asyncio.Queue[Failure | None] = asyncio.Queue()
            engine.link.command(command, answer.put_nowait)
            try:
                failure = await asyncio.wait_for(answer.get(), seconds)
            except TimeoutError:
                failure = Failure(error.REASON_TIMEOUT, f"no answer within {seconds} s")
            return Outcome(engine=engine.name, error=failure.status() if failure else None)

        assigned = assigned_engines(self._plane, engines, context)
        return await asyncio.gather(*map(send, sorted(assigned, key=lambda engine: engine.name)))
