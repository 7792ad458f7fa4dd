"""An operator's commands, through each engine's own routes."""

import pytest
from aiohttp import web

from data_plane.contract.failure import Failure
from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import MODEL, OpenAiMock, forever
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tokenplane.v1.admin_pb2 import ClearWeightsRequest, UpdateWeightsRequest
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED


async def attach(rig, mock, **settings):
    return mock, (await rig.attach(mock, **settings)).host.engine


async def fails_with(reason, command, says=""):
    with pytest.raises(Failure, match=says or None) as failure:
        await command
    assert failure.value.reason == reason


async def test_a_refusal_after_the_first_step_leaves_the_weights_unloaded(rig):
    engine = await rig.attach(VllmMock(dev_mode=True))
    del engine.routes["/collective_rpc"]
    [outcome] = (await rig.fleet.admin.UpdateWeights(UpdateWeightsRequest())).outcomes
    assert "/collective_rpc failed" in outcome.error.message
    assert rig.seen_as(engine).state == "weights out"


async def test_a_sleep_that_did_not_happen_is_no_success(rig):
    engine = await rig.attach(VllmMock(dev_mode=True))
    engine.routes["/sleep"] = engine.health
    [outcome] = (await rig.fleet.admin.ClearWeights(ClearWeightsRequest())).outcomes
    assert "--enable-sleep-mode" in outcome.error.message
    assert rig.seen_as(engine).state == "ready"


async def test_sglang_that_fails_halfway_through_loading_stays_out_of_service(rig):
    _, sidecar = await attach(rig, SglangMock())
    await fails_with(REASON_ENGINE_FAILED, sidecar.update_weights("/none"), "out of memory")


async def test_a_sglang_whose_memory_was_released_before_the_sidecar_came_can_be_reloaded(rig):
    """Only on a GPU does it then stop answering."""
    engine = SglangMock()
    engine.released = True
    engine.routes["/health"] = lambda request: (forever if engine.released else _fine)()
    _, sidecar = await attach(rig, engine, probe_timeout=0.3)
    assert "memory may be released" in rig.seen_as(engine).condition.trouble
    await sidecar.update_weights("")
    assert (await rig.ask()).status == 200


async def _fine():
    return web.Response()


async def test_sglang_is_asked_for_an_adapter_after_its_bases_name(rig):
    """With the adapter's name alone it would answer from the base model."""
    engine, sidecar = await attach(rig, SglangMock())

    async def load(request):
        engine.models.append({"id": (await request.json())["lora_name"], "parent": MODEL})
        return web.json_response({"success": True})

    engine.routes["/load_lora_adapter"] = load
    await sidecar.load_adapter("mine", "/adapters/mine")
    await until(lambda: "mine" in rig.seen_as(engine).models)
    assert (await rig.ask(model="mine")).json["model"] == "mine"
    assert engine.seen[-1].body["model"] == f"{MODEL}:mine"


async def test_fastdeploy_is_cleared_before_it_is_updated_and_is_healthy_right_after(rig):
    engine, sidecar = await attach(rig, FastDeployMock(), probe_interval=0.02)
    await sidecar.update_weights("")
    await sidecar.clear_weights()
    await until(lambda: engine.host.state.condition.trouble)
    await sidecar.update_weights("")
    assert (engine.loads, engine.host.state.condition.trouble) == (2, "")


async def test_fastdeploys_controller_is_called_on_its_own_port(rig):
    controller = await rig.serve(FastDeployMock())
    engine, sidecar = await attach(rig, FastDeployMock(), upstream_controller_port=controller.port)
    await sidecar.configure_shards(Shards(load_shards_num=4, reallocate_shard=True))
    assert controller.seen[-1].body == {"load_shards_num": 4, "reallocate_shard": True}
    await fails_with(REASON_UNSUPPORTED, sidecar.clear_cache(), "only its queues")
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
