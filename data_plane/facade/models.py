"""The model list."""

import time
from typing import Any

from fastapi import APIRouter, Request

from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.facade.guard import Guard
from tokenplane.v1.error_pb2 import REASON_UNKNOWN_MODEL
from tokenplane.v1.profile_pb2 import Model


def model_routes(inference: Inference, guard: Guard) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    created = int(time.time())

    def card(name: str, model: Model) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "tokenplane",
            "parent": model.parent or None,
            "max_model_len": model.context_limit or None,
        }

    @router.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        """The fleet's models, under their names and aliases."""
        guard.client(request.scope)
        models = await inference.models()
        named = {name: model for model in models for name in (model.name, *model.aliases)}
        return {"object": "list", "data": [card(*each) for each in named.items()]}

    @router.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> dict[str, Any]:
        """One model. Its name may hold slashes."""
        guard.client(request.scope)
        for model in await inference.models():
            names = (model.name, *model.aliases, *model.hidden_aliases)
            if name in names or (model.ignores_case and name.lower() in map(str.lower, names)):
                return card(name, model)
        raise Failure(REASON_UNKNOWN_MODEL, f"no engine serves the model {name!r}", "model")

    return router
