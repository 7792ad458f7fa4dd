"""Liveness, readiness and load probes."""

from typing import Any

from fastapi import APIRouter, Request

from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.facade.guard import Guard
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE


def probe_routes(inference: Inference, guard: Guard) -> APIRouter:
    router = APIRouter(tags=["Probes"])

    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health() -> dict[str, str]:
        """Liveness: 200 while this process is running."""
        return {"status": "ok"}

    @router.head("/ready", include_in_schema=False)
    @router.get("/ready")
    @router.get("/ping")
    @router.post("/ping")
    async def ready() -> dict[str, str]:
        """Readiness: 200 if at least one model can be served, otherwise 503."""
        if not (await inference.status()).ready:
            raise Failure(REASON_UNAVAILABLE, "no model can be served now")
        return {"status": "ok"}

    @router.get("/healthcheck")
    async def healthcheck() -> dict[str, Any]:
        """The number of healthy engines."""
        status = await inference.status()
        return {"status": "ok", "server_instances": status.mixed + status.prefill + status.decode}

    @router.get("/registered_number")
    async def registered_number(request: Request) -> dict[str, int]:
        """The number of healthy engines in each role."""
        guard.client_or_admin(request.scope)
        status = await inference.status()
        return {"mixed": status.mixed, "prefill": status.prefill, "decode": status.decode}

    @router.get("/load")
    async def load(request: Request) -> dict[str, Any]:
        """The number of waiting and running requests, and the routes under /v1."""
        guard.client_or_admin(request.scope)
        routes = [
            {"path": path, "methods": [method.upper()], "tags": operation["tags"]}
            for path, operations in request.app.openapi()["paths"].items()
            for method, operation in operations.items()
            if path.startswith("/v1")
        ]
        return {"server_load": (await inference.status()).requests, "routes": routes}

    return router
