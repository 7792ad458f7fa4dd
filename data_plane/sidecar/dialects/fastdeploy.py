"""FastDeploy."""

from collections.abc import Mapping
from typing import ClassVar

from yarl import URL

from data_plane.codec.jsontext import Object
from data_plane.sidecar.dialects.openai import Dialect
from data_plane.transport.failure import Failure
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED

_CONTROLLER = "--controller-port on the engine and --upstream-controller-port here"


class FastDeploy(Dialect):
    name = owner = "fastdeploy"
    hand_offs = ("flat", "nested", "shared")
    gauges: ClassVar[Mapping[str, str]] = {
        "running": "fastdeploy:num_requests_running",
        "waiting": "fastdeploy:num_requests_waiting",
        "kv_usage": "fastdeploy:gpu_cache_usage_perc",
    }
    always_finishes = True
    failed_finishes = ("pd_reschedule",)

    async def clear_cache(self) -> None:
        await self.command(self._controller("/controller/reset_scheduler"), needs=_CONTROLLER)

    async def clear_weights(self) -> None:
        await self._move_weights("/clear_load_weight")

    async def update_weights(self, source: str) -> None:
        if source:
            raise self.cannot("load weights from another place than the one it started with")
        await self.clear_weights()  # An update does nothing while weights are loaded.
        try:
            await self._move_weights("/update_model_weight")
        except Failure as failure:
            raise Failure(REASON_ENGINE_FAILED, failure.message) from None

    async def configure_shards(self, shards: Shards) -> None:
        body: Object = {"reallocate_shard": shards.reallocate_shard}
        if shards.HasField("load_shards_num"):
            body["load_shards_num"] = shards.load_shards_num
        # Success comes as a 200 in the shape of an error, so only the status counts.
        await self.command(self._controller("/controller/scheduler"), body, needs=_CONTROLLER)

    async def _move_weights(self, path: str) -> None:
        try:
            async with self.upstream.request("GET", path) as reply:
                await self.upstream.read(reply)
        except Failure as failure:
            # The engine answers 404 both when the route is off and when it runs out of time.
            if failure.reason == REASON_UNSUPPORTED and "timeout" not in failure.message.lower():
                raise self.cannot(f"serve {path} without --dynamic-load-weight") from None
            raise Failure(REASON_ENGINE_FAILED, f"{path} failed: {failure.message}") from None

    def _controller(self, path: str) -> str | URL:
        return self.upstream.on_port(self.upstream.settings.upstream_controller_port, path)
