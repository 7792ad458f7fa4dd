"""Ollama's health, models and load."""

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.parts.discovery import Discovery, identity_of
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.upstream.client import Upstream
from data_plane.sidecar.upstream.replies import entries_of
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST, REASON_TIMEOUT
from tokenplane.v1.profile_pb2 import Model


class OllamaDiscovery(Discovery):
    @classmethod
    async def detect(cls, upstream: Upstream) -> bool:
        """Ollama reports each model's publisher as `owned_by`, so look for its native routes."""
        try:
            version = await upstream.find("/api/version")
            return "version" in version and "models" in await upstream.find("/api/ps")
        except Failure as failure:
            if failure.reason in (REASON_ENGINE_LOST, REASON_TIMEOUT):
                raise
            return False  # Another kind of server may return anything on these routes.

    async def check_health(self) -> None:
        await self.upstream.get("/api/version")

    def model_of(self, entry: Object) -> Model:
        model = super().model_of(entry)
        # Clients may omit the tag "latest" and the namespace "library".
        names = list(dict.fromkeys([model.name, model.name.removesuffix(":latest")]))
        if "/" not in model.name:
            names += [f"library/{name}" for name in names]
        model.hidden_aliases.extend(names[1:])
        model.ignores_case = True
        return model

    async def read_details(self, models: list[Model]) -> None:
        loaded = await self.loaded_models()
        tags = entries_of(await self.upstream.find("/api/tags"), "models")
        digests = {str(tag.get("name")): tag.get("digest") for tag in tags}
        for model in models:
            model.weights_identity = identity_of(digests.get(model.name))
            model.cold = model.name not in loaded
            # The context length is reported only while the model is loaded, so keep the last one.
            model.context_limit = loaded.get(model.name) or self.context_limit(model.name)

    async def stores_responses(self, model: str) -> bool:
        return False

    async def loaded_models(self) -> dict[str, int]:
        """The context length of each loaded model, by name."""
        running = entries_of(await self.upstream.find("/api/ps"), "models")
        return {
            str(each.get("name")): uint32_or_zero(each.get("context_length")) for each in running
        }


class OllamaLoad(LoadReader):
    is_silent_while_queued = True
