"""vLLM's health, models and load."""

import re

from data_plane.codec.jsontext import Object
from data_plane.sidecar.parts.discovery import Discovery
from data_plane.sidecar.parts.gauges import Gauges, labels_of
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.upstream.client import Dormant
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.profile_pb2 import Load, Model

_START_TIME = re.compile(r"^process_start_time_seconds (\S{1,40})$", re.MULTILINE)


class VllmDiscovery(Discovery):
    owner = "vllm"
    has_rust_frontend = False
    _can_sleep = True

    async def check_health(self) -> None:
        """/health returns 200 even while the engine sleeps or is paused, when requests hang."""
        await super().check_health()
        if self._can_sleep and await self.is_sleeping():
            raise Dormant("the engine is asleep or paused")

    async def is_sleeping(self) -> bool:
        state = await self.upstream.find("/is_sleeping")
        self._can_sleep = bool(state)  # /sleep and /is_sleeping exist only in vLLM's dev mode.
        return bool(state.get("is_sleeping"))

    def model_of(self, entry: Object) -> Model:
        self.has_rust_frontend = str(entry.get("owned_by")).endswith("-rs")
        return super().model_of(entry)

    async def kv_event_sources(self) -> list[Source]:
        by_rank = await self.upstream.find("/kv_event_sources")
        configs = [by_rank[rank] for rank in sorted(by_rank, key=lambda rank: (len(rank), rank))]
        return [source for each in configs if (source := Source.of(each))]

    async def stores_responses(self, model: str) -> bool:
        """With its store disabled, vLLM rejects background mode before it looks up the response."""
        return await self._probe_response_store({"model": model, "background": True, "store": True})


class VllmLoad(LoadReader):
    gauges = Gauges(
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:(?:kv|gpu)_cache_usage_perc",
        rank_label="engine",
        computed_tokens="vllm:(?:prompt|generation)_tokens_total",
    )

    def parse(self, metrics: str) -> Load | None:
        """Also update the ranks, KV cache size and start time, which only the metrics report.

        The ranks are those behind this port, which may not be all of the deployment's.
        """
        discovery = self.discovery
        if (load := super().parse(metrics)) and load.HasField("running"):
            discovery.ranks = len(load.ranks) or 1
        discovery.kv_memory_tokens = _kv_memory_tokens(metrics, discovery.ranks or 1)
        tiers = labels_of("vllm:kv_offload_config_info", metrics)
        sizes = (_number(labels, "cpu_kv_cache_size_tokens") for labels in tiers)
        discovery.kv_offload_tokens = uint32_or_zero(max(sizes, default=0))
        if started := _START_TIME.search(metrics):
            discovery.instance = started[1]
        return load


def _kv_memory_tokens(metrics: str, ranks: int) -> int:
    """Older releases report only a block count, which is the total over all ranks."""
    info = next(iter(labels_of("vllm:cache_config_info", metrics)), {})
    if info.get("enable_prefix_caching") == "False":
        return 0
    tokens, blocks, block_size = (
        _number(info, key) for key in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return uint32_or_zero(tokens or blocks * block_size // ranks)


def _number(labels: dict[str, str], key: str) -> int:
    return int(labels[key]) if re.fullmatch(r"[0-9]{1,12}", labels.get(key, "")) else 0
