"""SGLang's admin routes: the prefix cache, weight updates and LoRA adapters."""

from data_plane.contract.failure import Failure
from data_plane.sidecar.engines.sglang.discovery import SglangDiscovery
from data_plane.sidecar.parts.commands import Commands, weights_touched
from data_plane.sidecar.upstream.replies import parse
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

_NEWER = "a newer release"
# SGLang flushes its cache only when it is idle, and it may still be finishing a probe's request.
_FLUSH_SECONDS = 5
# SGLang's error for a source that it could not open. The loaded weights are then unchanged.
_UNREADABLE_SOURCE = "Failed to get weights iterator"


class SglangCommands(Commands):
    discovery: SglangDiscovery

    async def clear_cache(self) -> None:
        await self._post(f"/flush_cache?timeout={_FLUSH_SECONDS}", needs=_NEWER)

    async def clear_weights(self) -> None:
        if not self.discovery.is_released:
            await self._post("/release_memory_occupation", needs=_NEWER)
            self.discovery.is_released = True

    async def update_weights(self, source: str) -> None:
        discovery = self.discovery
        if not (path := source or (await discovery.model_info()).get("model_path")):
            raise self._unsupported("report where its weights are, so name a source")
        if discovery.is_released or not discovery.has_generated:
            await self._post("/resume_memory_occupation", needs=_NEWER)
            discovery.is_released = False
            with weights_touched():
                await self._load_weights(path)
        else:
            await self._load_weights(path)

    async def load_adapter(self, name: str, source: str) -> None:
        body = {"lora_name": name, "lora_path": source}
        await self._post_adapter("/load_lora_adapter", body, _NEWER)

    async def unload_adapter(self, name: str) -> None:
        await self._post_adapter("/unload_lora_adapter", {"lora_name": name}, _NEWER)

    async def _load_weights(self, path: str) -> None:
        body = {"model_path": path}
        try:
            reply = await self._post("/update_weights_from_disk", body, needs=_NEWER)
        except Failure as failure:
            if _UNREADABLE_SOURCE in failure.message:
                raise Failure.invalid(failure.message) from None
            raise
        if not (result := parse(reply)).get("success"):
            message = f"the engine did not load the weights: {result.get('message')}"
            raise Failure(REASON_ENGINE_FAILED, message)
