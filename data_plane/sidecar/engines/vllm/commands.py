"""vLLM's admin routes: the prefix cache, sleep mode and LoRA adapters."""

import logging

from data_plane.contract.failure import Failure
from data_plane.sidecar.engines.vllm.discovery import VllmDiscovery
from data_plane.sidecar.parts.commands import Commands, weights_touched
from data_plane.sidecar.upstream.replies import parse
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED

log = logging.getLogger("tokenplane.sidecar")

_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
_SLEEP_MODE = f"{_DEV_MODE} and --enable-sleep-mode"
_ADAPTERS = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"


class VllmCommands(Commands):
    discovery: VllmDiscovery
    #: Unloaded adapters whose KV may still be in the prefix cache.
    _unloaded: frozenset[str] = frozenset()

    async def clear_cache(self) -> None:
        try:
            await self._reset_prefix_cache()
        except Failure as failure:
            # The SDK continues with new weights after this error, and after no other.
            if failure.reason == REASON_UNSUPPORTED:
                self.discovery.stale_cache.invalidate()
            raise

    async def _reset_prefix_cache(self) -> None:
        reply = await self._post("/reset_prefix_cache", needs=_DEV_MODE)
        if reply.strip() and parse(reply).get("success") is False:  # Older releases send no body.
            raise Failure(REASON_ENGINE_FAILED, "the engine keeps its cache while requests use it")

    async def clear_weights(self) -> None:
        try:
            await self._post("/sleep?level=2", needs=_SLEEP_MODE)
        except Failure as failure:
            if failure.reason == REASON_ENGINE_FAILED and not await self.discovery.is_sleeping():
                raise Failure.invalid(f"{failure.message}; it needs {_SLEEP_MODE}") from None
            raise
        with weights_touched():
            is_sleeping = await self.discovery.is_sleeping()
        if not is_sleeping:
            raise self._unsupported(f"sleep without {_SLEEP_MODE}")

    async def update_weights(self, source: str) -> None:
        if source:
            raise self._unsupported("load weights from another place than it started with")
        if not await self.discovery.is_sleeping():
            await self.clear_weights()
        with weights_touched():
            await self._post("/wake_up?tags=weights")
            await self._post("/collective_rpc", {"method": "reload_weights"})
            await self._post("/wake_up?tags=kv_cache")
            if await self.discovery.is_sleeping():
                raise Failure(REASON_ENGINE_FAILED, "the engine did not wake up")

    async def load_adapter(self, name: str, source: str) -> None:
        """Clear the prefix cache before reloading an adapter, whose files may have changed.

        The cache identifies an adapter only by its name and path. If it cannot be cleared, the
        adapter gets a new salt.
        """
        if name in self._unloaded:
            try:
                await self._reset_prefix_cache()
                self._unloaded = frozenset()
            except Failure as failure:
                log.info("%r gets a new cache salt: %s", name, failure.message)
                self.discovery.stale_cache.invalidate(name)
        body = {"lora_name": name, "lora_path": source}
        await self._post_adapter("/v1/load_lora_adapter", body, _ADAPTERS)

    async def unload_adapter(self, name: str) -> None:
        await self._post_adapter("/v1/unload_lora_adapter", {"lora_name": name}, _ADAPTERS)
        self._unloaded |= {name}
