"""An answer never moves between different weights, and a version never outlives its weights."""

import json

import pytest
from aiohttp import web

from data_plane.sdk.state_file import StateFile
from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import MODEL, OpenAiMock
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tokenplane.v1 import admin_pb2 as pb

VERSION = "x-tokenplane-weights-version"
KINDS = [VllmMock, SglangMock, FastDeployMock, OpenAiMock]


@pytest.fixture
async def rig(start_rig):
    return await start_rig(breaker_failures=1000, max_waiting_time=0.2)


def serving(kind, path, adapter=None, **options):
    mock = kind(**options)
    mock.model_path = path
    mock.models[0]["root"] = MODEL if kind is SglangMock else path
    if adapter:
        mock.models.append({"id": "sql", "parent": MODEL, "root": adapter})
    return mock


async def break_once(rig, engines, **body):
    """Break the first attempt and stop its engine. Return the reply and the engines it used."""
    used = []

    def breaking(engine):
        async def generate(request):
            if not (await request.json()).get("stream"):
                return await engine.generate(request)
            if not used:
                engine.host.state.set_condition(drained=True)
            engine.dies_after = None if used else 4
            used.append(engine)
            return await engine.generate(request)

        return generate

    for engine in engines:
        engine.on_generate(breaking(engine))
    return await rig.ask(stream=True, temperature=0, **body), set(used)


async def status_warnings(rig):
    fleet = await rig.fleet.admin.GetFleet(pb.GetFleetRequest())
    return [f"{problem.summary}: {problem.detail}" for problem in fleet.problems]


@pytest.mark.parametrize("kind", KINDS)
async def test_an_answer_does_not_move_to_other_weights(rig, kind):
    engines = [
        await rig.attach(serving(kind, f"/models/{name}"), name=name) for name in ("base", "tuned")
    ]
    [warning] = await status_warnings(rig)
    assert "/models/base on base; /models/tuned on tuned" in warning
    assert "--weights-version" in warning
    reply, used = await break_once(rig, engines)
    assert reply.error and len(used) == 1
    assert "/models" not in reply.raw.decode() + reply.headers[VERSION]


@pytest.mark.parametrize(
    ("kinds", "other_path", "declared"),
    [
        *(((kind, kind), "/models/a", "") for kind in KINDS),
        ((VllmMock, SglangMock), "/models/a/", ""),
        ((VllmMock, VllmMock), "/mnt/copy", "v1"),
    ],
)
async def test_an_answer_moves_between_equal_weights(rig, kinds, other_path, declared):
    engines = [
        await rig.attach(serving(kind, path), weights_version=declared)
        for kind, path in zip(kinds, ("/models/a", other_path), strict=True)
    ]
    whole = await rig.ask(stream=True, temperature=0)
    assert await status_warnings(rig) == []
    reply, used = await break_once(rig, engines)
    assert (reply.error, reply.text, len(used)) == (None, whole.text, 2)


@pytest.mark.parametrize("declared", ["", "v1"])
@pytest.mark.parametrize(
    ("model", "other", "moves"), [("sql", "/b", False), ("sql", "/a", True), (MODEL, "/b", True)]
)
async def test_an_adapter_has_an_identity_of_its_own(rig, declared, model, other, moves):
    engines = [
        await rig.attach(serving(VllmMock, "/models/a", adapter), weights_version=declared)
        for adapter in ("/a", other)
    ]
    assert len(await status_warnings(rig)) == (other != "/a")
    reply, used = await break_once(rig, engines, model=model)
    assert (reply.error is None, len(used) == 2) == (moves, moves)


async def test_an_adapter_does_not_move_to_another_base_model(rig):
    engines = [
        await rig.attach(serving(VllmMock, path, "/a"), served_model_name=("public",))
        for path in ("/models/a", "/models/b")
    ]
    reply, used = await break_once(rig, engines, model="sql")
    assert reply.error and len(used) == 1


async def test_prefill_pairs_only_with_a_decode_engine_of_the_same_weights(rig):
    peers = {}
    await rig.attach(serving(VllmMock, "/models/a", peers=peers), role="prefill")
    other = await rig.attach(serving(VllmMock, "/models/b", peers=peers), role="decode")
    assert sum("has no partner" in line for line in await status_warnings(rig)) == 2
    same = await rig.attach(serving(VllmMock, "/models/a", peers=peers), role="decode")
    for _ in range(4):
        assert (await rig.ask()).status == 200
    assert (same.transfers, other.transfers) == (4, 0)


async def restart(rig, engine, path, *, with_sidecar):
    if with_sidecar:
        engine.host.stop()
        await engine.host.task
    await engine.stop()
    if not with_sidecar:
        await until(lambda: rig.seen_as(engine).state == "unhealthy")
    engine.model_path, engine.models[0]["id"] = path, MODEL
    await engine.start()
    if with_sidecar:
        await rig.attach(engine, probe_interval=0.02)
    await until(lambda: rig.seen_as(engine).state == "ready")


@pytest.mark.parametrize("with_sidecar", [False, True])
async def test_a_rollouts_version_ends_when_the_engine_returns_with_other_weights(
    rig, with_sidecar
):
    engine = await rig.attach(serving(SglangMock, "/models/v1"), probe_interval=0.02)
    first = (await rig.ask()).headers[VERSION]
    update = pb.UpdateWeightsRequest(source="/models/v2", weights_version="v2")
    await rig.fleet.admin.UpdateWeights(update)
    await restart(rig, engine, "/models/v2", with_sidecar=with_sidecar)
    assert (await rig.ask()).headers[VERSION] == "v2"
    await restart(rig, engine, "/models/v1", with_sidecar=with_sidecar)
    assert (await rig.ask()).headers[VERSION] == first
    assert rig.seen_as(engine).profile.weights_version == ""  # So a rollout does not skip it.
    await restart(rig, engine, "/models/v2", with_sidecar=True)
    assert (await rig.ask()).headers[VERSION] not in ("v2", first)


async def test_a_reload_from_another_source_does_not_keep_the_version(rig):
    await rig.attach(serving(SglangMock, "/models/v1"))
    update = rig.fleet.admin.UpdateWeights
    await update(pb.UpdateWeightsRequest(source="/models/v2", weights_version="v2"))
    await update(pb.UpdateWeightsRequest(source="/models/v3"))
    assert (await rig.ask()).headers[VERSION].startswith("auto-")


@pytest.mark.parametrize("with_sidecar", [False, True])
async def test_the_version_of_pushed_weights_ends_with_the_engines_process(rig, with_sidecar):
    engine, info = SglangMock(), {"random_seed": 1, "model_path": "/models/v1"}

    async def server_info(request):
        return web.json_response(info)

    engine.routes["/server_info"] = engine.routes["/model_info"] = server_info
    await rig.attach(engine, probe_interval=60 if with_sidecar else 0.02)
    await rig.fleet.admin.PauseModel(pb.PauseModelRequest())
    info["weight_version"] = "901"
    await rig.fleet.admin.ResumeModel(pb.ResumeModelRequest(weights_version="step-901"))
    await restart(rig, engine, "", with_sidecar=with_sidecar)  # The same process answers again.
    assert (await rig.ask()).headers[VERSION] == "step-901"
    info["random_seed"] = 2
    await restart(rig, engine, "", with_sidecar=with_sidecar)
    assert (await rig.ask()).headers[VERSION].startswith("auto-")


async def test_a_version_outlasts_new_models_and_adapters(rig):
    engine = await rig.attach(serving(VllmMock, "/models/a", dev_mode=True), probe_interval=0.02)
    await rig.fleet.admin.UpdateWeights(pb.UpdateWeightsRequest(weights_version="v2"))
    engine.models += [{"id": "sql", "parent": MODEL, "root": "/a"}, {"id": "more", "root": "/b"}]
    await until(lambda: "more" in rig.seen_as(engine).models)
    assert (await rig.ask()).headers[VERSION] == "v2"


async def test_a_state_file_of_0_2_0_opens_and_its_version_can_end(rig):
    path = StateFile("", "old")._path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"drained": True, "drain_reason": "why", "weights_version": "v2"}))
    engine = await rig.attach(serving(SglangMock, "/models/v2"), name="old", probe_interval=0.02)
    seen = rig.seen_as(engine)
    assert (seen.state, seen.profile.weights_version) == ("drained", "v2")
    assert json.loads(path.read_text())["weights_identities"] == {MODEL: "/models/v2"}
    engine.model_path = "/models/v1"
    await until(lambda: not seen.profile.weights_version)
    assert json.loads(path.read_text()) == {"drained": True, "drain_reason": "why"}


async def test_a_rollout_does_not_declare_different_weights_equal_by_itself(rig, processes):
    engines = [await rig.attach(serving(VllmMock, path, dev_mode=True)) for path in ("/a", "/b")]
    rollout = processes.tokenplane("rollout", "--control-plane", rig.fleet.address)
    assert await rollout.exited() == 2
    assert "report different weights" in rollout.output
    assert [engine.seen for engine in engines] == [[], []]
