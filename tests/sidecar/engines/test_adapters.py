"""A request is answered by the adapter that it names, and only by one that its team may use."""

import pytest
from aiohttp import web

from data_plane.access.settings import TeamSettings
from tests.sidecar.mocks.openai import MODEL
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import CHAT, COMPLETIONS

RED, FREE = ({"authorization": f"Bearer {key}"} for key in ("red", "free"))


async def sglang_with_adapters(rig):
    async def generate(request):
        return web.json_response({"text": "", "adapter": (await request.json()).get("lora_path")})

    engine = SglangMock()
    engine.models += [{"id": name, "parent": MODEL} for name in ("sql", "private")]
    engine.routes["/generate"] = generate
    return await rig.attach(engine)


@pytest.fixture
async def teams(start_rig):
    team = (TeamSettings("red", models=(MODEL, "sql")),)
    return await start_rig(api_key=("key=red,team=red", "free"), team=team)


async def test_the_native_route_is_answered_by_the_named_adapter(rig):
    await sglang_with_adapters(rig)
    for model, adapter in (("sql", "sql"), (MODEL, None)):
        assert (await rig.ask("/generate", model=model, text="Hi")).json["adapter"] == adapter


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, {}), (COMPLETIONS, {}), ("/generate", {}), ("/v1/responses", {"input": "Hi"})],
)
async def test_lora_path_selects_only_a_model_of_the_team(teams, path, body):
    engine = await sglang_with_adapters(teams)
    for selected in ("private", ["sql", "private"]):
        assert (await teams.ask(path, headers=RED, lora_path=selected, **body)).status == 404
    assert not engine.seen
    engine.routes["/v1/responses"] = engine.routes["/generate"]
    assert (await teams.ask(path, headers=RED, lora_path="sql", **body)).status == 200
    assert (await teams.ask(path, headers=FREE, lora_path="private", **body)).status == 200


async def test_lora_path_is_recognised_however_the_json_spells_it(teams):
    await sglang_with_adapters(teams)
    for body, status in (
        (rb'{"model": "toy", "lora\u005fpath": "private"}', 404),
        (rb'{"model": "toy", "text": "\"lora_path\": \"private\""}', 200),
    ):
        async with teams.http.post(f"{teams.url}/generate", data=body, headers=RED) as reply:
            assert reply.status == status


async def test_vllms_cache_is_emptied_before_an_adapter_is_loaded_again(rig):
    engine = await rig.attach(VllmMock(dev_mode=True))

    async def change(request):
        adapter = [] if "unload" in request.path else [{"id": "sql", "parent": MODEL}]
        engine.models[1:] = adapter
        return web.Response()

    engine.routes |= dict.fromkeys(("/v1/load_lora_adapter", "/v1/unload_lora_adapter"), change)
    sidecar = engine.host.engine
    await sidecar.load_adapter("sql", "/adapters/sql")
    await sidecar.unload_adapter("sql")
    assert "/reset_prefix_cache" not in engine.paths
    await sidecar.load_adapter("sql", "/adapters/sql")
    assert [each.path for each in engine.seen[-2:]] == [
        "/reset_prefix_cache",
        "/v1/load_lora_adapter",
    ]
