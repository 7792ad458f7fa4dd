"""Ollama."""

from data_plane.codec.jsontext import Object, dump, load_field
from data_plane.sidecar.dialects.commands import weights_touched
from data_plane.sidecar.dialects.openai import Dialect, entries_of, identity_of
from data_plane.sidecar.upstream.request import UpstreamRequest, prompts_of
from data_plane.sidecar.upstream.usage import count
from tokenplane.v1.profile_pb2 import Model


class Ollama(Dialect):
    name = "ollama"
    connectors = ()
    always_finishes = True
    _unloaded: tuple[str, ...] = ()

    takes_one_prompt = is_silent_while_queued = True

    async def check_health(self) -> None:
        await self.upstream.get("/api/version")

    def model_of(self, entry: Object) -> Model:
        model = super().model_of(entry)
        # The tag "latest" and the namespace "library" may be left out.
        names = list(dict.fromkeys([model.name, model.name.removesuffix(":latest")]))
        if "/" not in model.name:
            names += [f"library/{name}" for name in names]
        model.hidden_aliases.extend(names[1:])
        model.ignores_case = True
        return model

    async def complete(self, models: list[Model]) -> None:
        loaded = await self._loaded()
        tags = entries_of(await self.upstream.find("/api/tags"), "models")
        digests = {str(tag.get("name")): tag.get("digest") for tag in tags}
        for model in models:
            model.weights_identity = identity_of(digests.get(model.name))
            model.cold = model.name not in loaded
            # The limit shows only while the model is loaded.
            model.context_limit = loaded.get(model.name) or self.context_limit(model.name)

    async def stores_responses(self, model: str) -> bool:
        return False

    async def adapt(self, request: UpstreamRequest, model: str) -> None:
        await super().adapt(request, model)
        if request.kind == "completion" and len(prompts := prompts_of(request.body)) == 1:
            request.body["prompt"] = prompts[0]  # A gRPC client's prompt is always in a list.
        if (limit := request.body.get("max_completion_tokens")) is not None:
            request.body["max_tokens"] = limit
        if request.kind == "chat" and b'"reasoning_content"' in (
            data := dump(request.body.get("messages"))
        ):
            request.body["messages"] = list(map(_with_own_key, load_field(data, "messages")))

    async def clear_weights(self) -> None:
        loaded = tuple(await self._loaded())
        for model in loaded:
            await self.commands.post("/api/generate", {"model": model, "keep_alive": 0})
        self._unloaded = loaded or self._unloaded

    async def update_weights(self, source: str) -> None:
        if source:
            raise self.commands.cannot("load weights from a given place: use `ollama create`")
        await self.clear_weights()
        with weights_touched():
            for model in self._unloaded:  # With no prompt, this route only loads the model.
                await self.commands.post("/api/generate", {"model": model})
        self._unloaded = ()

    async def _loaded(self) -> dict[str, int]:
        running = entries_of(await self.upstream.find("/api/ps"), "models")
        return {str(each.get("name")): count(each.get("context_length")) for each in running}


def _with_own_key(message: object) -> object:
    """Ollama reads an earlier turn's reasoning only under `reasoning`."""
    if isinstance(message, dict) and message.get("reasoning_content"):
        return {"reasoning": message["reasoning_content"]} | message
    return message
