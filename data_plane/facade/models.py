"""The /v1/models routes."""

import time
from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request

from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.facade.guard import Guard
from data_plane.facade.headers import is_anthropics
from data_plane.facade.incoming import headers_of
from tokenplane.v1.error_pb2 import REASON_UNKNOWN_MODEL
from tokenplane.v1.profile_pb2 import Model


def model_routes(inference: Inference, guard: Guard) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    created = int(time.time())

    def describe(request: Request, name: str, model: Model) -> dict[str, Any]:
        fields = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "tokenplane",
            "parent": model.parent or None,
            "max_model_len": model.context_limit or None,
        }
        if is_anthropics(headers_of(request.scope)):
            fields |= {"type": "model", "display_name": name, "lifecycle": "active"}
            fields["created_at"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
            fields["max_input_tokens"] = fields["max_model_len"]
        return fields

    @router.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        """List the models and routes that the API key may use, including aliases."""
        models = await inference.models(guard.client(request.scope))
        named = {name: model for model in models for name in (model.name, *model.aliases)}
        page: dict[str, Any] = {
            "object": "list",
            "data": [describe(request, *x) for x in named.items()],
        }
        if is_anthropics(headers_of(request.scope)):
            first, last = next(iter(named), None), next(reversed(named), None)
            page |= {"has_more": False, "first_id": first, "last_id": last}
        return page

    @router.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> dict[str, Any]:
        """Return one model. Its name may contain slashes."""
        models = await inference.models(guard.client(request.scope))
        if (model := find_model(models, name)) is None:
            raise Failure(REASON_UNKNOWN_MODEL, f"no engine serves the model {name!r}", "model")
        return describe(request, name, model)

    return router


def find_model(models: Iterable[Model], name: str) -> Model | None:
    for model in models:
        names = (model.name, *model.aliases, *model.hidden_aliases)
        if name in names or (model.ignores_case and name.lower() in map(str.lower, names)):
            return model
    return None
