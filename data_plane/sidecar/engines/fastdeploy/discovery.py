"""FastDeploy's health and load."""

from data_plane.contract.failure import Failure
from data_plane.sidecar.parts.discovery import Discovery
from data_plane.sidecar.parts.gauges import Gauges
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.upstream.client import Dormant
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_UNSUPPORTED


class FastDeployDiscovery(Discovery):
    owner = "fastdeploy"
    weights_unloaded = False

    async def check_health(self) -> None:
        """Without weights, /health returns 304, and 404 once the worker has been idle for 30 s."""
        try:
            await super().check_health()
        except Failure as failure:
            self.weights_unloaded |= failure.reason == REASON_BUSY and failure.http is None
            if self.weights_unloaded and failure.reason in (REASON_BUSY, REASON_UNSUPPORTED):
                raise Dormant("the engine's weights are unloaded") from None
            raise
        self.weights_unloaded = False

    async def stores_responses(self, model: str) -> bool:
        return False


class FastDeployLoad(LoadReader):
    gauges = Gauges(
        "fastdeploy:num_requests_running",
        "fastdeploy:num_requests_waiting",
        "fastdeploy:gpu_cache_usage_perc",
    )
