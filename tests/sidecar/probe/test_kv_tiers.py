"""The sidecar's discovery of a KV cache's CPU tier, and of the gauge that fits the cache's size."""

import pytest
from aiohttp import web

from tests.harness.waiting import until
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock

GPU = 'vllm:cache_config_info{kv_cache_size_tokens="900"} 1.0\n'


def offload(tokens):
    return f'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{tokens}",engine="0"}} 1.0\n'


def with_metrics(engine, text):
    async def metrics(request):
        return web.Response(text=text)

    engine.routes["/metrics"] = metrics
    return engine


def sizes(rig, engine):
    profile = rig.seen_as(engine).profile
    return profile.kv_memory_tokens, profile.kv_device_tokens


@pytest.mark.parametrize(
    ("metrics", "flag", "expected"),
    [
        (GPU + offload(2700), 0, (2700, 900)),
        (GPU + offload("") + offload(2700), 0, (2700, 900)),
        (GPU + offload("None"), 0, (900, 0)),
        (GPU + offload(100), 0, (900, 0)),
        (offload(2700), 0, (0, 0)),
        (GPU, 5000, (5000, 900)),
        (GPU + offload(2700), 5000, (5000, 900)),
        (GPU + offload(2700), 500, (500, 0)),
    ],
)
async def test_vllm_reports_its_largest_tier_and_its_gpu_memory(rig, metrics, flag, expected):
    await rig.attach(engine := with_metrics(VllmMock(), metrics), kv_memory_tokens=flag)
    assert sizes(rig, engine) == expected


async def test_sglang_reports_its_host_tier(rig):
    async def server_info(request):
        return web.json_response({"max_total_num_tokens": 900})

    engine = with_metrics(SglangMock(), 'sglang:hicache_host_total_tokens{tp_rank="0"} 1800.0\n')
    engine.routes["/server_info"] = server_info
    await rig.attach(engine)
    assert sizes(rig, engine) == (1800, 900)


@pytest.mark.parametrize(("full", "usage"), [("sglang:full_token_usage 0.25\n", 0.25), ("", 0.75)])
async def test_sglangs_kv_usage_is_that_of_its_full_attention_pool(rig, full, usage):
    metrics = f"sglang:token_usage 0.75\nsglang:mamba_usage 0.75\n{full}"
    await rig.attach(engine := with_metrics(SglangMock(), metrics))
    await until(lambda: rig.seen_as(engine).load.HasField("kv_usage"))
    assert rig.seen_as(engine).load.kv_usage == usage
