"""SGLang's health, models and load."""

import asyncio
import contextlib
import dataclasses
from typing import ClassVar

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.parts.discovery import Discovery, identity_of
from data_plane.sidecar.parts.gauges import Gauges, largest_of
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.upstream.client import Dormant
from data_plane.sidecar.upstream.replies import entries_of, parse
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_TIMEOUT, REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import Load, Model

# /health takes about a second on a healthy engine.
_HEALTH_SECONDS = 2.0
_FULL_POOL_USAGE = "sglang[:_]full_token_usage"


class SglangDiscovery(Discovery):
    owner = "sglang"
    #: The reply of /server_info. None until it has been read.
    server_info: Object | None = None
    #: Whether this sidecar has made the engine release its GPU memory.
    is_released = False
    #: Whether a health check has generated a token. Until then, the memory may be released.
    has_generated = False
    _has_ready_route = True

    async def check_health(self) -> None:
        if self.is_released:  # /health generates a token, which would crash some releases now.
            await self.upstream.get("/v1/models")
            return
        if not await self._is_ready():
            # After a failed health check, the engine stays unready until it passes one.
            with contextlib.suppress(Failure, TimeoutError):
                await asyncio.wait_for(self.upstream.get("/health"), _HEALTH_SECONDS)
            if not await self._is_ready():
                raise Dormant("the engine is not ready: it is starting, paused or stuck")
        try:
            await self.upstream.get("/health")
        except Failure as failure:
            if failure.reason == REASON_TIMEOUT and not self.has_generated:
                raise Dormant("the engine generates nothing; its memory may be released") from None
            raise
        self.has_generated = True

    async def check_without_partner(self) -> None:
        await self.upstream.get("/health_generate")

    async def read_details(self, models: list[Model]) -> None:
        if self.server_info is None:  # This route goes through the scheduler, so read it once.
            self.server_info = await self.upstream.find("/server_info", "/get_server_info")
        info = self.server_info
        ranks = entries_of(info, "internal_states")
        self.ranks = len(ranks) or uint32_or_zero(info.get("dp_size"))
        self.capacity = uint32_or_zero(
            sum(uint32_or_zero(rank.get("effective_max_running_requests_per_dp")) for rank in ranks)
            or info.get("max_running_requests")
        )
        caches_prefixes = not info.get("disable_radix_cache")
        self.kv_memory_tokens = uint32_or_zero(info.get("max_total_num_tokens")) * caches_prefixes
        self.bootstrap_port = uint32_or_zero(info.get("disaggregation_bootstrap_port"))
        # SGLang picks a new seed at each start, unless --random-seed is set.
        self.instance = identity_of(info.get("random_seed"), info.get("startup_time"))
        identity = await self._weights_identity(info)
        for model in models:
            if not model.parent:
                model.weights_identity = identity
        _name_models(models, str(info.get("served_model_name") or ""))

    async def model_info(self) -> Object:
        return await self.upstream.find("/model_info", "/get_model_info")

    async def kv_event_sources(self) -> list[Source]:
        try:
            source = Source.of(parse(str((self.server_info or {})["kv_events_config"]).encode()))
        except (KeyError, Failure):
            return []
        return source.for_ranks(self.ranks) if source else []

    async def stores_responses(self, model: str) -> bool:
        """Releases without the `enable_response_store` setting always store responses."""
        return bool((self.server_info or {}).get("enable_response_store", True))

    async def _weights_identity(self, server_info: Object) -> str:
        """Only /model_info reflects a reload. The model list's `root` is just the served name."""
        info = await self.model_info()
        version = info.get("weight_version")
        return identity_of(
            info.get("model_path"), server_info.get("revision"), version != "default" and version
        )

    async def _is_ready(self) -> bool:
        try:
            if self._has_ready_route:
                await self.upstream.get("/ready")
        except Failure as failure:
            if failure.reason == REASON_BUSY:
                return False
            if failure.reason != REASON_UNSUPPORTED:
                raise
            self._has_ready_route = False
        return True


class SglangLoad(LoadReader):
    gauges: ClassVar[Gauges] = Gauges(
        "sglang[:_]num_running_reqs",
        "sglang[:_]num_queue_reqs",
        "sglang[:_]token_usage",
        rank_label="dp_rank",
        computed_tokens="sglang[:_]realtime_tokens_total",  # It grows with each prefill chunk.
    )

    def parse(self, metrics: str) -> Load | None:
        """Also update the size of the CPU tier (HiCache), which only the metrics report.

        For a hybrid model, `token_usage` is that of the fullest pool, which may hold Mamba states
        or sliding windows. The KV memory size is that of the full-attention pool, so its gauge is
        read where the release has one.
        """
        host_tokens = largest_of("sglang[:_]hicache_host_total_tokens", metrics)
        self.discovery.kv_offload_tokens = uint32_or_zero(int(host_tokens or 0))
        gauges = self.gauges
        if largest_of(_FULL_POOL_USAGE, metrics) is not None:
            gauges = dataclasses.replace(gauges, kv_usage=_FULL_POOL_USAGE)
        return gauges.read(metrics)


def _name_models(models: list[Model], started_as: str) -> None:
    """Give each model a stable public name, and the local name under which SGLang serves it.

    After a weight update, SGLang lists its model under the path of the weights. It lists an adapter
    by its bare name, but applies the adapter only to requests for `BASE:ADAPTER`.
    """
    for model in models:
        if model.parent:
            model.local_name = f"{model.parent}:{model.name}"
            model.parent = started_as or model.parent
        elif started_as not in ("", model.name):
            model.local_name, model.name = model.name, started_as
            model.hidden_aliases.append(model.local_name)
