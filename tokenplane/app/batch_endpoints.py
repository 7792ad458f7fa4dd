"""Gives the control plane the facade's translation, with which it answers a batch's lines."""

import asyncio
import importlib

from data_plane.access.keys import Access
from data_plane.contract.batches import Endpoints
from data_plane.contract.inference import Inference
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings


class EndpointLoader:
    """Loads the HTTP stack for the first batch. With --workers, nothing else here needs it."""

    def __init__(
        self, access: Access, settings: FacadeSettings, process: ProcessSettings, budget: Budget
    ) -> None:
        self._access, self._settings, self._process = access, settings, process
        self._budget = budget
        self._endpoints: Endpoints | None = None

    async def __call__(self, inference: Inference) -> Endpoints:
        if self._endpoints is None:
            await asyncio.to_thread(importlib.import_module, "data_plane.facade.inference")
            from data_plane.facade.batches.endpoints import BatchEndpoints
            from data_plane.facade.guard import Guard
            from data_plane.facade.inference import InferenceRoutes

            guard, limit = Guard(self._access, self._settings), self._process.max_body_bytes
            # A batch's lines are not the turns of a conversation, so checkpoints would not help.
            routes = InferenceRoutes(
                inference, guard, limit, self._settings, self._budget, checkpoint_share=0
            )
            self._endpoints = BatchEndpoints(routes)
        return self._endpoints
