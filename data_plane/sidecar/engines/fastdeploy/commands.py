"""FastDeploy's admin routes: dynamic weight loading, and its scheduler's controller."""

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.engines.fastdeploy.discovery import FastDeployDiscovery
from data_plane.sidecar.parts.commands import Commands, weights_touched
from data_plane.sidecar.upstream.client import Route, on_port
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

_CONTROLLER = "--controller-port on the engine and --upstream-controller-port here"
# The status for clearing weights while they are being loaded, or loading them while being cleared.
_CONFLICTING_OPERATION = 403


class FastDeployCommands(Commands):
    discovery: FastDeployDiscovery

    async def clear_cache(self) -> None:
        """Reset the engine's scheduler, then report that this does not clear the cache."""
        await self._post(self._controller("/controller/reset_scheduler"), needs=_CONTROLLER)
        raise self._unsupported("clear its cache without a reload; only its queues were reset")

    async def clear_weights(self) -> None:
        await self._move_weights("/clear_load_weight")
        self.discovery.weights_unloaded = True

    async def update_weights(self, source: str) -> None:
        if source:
            raise self._unsupported("load weights from another place than it started with")
        await self.clear_weights()  # An update does nothing while weights are loaded.
        with weights_touched():
            await self._move_weights("/update_model_weight")

    async def configure_shards(self, shards: Shards) -> None:
        body: Object = {"reallocate_shard": shards.reallocate_shard}
        if shards.HasField("load_shards_num"):
            body["load_shards_num"] = shards.load_shards_num
        # On success the body has the shape of an error, so only the status is checked.
        await self._post(self._controller("/controller/scheduler"), body, needs=_CONTROLLER)

    async def _move_weights(self, path: str) -> None:
        upstream = self.upstream
        try:
            async with upstream.request("GET", path, None, upstream.admin_headers) as reply:
                await upstream.read(reply)
        except Failure as failure:
            if failure.http is not None and failure.http.status == _CONFLICTING_OPERATION:
                raise Failure(REASON_ENGINE_FAILED, f"{path} failed: {failure.message}") from None
            # The engine returns 404 both when the route is disabled and when the call times out.
            needs = "" if "timeout" in failure.message.lower() else "--dynamic-load-weight"
            raise self._command_failure(path, failure, needs) from None

    def _controller(self, path: str) -> Route:
        return on_port(self.upstream.settings.upstream_controller_port, path)
