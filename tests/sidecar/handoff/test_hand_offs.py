"""Prefill and decode on different engines."""

import asyncio
import json

import pytest

from data_plane.contract.failure import StartupError
from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import Refusal, forever, hang_up
from tests.sidecar.mocks.rooms import Rooms
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import COMPLETIONS, WITH_USAGE

SCHEMA = {"type": "json_schema", "json_schema": {"properties": {"z": {}, "a": {}, "m": {}}}}
REQUESTS = [
    {"stop": ["three"]},
    WITH_USAGE | {"min_tokens": 20, "max_tokens": 50},
    WITH_USAGE | {"max_completion_tokens": 9, "response_format": SCHEMA},
    {"n": 3, "seed": 11, "temperature": 1},
    WITH_USAGE | {"n": 3, "seed": 11, "temperature": 1},
    {"path": COMPLETIONS, "prompt": ["One?", "Two?"], "n": 2, "seed": 1, "temperature": 1},
    WITH_USAGE | {"path": COMPLETIONS, "prompt": [[65, 63], [66, 66, 63]]},
]


async def pair(rig, method, decodes=1):
    meeting = Rooms() if method == "bootstrap" else {}
    engines = []
    for role in ["prefill", *["decode"] * decodes]:
        mock = SglangMock(role, meeting) if method == "bootstrap" else VllmMock(meeting, method)
        await rig.serve(mock)
        # The mock's bootstrap server shares its port.
        bootstrap = {"bootstrap_host": "127.0.0.1", "bootstrap_port": mock.port}
        options = bootstrap if method == "mooncake" else {}
        engines.append(await rig.attach(mock, role=role, kv_transfer=method, **options))
    return engines


def once(engine, handler):
    """The engine's next generation goes to `handler`."""

    async def first(request):
        engine.on_generate(engine.generate)
        return await handler(request)

    engine.on_generate(first)


async def fails(request):
    raise Refusal(500, "out of memory")


@pytest.mark.parametrize("method", ["mooncake", "shared"])
async def test_a_pair_gives_the_answer_and_usage_of_one_engine(rig, method):
    """The other two methods are tested on the real engines."""
    prefill, decode = await pair(rig, method)
    alone = await rig.serve(VllmMock())
    for body in REQUESTS:
        split, whole = await rig.ask(**body), await rig.ask(engine=alone, **body)
        assert (split.choices, split.counts) == (whole.choices, whole.counts)
        assert split.headers["content-type"].split(";")[0] in whole.headers["content-type"]
        assert len({chunk["id"] for chunk in split.chunks}) == 1
    await rig.fleet.idle()
    assert len(prefill.generations) == len(decode.generations) == 15
    if method == "mooncake":
        assert (decode.transfers, prefill.held) == (15, {})
    for engine in (prefill, decode):
        assert json.dumps(engine.generations[2].body["response_format"]) == json.dumps(SCHEMA)


async def test_prefill_gets_a_copy_for_one_token_and_decode_the_original(rig):
    prefill, decode = await pair(rig, "nixl")
    body = WITH_USAGE | {"min_tokens": 20, "max_completion_tokens": 50, "stop": "x"}
    reply = await rig.ask(**body, kv_transfer_params={"remote_host": "elsewhere"})
    [first], [second] = prefill.generations, decode.generations
    limits = {key: first.body[key] for key in ("max_tokens", "max_completion_tokens", "min_tokens")}
    assert set(limits.values()) == {1}
    assert second.body.items() >= body.items()
    assert b"elsewhere" not in first.raw + second.raw
    assert first.headers["x-request-id"] == second.headers["x-request-id"]
    # The decode engine counts all that it received as cached.
    assert reply.chunks[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 3}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["nixl", "bootstrap"])
@pytest.mark.parametrize("leg", [0, 1])
async def test_either_legs_refusal_reaches_the_client_once(rig, method, leg, stream):
    engines = await pair(rig, method)
    engines[leg].refuse(400, "the prompt is too odd")
    reply = await rig.ask(stream=stream)
    assert (reply.status, b"too odd" in reply.raw, len(engines[leg].seen)) == (400, True, 1)
    if (method, leg) == ("nixl", 0):
        assert not engines[1].seen
    await until(lambda: not any(engine.running for engine in engines))
    await rig.fleet.idle()


@pytest.mark.parametrize("leg", [0, 1])
async def test_when_one_concurrent_leg_fails_the_other_is_cancelled_and_the_room_is_new(rig, leg):
    engines = await pair(rig, "bootstrap")
    failing, waiting = engines[leg], engines[1 - leg]

    async def once_the_partner_waits(request):
        await until(lambda: waiting.running)
        return await fails(request) if leg == 0 else hang_up(request)

    once(failing, once_the_partner_waits)
    assert (await rig.ask(stream=True)).choices[0][1] == "stop"
    await until(lambda: waiting.aborted == 1)
    assert len({seen.body["bootstrap_room"] for seen in waiting.generations}) == 2


async def test_a_handle_that_may_be_spent_is_never_used_again(rig):
    prefill, decode = await pair(rig, "nixl")
    once(decode, fails)
    assert (await rig.ask()).status == 200
    handles = {seen.body["kv_transfer_params"]["remote_request_id"] for seen in decode.seen}
    assert len(handles) == len(prefill.generations) == 2
    await until(lambda: rig.fleet.plane.totals.stranded == len(prefill.held) == 1)


@pytest.mark.parametrize("method", ["nixl", "bootstrap"])
@pytest.mark.parametrize("leg", [0, 1])
async def test_a_client_that_leaves_aborts_every_leg(rig, method, leg):
    engines = await pair(rig, method)
    engines[leg].on_generate(lambda request: forever())
    async with rig.asking(stream=True, n=2):
        await until(lambda: engines[leg].running == 2)
    await until(lambda: not any(engine.running for engine in engines))
    await rig.fleet.idle()
    assert engines[leg].aborted == 2


async def test_decode_computes_the_prompt_if_prefill_names_no_blocks(rig):
    prefill, decode = await pair(rig, "nixl")
    prefill.hand_off = lambda *_: asyncio.sleep(0, (0, {}))
    assert (await rig.ask()).status == 200
    assert "kv_transfer_params" not in decode.seen[-1].body
    assert rig.endings[-1].kv_failed


@pytest.mark.parametrize("method", ["nixl", "bootstrap"])
async def test_an_answer_is_resumed_by_a_new_pair(rig, method):
    _, *decodes = await pair(rig, method, decodes=2)
    undisturbed = await rig.ask(**WITH_USAGE)
    calls = iter([5, None])
    for engine in decodes:

        async def mortal(request, engine=engine):
            engine.dies_after = next(calls)
            return await engine.generate(request)

        engine.on_generate(mortal)
    resumed = await rig.ask(**WITH_USAGE)
    assert (resumed.choices, resumed.counts) == (undisturbed.choices, undisturbed.counts)
    assert not list(calls)


@pytest.mark.parametrize(
    ("kind", "method", "says"),
    [(SglangMock, "nixl", "--kv-transfer bootstrap"), (FastDeployMock, "", "--allow-register")],
)
async def test_a_hand_off_that_cannot_work_is_refused_at_the_start(rig, kind, method, says):
    with pytest.raises(StartupError, match=says):
        await rig.attach(kind(), role="prefill", kv_transfer=method)


async def test_both_legs_name_the_chosen_prefill_rank(rig):
    prefill = SglangMock("prefill", rooms := Rooms())
    prefill.ranks = 2
    await rig.attach(prefill, role="prefill")
    decode = await rig.attach(SglangMock("decode", rooms), role="decode")
    await rig.ask(headers={"x-data-parallel-rank": "0"})
    for _ in range(2):
        await rig.ask()
    for engine in (prefill, decode):
        ranks = [seen.body.get("disagg_prefill_dp_rank") for seen in engine.generations]
        assert ranks == [0, 1, 0]
