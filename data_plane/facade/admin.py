"""Admin routes compatible with the routers that Tokenplane replaces. They call AdminService."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import grpc
import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response

from data_plane.access.keys import Access, bearer
from data_plane.apis.errors import status_of
from data_plane.codec.forms import INT32_MAX
from data_plane.codec.jsontext import load_object
from data_plane.contract.failure import Failure
from data_plane.facade.bodies import read_body
from data_plane.facade.gateway.examples import REGISTRATION
from data_plane.facade.guard import Guard
from data_plane.facade.incoming import headers_of, secret_of, unless_disconnected
from data_plane.facade.openapi import json_body
from data_plane.runtime.budget import Charge
from data_plane.wire.channels import method_of
from tokenplane.v1 import admin_pb2 as admin
from tokenplane.v1.admin_pb2_grpc import AdminServiceStub
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.profile_pb2 import ROLE_DECODE

MAX_ADMIN_BODY_BYTES = 1 << 20
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class SchedulerChange(msgspec.Struct):
    reset: bool = False
    load_shards_num: Annotated[int, msgspec.Meta(ge=1, le=INT32_MAX)] | None = None
    reallocate_shard: bool = False


class AdminRoutes:
    """The admin routes, as three routers because two of them may be served on separate ports."""

    def __init__(
        self, channel: Callable[[], grpc.aio.Channel], guard: Guard, access: Access
    ) -> None:
        self._channel, self._guard, self._access = channel, guard, access
        self.fleet = APIRouter(tags=["Admin"])
        self.fleet.get("/health_generate", tags=["Probes"])(self.health_generate)
        self.fleet.get("/update_model_weight")(self.update_model_weight)
        self.fleet.get("/clear_load_weight")(self.clear_load_weight)
        self.fleet.post("/register", openapi_extra=json_body({}, REGISTRATION))(self.register)
        self.fleet.get("/decode_instances")(self.decode_instances)
        self.monitoring = APIRouter(tags=["Admin"])
        self.monitoring.get("/metrics", response_class=PlainTextResponse)(self.metrics)
        self.monitoring.get("/config-info")(self.config_info)
        self.controller = APIRouter(prefix="/controller", tags=["Admin"])
        self.controller.post("/reset_scheduler")(self.reset_scheduler)
        change = json_body({}, msgspec.to_builtins(SchedulerChange()))
        self.controller.post("/scheduler", openapi_extra=change)(self.scheduler)

    @property
    def _admin_secret(self) -> str:
        return self._access.settings.admin_secret

    async def health_generate(self, request: Request) -> Response:
        """Make every engine generate a token. Returns 503 if one fails or none is attached."""
        self._guard.client_or_admin(request.scope)
        secret = self._admin_secret or secret_of(request.scope)
        check = self._call("CheckEngines", admin.CheckEnginesRequest(), secret)
        reply = await unless_disconnected(request.receive, check)
        try:
            return _success(reply.outcomes)
        except Failure as failure:
            raise Failure(REASON_UNAVAILABLE, failure.message) from None

    async def update_model_weight(self, request: Request) -> Response:
        """Reload every engine's weights, and wait until that is done."""
        secret = self._guard.admin(request.scope)
        reply = await self._call("UpdateWeights", admin.UpdateWeightsRequest(), secret)
        return _success(reply.outcomes)

    async def clear_load_weight(self, request: Request) -> Response:
        """Unload every engine's weights, and wait until that is done."""
        secret = self._guard.admin(request.scope)
        reply = await self._call("ClearWeights", admin.ClearWeightsRequest(), secret)
        return _success(reply.outcomes)

    async def register(self, request: Request) -> Response:
        """Attach a FastDeploy engine. Requires --allow-register."""
        try:
            self._guard.registrant(request.scope)
            body = await _body_of(request)
            load_object(body)
            registration = admin.RegisterEngineRequest(registration_json=body.decode("utf-8-sig"))
            await self._call("RegisterEngine", registration, self._admin_secret)
        except Failure as failure:
            return JSONResponse({"detail": failure.message}, status_of(failure))
        return JSONResponse({"status": "success"})

    async def decode_instances(self, request: Request, version: str | None = None) -> Response:
        """List the registered FastDeploy decode engines, so prefill engines can connect early."""
        self._guard.registrant(request.scope)
        reply = await self._call("ListEngines", admin.ListEnginesRequest(), self._admin_secret)
        instances = [
            load_object(engine.profile.transfers[0].contact.encode())
            for engine in reply.engines
            if (engine.profile.kind, engine.profile.role) == ("fastdeploy", ROLE_DECODE)
            and engine.profile.transfers
            and engine.profile.transfers[0].contact
        ]
        return JSONResponse(
            [each for each in instances if version in (None, str(each.get("version")))]
        )

    async def metrics(self, request: Request) -> Response:
        """Prometheus metrics of the control plane and of all its facades."""
        secret = self._guard.admin(request.scope)
        reply = await self._call("GetMetrics", admin.GetMetricsRequest(), secret)
        return Response(reply.text, media_type=_PROMETHEUS_TEXT)

    async def config_info(self, request: Request) -> Response:
        """The control plane's settings, with secrets hidden."""
        secret = self._guard.admin(request.scope)
        reply = await self._call("GetConfig", admin.GetConfigRequest(), secret)
        return JSONResponse({key: json.loads(text) for key, text in sorted(reply.settings.items())})

    async def reset_scheduler(self, request: Request) -> Response:
        """Drop the waiting requests, and empty the prefix index and the engines' caches."""
        return PlainTextResponse(await self._reset(self._guard.admin(request.scope)))

    async def scheduler(self, request: Request) -> Response:
        """Reset the scheduler, or forward shard settings to the FastDeploy engines."""
        secret = self._guard.admin(request.scope)
        try:
            change = msgspec.convert(load_object(await _body_of(request)), SchedulerChange)
        except msgspec.ValidationError as problem:
            raise Failure.invalid(str(problem)) from None
        message = "Scheduler updated."
        if change.load_shards_num is not None or change.reallocate_shard:
            shards = Shards(
                load_shards_num=change.load_shards_num, reallocate_shard=change.reallocate_shard
            )
            configure = admin.ConfigureShardsRequest(shards=shards)
            _success((await self._call("ConfigureShards", configure, secret)).outcomes)
        if change.reset:
            message = await self._reset(secret)
        # FastDeploy reports success as an error object with code 0, and its clients expect that.
        return JSONResponse({"error": {"message": message, "code": 0}})

    async def _reset(self, secret: str) -> str:
        reply = await self._call("ResetScheduler", admin.ResetSchedulerRequest(), secret)
        message = f"Scheduler reset. Waiting requests dropped: {reply.dropped}."
        if reply.not_cleared:
            message += f" Caches not cleared: {_problems(reply.not_cleared)}."
        return message

    async def _call(self, method: str, request: object, secret: str) -> Any:
        call = method_of(AdminServiceStub, self._channel(), method)
        try:
            return await call(request, metadata=bearer(secret))
        except grpc.aio.AioRpcError as failed:
            raise Failure.from_call(failed) from None


async def _body_of(request: Request) -> bytes:
    charge = Charge(request.app.budget, "admin")
    try:
        headers = headers_of(request.scope)
        return await read_body(headers, request.receive, MAX_ADMIN_BODY_BYTES, charge)
    finally:
        charge.resize(0)


def _success(outcomes: Sequence[admin.Outcome]) -> Response:
    """Return a success response. Raises Failure if any engine failed, or if there were none."""
    if not outcomes:
        raise Failure(REASON_UNAVAILABLE, "no engine is attached")
    if failed := [outcome for outcome in outcomes if outcome.error.code]:
        raise Failure(Failure.from_status(failed[0].error).reason, _problems(failed))
    return JSONResponse({"status": "ok", "engines": [outcome.engine for outcome in outcomes]})


def _problems(outcomes: Sequence[admin.Outcome]) -> str:
    return "; ".join(f"{outcome.engine}: {outcome.error.message}" for outcome in outcomes)
