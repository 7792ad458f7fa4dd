"""Each of an operator's commands does what it says, and an engine that cannot serve is out."""

import asyncio

import pytest

from tests.engines import table
from tests.engines.client import ask, call, metric
from tests.engines.servers import models
from tests.engines.servers.models import MODEL
from tests.engines.servers.sglang import ADMIN_KEY
from tests.harness.waiting import until
from tokenplane.v1 import admin_pb2 as pb

BOTH = pytest.mark.parametrize("engine", ["vllm", "sglang"], indirect=True)
SETTINGS = {"upstream_admin_key": ADMIN_KEY, "probe_interval": 0.2}
# Long enough for several blocks of the prefix cache.
STORY = {"prompt": "Once upon a time there was a little fox. " * 12, "max_tokens": 6}
ENDLESS = table.COUNTING | {"max_tokens": 900, "ignore_eos": True, "stream": True}


@pytest.fixture
def cli(rig, processes):
    async def run(*words):
        process = processes.tokenplane(*words, "--control-plane", rig.fleet.address)
        return await process.exited(timeout=300), process.output

    return run


async def cached_tokens(rig):
    [reply] = (await ask(rig, STORY)).chunks
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def errors(reply):
    return [outcome.error.message for outcome in reply.outcomes if outcome.error.code]


async def becomes(rig, engine, state):
    await until(lambda: rig.seen_as(engine).state == state)


@BOTH
async def test_a_reset_empties_the_cache_or_names_the_engine(rig, engine):
    await rig.attach(engine, **SETTINGS)
    await cached_tokens(rig)
    assert await cached_tokens(rig) > 64
    assert not (await rig.fleet.admin.ResetScheduler(pb.ResetSchedulerRequest())).not_cleared
    assert await cached_tokens(rig) == 0

    async with rig.open("/v1/completions", model=MODEL, **ENDLESS) as running:
        await running.content.readline()
        reset = await rig.fleet.admin.ResetScheduler(pb.ResetSchedulerRequest())
    assert [outcome.engine for outcome in reset.not_cleared] == [rig.seen_as(engine).name]


@BOTH
async def test_a_pause_ends_with_a_new_version_and_an_empty_cache_every_time(rig, engine):
    """SGLang refuses to empty its cache while a probe's token is under way."""
    await rig.attach(engine, **SETTINGS | {"probe_interval": 0.01})
    await cached_tokens(rig)
    for version in map(str, range(10)):
        assert not errors(await rig.fleet.admin.PauseModel(pb.PauseModelRequest()))
        resume = pb.ResumeModelRequest(weights_version=version)
        assert not errors(await rig.fleet.admin.ResumeModel(resume))
    assert await cached_tokens(rig) == 0


@BOTH
async def test_weights_go_out_and_come_back(rig, engine):
    await rig.attach(engine, **SETTINGS)
    before = await ask(rig, STORY)
    assert not errors(await rig.fleet.admin.ClearWeights(pb.ClearWeightsRequest()))
    assert rig.seen_as(engine).state == "weights out"
    assert errors(await rig.fleet.admin.CheckEngines(pb.CheckEnginesRequest()))
    assert not errors(await rig.fleet.admin.UpdateWeights(pb.UpdateWeightsRequest()))
    assert rig.seen_as(engine).state == "ready"
    assert not errors(await rig.fleet.admin.CheckEngines(pb.CheckEnginesRequest()))
    assert await cached_tokens(rig) == 0
    assert (await ask(rig, STORY)).answer == before.answer


async def test_a_rollout_reloads_vllms_weights(rig, vllm, cli):
    await rig.attach(vllm, **SETTINGS)
    weights, before = vllm.folder / "model.safetensors", await ask(rig, STORY)
    profile = rig.seen_as(vllm).profile
    assert (profile.models[0].weights_identity, bool(profile.instance)) == (str(vllm.folder), True)
    original = weights.resolve()
    models.write_other_weights(weights)
    try:
        assert (await cli("rollout", "--weights-version", "v2"))[0] == 0
        assert (await ask(rig, STORY)).text not in ("", before.text)
    finally:
        weights.unlink()
        weights.symlink_to(original)
        assert (await cli("rollout", "--weights-version", "v3"))[0] == 0
    assert (await ask(rig, STORY)).answer == before.answer


async def test_a_rollout_from_a_folder_leaves_sglangs_model_under_its_name(
    rig, sglang, cli, tmp_path
):
    await rig.attach(sglang, **SETTINGS)
    before, folder = await ask(rig, STORY), models.model_with_markers(tmp_path / "new")
    models.write_other_weights(folder / "model.safetensors")
    try:
        assert (await cli("rollout", "--source", folder, "--weights-version", "v2"))[0] == 0
        after = await ask(rig, STORY)
        assert (after.chunks[0]["model"], after.text in ("", before.text)) == (MODEL, False)
        sglang.host.stop()
        await sglang.host.task
        await rig.attach(sglang, **SETTINGS)
        assert [card["id"] for card in (await call(rig, "/v1/models"))["data"]] == [MODEL]
        profile = rig.seen_as(sglang).profile
        assert (profile.weights_version, profile.models[0].weights_identity) == ("v2", str(folder))
        assert profile.instance
    finally:
        back = ("--source", models.chat_model(), "--weights-version", "v3")
        assert (await cli("rollout", *back))[0] == 0
    assert (await ask(rig, STORY)).answer == before.answer


@pytest.mark.parametrize(
    ("engine", "key", "words", "says"),
    [
        ("sglang", "", (), "--upstream-admin-key"),
        ("sglang", ADMIN_KEY, ("--source", "/no/such/folder"), "/no/such/folder"),
        ("vllm", "", ("--source", "/no/such/folder"), "another place"),
    ],
    indirect=["engine"],
)
async def test_a_refused_rollout_leaves_the_engine_in_service(rig, engine, cli, key, words, says):
    await rig.attach(engine, upstream_admin_key=key)
    before = await ask(rig, STORY)
    status, output = await cli("rollout", *words)
    assert (status, says in output, "back in service" in output) == (1, True, True), output
    assert (await ask(rig, STORY)).answer == before.answer


async def test_a_sleeping_vllm_is_out_also_for_a_new_sidecar_which_can_wake_it(rig, vllm):
    await rig.attach(vllm, **SETTINGS)
    await call(vllm, "/sleep", {})
    await becomes(rig, vllm, "unhealthy")
    await call(vllm, "/wake_up", {})
    await becomes(rig, vllm, "ready")

    await rig.fleet.admin.ClearWeights(pb.ClearWeightsRequest())
    vllm.host.stop()
    await vllm.host.task
    await rig.attach(vllm, **SETTINGS)
    assert "asleep" in rig.seen_as(vllm).condition.trouble
    waiting = asyncio.create_task(ask(rig, STORY))
    await until(rig.fleet.plane.waiting)
    assert not errors(await rig.fleet.admin.UpdateWeights(pb.UpdateWeightsRequest()))
    assert (await waiting).text


async def test_a_paused_sglang_is_out(rig, sglang):
    await rig.attach(sglang, **SETTINGS)
    await call(sglang, "/pause_generation", {}, ADMIN_KEY)
    try:
        await until(lambda: "paused" in rig.seen_as(sglang).condition.trouble)
    finally:
        await call(sglang, "/continue_generation", {}, ADMIN_KEY)
    assert (await ask(rig, STORY)).text


async def test_sglangs_load_counts_a_request_with_a_priority_once(rig, sglang):
    await rig.attach(sglang, **SETTINGS)
    async with rig.open("/v1/completions", model=MODEL, **ENDLESS, priority=3):

        async def two_series():
            return await metric(sglang, "sglang:num_running_reqs") == 2

        await until(two_series)
        assert (await sglang.host.engine._dialect.load.read()).running == 1
        await until(lambda: rig.seen_as(sglang).load.running == 1)


async def test_an_adapter_is_loaded_served_and_unloaded_on_vllm(rig, vllm, cli, tmp_path):
    name = rig.seen_as(await rig.attach(vllm, **SETTINGS)).name
    folder, base = models.write_adapter(tmp_path / "adapter"), await ask(rig, STORY)
    status, output = await cli("adapter", "load", "mine", tmp_path / "nothing")
    assert (status, "No adapter found" in output) == (1, True)
    for _ in range(2):
        assert await cli("adapter", "load", "mine", folder) == (0, f"{name}: loaded\n")

    cards = (await call(rig, "/v1/models"))["data"]
    assert {card["id"]: card["parent"] for card in cards} == {MODEL: None, "mine": MODEL}
    adapted = await ask(rig, STORY | {"model": "mine"})
    assert adapted.answer == (await ask(vllm, STORY | {"model": "mine"})).answer != base.answer

    assert await cli("adapter", "unload", "mine") == (0, f"{name}: unloaded\n")
    assert (await ask(rig, STORY | {"model": "mine"})).error[0] == 404
    assert (await ask(rig, STORY)).answer == base.answer
