"""An operator's commands, through each engine's own routes."""

import pytest

from data_plane.transport.failure import Failure
from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import OpenAiMock
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED


async def attach(rig, mock, **settings):
    return mock, (await rig.attach(mock, **settings)).host.engine


async def fails_with(reason, command, says=""):
    with pytest.raises(Failure, match=says or None) as failure:
        await command
    assert failure.value.reason == reason


@pytest.mark.parametrize("cleared", [False, True])
async def test_vllm_sleeps_and_reloads(rig, cleared):
    engine, sidecar = await attach(rig, VllmMock(dev_mode=True))
    if cleared:
        await sidecar.clear_weights()
    await sidecar.update_weights("")
    await sidecar.check()
    await sidecar.clear_cache()
    paths = ["/sleep", "/wake_up", "/collective_rpc", "/wake_up", "/v1/completions"]
    assert [seen.path for seen in engine.seen] == [*paths, "/reset_prefix_cache"]


async def test_sglang_loads_from_its_own_folder_or_a_new_one(rig):
    engine, sidecar = await attach(rig, SglangMock())
    for source, loaded in [("", "/models/toy"), ("/models/new", "/models/new")]:
        await sidecar.update_weights(source)
        assert engine.seen[-1].body == {"model_path": loaded}
        await sidecar.clear_weights()
        await sidecar.clear_weights()
        assert engine.released
    await fails_with(REASON_ENGINE_FAILED, sidecar.update_weights("/none"), "no such folder")


async def test_fastdeploy_is_cleared_before_it_is_updated_and_is_well_right_after(rig):
    engine, sidecar = await attach(rig, FastDeployMock(), probe_interval=0.02)
    await sidecar.update_weights("")
    await sidecar.clear_weights()
    await until(lambda: engine.host.news.condition.trouble)
    await sidecar.update_weights("")
    assert (engine.loads, engine.host.news.condition.trouble) == (2, "")


async def test_fastdeploys_controller_is_called_on_its_own_port(rig):
    controller = await rig.serve(FastDeployMock())
    engine, sidecar = await attach(rig, FastDeployMock(), upstream_controller_port=controller.port)
    await sidecar.configure_shards(Shards(load_shards_num=4, reallocate_shard=True))
    assert controller.seen[-1].body == {"load_shards_num": 4, "reallocate_shard": True}
    await sidecar.clear_cache()
    assert (controller.seen[-1].path, engine.seen) == ("/controller/reset_scheduler", [])


async def test_an_engine_without_the_route_says_what_turns_it_on(rig):
    for mock, says in [
        (VllmMock(), "VLLM_SERVER_DEV_MODE"),
        (FastDeployMock(dynamic_weights=False), "--dynamic-load-weight"),
        (OpenAiMock(), "cannot"),
    ]:
        _, sidecar = await attach(rig, mock)
        await fails_with(REASON_UNSUPPORTED, sidecar.clear_weights(), says)
        await fails_with(REASON_UNSUPPORTED, sidecar.update_weights(""), says)
    await fails_with(REASON_UNSUPPORTED, sidecar.clear_cache())
    await fails_with(REASON_UNSUPPORTED, sidecar.configure_shards(Shards()))


async def test_a_check_really_generates_or_embeds(rig):
    engine, sidecar = await attach(rig, VllmMock())
    engine.refuse(400, "this model only embeds")
    await sidecar.check()
    assert engine.seen[-1].path == "/v1/embeddings"
    engine.refuse(500, "the engine is dead")
    await fails_with(REASON_ENGINE_FAILED, sidecar.check(), "dead")


async def test_a_check_does_not_hang_on_an_engine_that_needs_a_partner(rig):
    engine, sidecar = await attach(rig, SglangMock("decode"), role="decode")
    await sidecar.check()
    assert "/health_generate" in engine.paths
    assert not engine.seen
