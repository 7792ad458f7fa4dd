"""Unloading and reloading Ollama's models."""

from data_plane.sidecar.engines.ollama.discovery import OllamaDiscovery
from data_plane.sidecar.parts.commands import Commands, weights_touched


class OllamaCommands(Commands):
    discovery: OllamaDiscovery
    #: The models that `clear_weights` unloaded, and that `update_weights` will load again.
    _unloaded: tuple[str, ...] = ()

    async def clear_weights(self) -> None:
        loaded = tuple(await self.discovery.loaded_models())
        for model in loaded:
            await self._post("/api/generate", {"model": model, "keep_alive": 0})
        self._unloaded = loaded or self._unloaded

    async def update_weights(self, source: str) -> None:
        if source:
            raise self._unsupported("load weights from a given place: use `ollama create`")
        await self.clear_weights()
        with weights_touched():
            for model in self._unloaded:  # Without a prompt, this route only loads the model.
                await self._post("/api/generate", {"model": model})
        self._unloaded = ()
