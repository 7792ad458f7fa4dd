"""Load: how many requests an engine is running and queueing, and how full its KV cache is."""

from typing import ClassVar

from data_plane.sidecar.parts.discovery import Part
from data_plane.sidecar.parts.gauges import Gauges
from data_plane.sidecar.upstream.client import on_port
from tokenplane.v1.profile_pb2 import Load


class LoadReader(Part):
    #: The engine's Prometheus gauges. None if it has none.
    gauges: ClassVar[Gauges | None] = None
    #: For an engine without gauges: whether a stream with no output yet can be counted as queued.
    is_silent_while_queued: ClassVar[bool] = False

    async def read(self) -> Load | None:
        """The load that the engine reports. Raises Failure if its metrics are disabled."""
        if self.gauges is None:
            return None
        route = on_port(self.upstream.settings.upstream_metrics_port, "/metrics")
        return self.parse((await self.upstream.get(route)).decode(errors="replace"))

    def parse(self, metrics: str) -> Load | None:
        return self.gauges.read(metrics) if self.gauges else None
