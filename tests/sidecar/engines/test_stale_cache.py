"""KV from earlier weights is not reused, even if the engine cannot be told to clear its cache."""

import pytest
from aiohttp import web

from tests.sidecar.mocks.openai import MODEL
from tests.sidecar.mocks.vllm import VllmMock
from tokenplane.v1 import admin_pb2 as pb


async def salt_of(rig, engine, **body):
    assert (await rig.ask(**body)).status == 200
    return engine.generations[-1].body.get("cache_salt")


@pytest.mark.parametrize("can_clear", [False, True])
async def test_pushed_weights_get_a_new_salt_unless_the_cache_is_cleared(rig, can_clear):
    engine, salts = await rig.attach(VllmMock(dev_mode=can_clear)), []
    for version in ("step-1", "step-2"):
        salts.append(await salt_of(rig, engine))
        await rig.fleet.admin.PauseModel(pb.PauseModelRequest())
        await rig.fleet.admin.ResumeModel(pb.ResumeModelRequest(weights_version=version))
    salts += [await salt_of(rig, engine, cache_salt=own) for own in (None, None, "a", "b")]
    assert salts[2] == salts[3]
    if can_clear:
        assert salts == [None] * 4 + ["a", "b"]
    else:
        assert len(set(salts)) == 5


async def test_an_adapter_that_is_loaded_again_gets_a_new_salt(rig):
    engine, salts = await rig.attach(VllmMock()), []

    async def change(request):
        engine.models[1:] = [] if "unload" in request.path else [{"id": "sql", "parent": MODEL}]
        return web.Response()

    engine.routes |= dict.fromkeys(("/v1/load_lora_adapter", "/v1/unload_lora_adapter"), change)
    for _ in range(3):
        await rig.fleet.admin.LoadAdapter(pb.LoadAdapterRequest(name="sql", source="/sql"))
        salts.append(await salt_of(rig, engine, model="sql"))
        assert await salt_of(rig, engine, model="sql") == salts[-1]
        await rig.fleet.admin.UnloadAdapter(pb.UnloadAdapterRequest(name="sql"))
    assert len(set(salts)) == 3
    assert await salt_of(rig, engine) is None
