"""llama-server's admin routes."""

from data_plane.sidecar.engines.llamacpp.discovery import LlamaCppDiscovery
from data_plane.sidecar.parts.commands import Commands
from data_plane.sidecar.upstream.usage import uint32_or_zero


class LlamaCppCommands(Commands):
    discovery: LlamaCppDiscovery

    async def clear_cache(self) -> None:
        """Erase every slot of every loaded model."""
        if not (self.discovery.capacity or self.discovery.is_router_mode):
            raise self._unsupported("clear its cache")
        for model, props in self.discovery.props.items():
            for slot in range(uint32_or_zero(props.get("total_slots"))):
                route = f"/slots/{slot}?action=erase"
                await self._post(route, {"model": model}, needs="--slot-save-path")
