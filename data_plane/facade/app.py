"""The FastAPI apps, and which routes each port serves."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from data_plane.access.keys import Access
from data_plane.apis.catalog import APIS
from data_plane.apis.errors import refusal
from data_plane.contract.failure import Failure
from data_plane.contract.forwarding import forwarded_names
from data_plane.contract.inference import Inference
from data_plane.facade import openapi
from data_plane.facade.admin import AdminRoutes
from data_plane.facade.batches.client import Channels
from data_plane.facade.batches.routes import batch_routes
from data_plane.facade.dashboard.routes import router as dashboard_routes
from data_plane.facade.gateway.binding import override_method
from data_plane.facade.gateway.routes import include_gateway
from data_plane.facade.guard import Guard
from data_plane.facade.headers import is_anthropics, request_id_of
from data_plane.facade.incoming import headers_of
from data_plane.facade.inference import InferenceRoutes
from data_plane.facade.models import model_routes
from data_plane.facade.probes import probe_routes
from data_plane.facade.refusals import error_response
from data_plane.facade.responses import response_routes
from data_plane.facade.settings import FacadeSettings
from data_plane.facade.swagger import swagger_routes
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings

# On these paths a trailing slash is stripped. FastAPI would redirect, which SDKs do not follow, or
# treat the slash as part of a model's name.
_SLASH_IS_IGNORED = ("/v1/", *APIS)


class App(FastAPI):
    """An app that adds x-request-id to every response and formats errors as OpenAI does."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(title="Tokenplane", version="v1", docs_url=None, redoc_url=None)
        self.include_router(swagger_routes())
        self.budget = budget
        self.exception_handler(Failure)(_on_failure)
        self.exception_handler(HTTPException)(_on_http_error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", ()))
                if b"x-request-id" not in dict(headers):
                    asked = headers_of(scope)
                    headers.append((b"x-request-id", request_id := request_id_of(asked)))
                    if is_anthropics(asked):
                        headers.append((b"request-id", request_id))
                message["headers"] = headers
            await send(message)

        await super().__call__(scope, receive, send_with_id)


class Facade(App):
    """The main app, served on --port."""

    def __init__(
        self,
        inference: Inference,
        channel: Callable[[], grpc.aio.Channel],
        settings: FacadeSettings,
        access: Access,
        process: ProcessSettings,
        budget: Budget,
        channels: Channels | None = None,
    ) -> None:
        """`channels` lists all replicas, if there can be others beside the one of `channel`."""
        super().__init__(budget)
        # Set at shutdown to end the streams that never finish by themselves.
        self.stopping = asyncio.Event()
        # The app for each listener, including this one.
        self.apps = {name: self if name == "port" else App(budget) for name in settings.listeners()}
        self._guard = guard = Guard(access, settings)
        self.inference = InferenceRoutes(inference, guard, process.max_body_bytes, settings, budget)
        self.router.routes += [Route(path, self.inference, methods=["POST"]) for path in APIS]
        self.include_router(model_routes(inference, guard))
        self.include_router(response_routes(inference, guard))
        self.include_router(batch_routes(channels or (lambda: [channel()]), guard, budget))
        self.include_router(probe_routes(inference, guard))
        admin = AdminRoutes(channel, guard, access)
        self.include_router(admin.fleet)
        self.apps[settings.listener_of("metrics_port")].include_router(admin.monitoring)
        self.apps[settings.listener_of("controller_port")].include_router(admin.controller)
        self.include_router(dashboard_routes())
        include_gateway(
            self,
            channel,
            process.max_body_bytes,
            budget=budget,
            forwarded=forwarded_names(settings.forward_header),
            admit_client=guard.client,
            admit_admin=guard.admin,
            stopping=self.stopping,
            refused=inference.refused,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (path := scope.get("path", "")).endswith("/") and path.startswith(_SLASH_IS_IGNORED):
            scope["path"] = path = path[:-1]
        if self._guard.access.may_wait and scope["type"] == "http":
            await self._guard.resolve(scope)
        # Bypass FastAPI: its middleware and router would double the cost of a request.
        if scope.get("method") == "POST" and path in APIS:
            await self.inference(scope, receive, send)
        else:
            if path.startswith("/api/v1/"):
                override_method(scope)
            await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        return openapi.complete(super().openapi())


async def _on_failure(request: Request, failure: Failure) -> Response:
    return error_response(failure, request.scope)


async def _on_http_error(request: Request, problem: HTTPException) -> Response:
    path = request.scope["path"]
    hint = "/docs lists the routes"
    if problem.status_code == 404 and path.split("/").count("v1") != 1:
        hint += ", and a base URL ends in /v1 for OpenAI's clients but not for Anthropic's"
    message = f"{problem.detail}: {request.method} {path}; {hint}"
    response = error_response(refusal(problem.status_code, message), request.scope)
    response.headers.update(problem.headers or {})
    return response
