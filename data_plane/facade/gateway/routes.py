"""Registers a route for each RPC that has an HTTP rule."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import grpc
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.routing import compile_path
from starlette.types import Scope

from data_plane.contract.failure import Failure
from data_plane.facade.gateway.binding import Binding, bindings
from data_plane.facade.gateway.exchange import Backend, Exchange
from data_plane.facade.gateway.openapi import Schemas
from data_plane.facade.gateway.replies import error_of
from data_plane.runtime.budget import Budget
from tokenplane.v1 import admin_pb2, inference_pb2
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_UNSUPPORTED, Reason


def include_gateway(
    app: FastAPI,
    channel: Callable[[], grpc.aio.Channel],
    max_body_bytes: int,
    *,
    budget: Budget,
    forwarded: frozenset[str],
    admit_client: Callable[[Scope], object],
    admit_admin: Callable[[Scope], object],
    refused: Callable[[Reason.ValueType], None],
    stopping: asyncio.Event,
) -> None:
    """Serve /api/v1 on `app`. The `admit` functions reject a caller by raising Failure.

    `refused` counts the requests that the gateway itself rejects. Setting `stopping` ends the watch
    streams, which would otherwise delay a graceful shutdown.
    """
    inference = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"]
    admin = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]
    schemas = Schemas()
    served: list[Binding] = []
    for service, backend in (
        (inference, Backend(channel, max_body_bytes, budget, admit_client, forwarded, refused)),
        (admin, Backend(channel, max_body_bytes, budget, admit_admin, stopping=stopping)),
    ):
        for binding in bindings(service):
            _add_route(app, binding, backend, schemas)
            served.append(binding)
    _add_fallback(app, served)

    page = app.openapi

    def page_with_schemas() -> dict[str, Any]:
        document = page()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas.by_name)
        return document

    app.openapi = page_with_schemas  # type: ignore[method-assign]


def _add_route(app: FastAPI, binding: Binding, backend: Backend, schemas: Schemas) -> None:
    async def endpoint() -> Response:
        return Exchange(binding, backend)

    service, name = binding.method.containing_service.name, binding.method.name
    app.add_api_route(
        _path(binding),
        endpoint,
        methods=[binding.verb],
        tags=[service],
        summary=name,
        operation_id=f"{service}_{name}",
        openapi_extra=schemas.operation(binding),
    )


def _add_fallback(app: FastAPI, served: list[Binding]) -> None:
    patterns = [(compile_path(_path(binding))[0], binding.verb) for binding in served]

    async def no_such_route(request: Request) -> Response:
        path = "/api/v1/" + request.path_params["rest"]
        verbs = " or ".join(verb for pattern, verb in patterns if pattern.match(path))
        status, body = error_of(
            Failure(REASON_UNSUPPORTED, f"Method Not Allowed; use {verbs}")
            if verbs
            else Failure(REASON_NOT_FOUND, "Not Found; /docs lists the routes")
        )
        return JSONResponse(body, status)

    verbs = ["DELETE", "GET", "PATCH", "POST", "PUT"]
    app.add_api_route("/api/v1/{rest:path}", no_such_route, methods=verbs, include_in_schema=False)


def _path(binding: Binding) -> str:
    """Let parameters match slashes: names and ids may have them, and ASGI decodes %2F first."""
    return re.sub(r"\{(\w+)\}", r"{\1:path}", binding.template)
