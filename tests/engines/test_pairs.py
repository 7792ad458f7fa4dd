"""Real prefill and decode engines: vLLM over NIXL, and SGLang over Mooncake's TCP transport."""

import asyncio
import json
from typing import NamedTuple

import pytest

from tests.engines import table
from tests.engines.breaks import Breaks
from tests.engines.client import ask, call, metric
from tests.engines.servers.models import MODEL, model_with_markers
from tests.engines.servers.server import ready
from tests.engines.servers.sglang import sglang
from tests.engines.servers.vllm import PARSERS, nixl_flags, say, vllm
from tests.harness.waiting import until

LEASE_SECONDS = 12
PAIRS = pytest.mark.parametrize("engine", ["nixl", "mooncake"], indirect=True)


class Pair(NamedTuple):
    prefill: object
    decode: object
    #: A server that does both halves by itself.
    alone: object

    async def attach(self, rig):
        await rig.attach(self.prefill, role="prefill", bootstrap_host="127.0.0.1")
        await rig.attach(self.decode, role="decode")


@pytest.fixture(scope="module")
def nixl(shared, request):
    """NIXL pairs only engines whose model has one path."""
    model = model_with_markers(shared.folder / "model")
    flags = [nixl_flags(role, LEASE_SECONDS) for role in ("kv_producer", "kv_consumer")]
    halves = ready(*(vllm(shared, *PARSERS, *each, model=model) for each in flags))
    return Pair(*halves, request.getfixturevalue("vllm"))


@pytest.fixture(scope="module")
def mooncake(shared, request):
    """The prefill engine has two ranks, so the decode engine must be told which has the KV."""
    flags = ("--tool-call-parser", "qwen")
    prefill = sglang(shared, *flags, role="prefill", ranks=2)
    halves = ready(prefill, sglang(shared, *flags, role="decode"))
    return Pair(*halves, request.getfixturevalue("sglang"))


async def holds_kv(server):
    """Whether any request, running or waiting to be fetched, has blocks on the server."""
    if "vllm:" in await call(server, "/metrics"):
        return await metric(server, "vllm:kv_cache_usage_perc") > 0
    return any(load["num_total_tokens"] for load in (await call(server, "/v1/loads"))["loads"])


async def holds_no_kv(pair):
    return not (await holds_kv(pair.prefill) or await holds_kv(pair.decode))


def long_prompt(hero):
    return {"model": MODEL, "prompt": f"{hero} walked on and on. " * 100, "ignore_eos": True}


@pytest.mark.parametrize(
    ("engine", "row"), table.cases(nixl=table.VLLM, mooncake=table.SGLANG), indirect=["engine"]
)
async def test_a_pair_gives_one_engines_answer(rig, engine, row):
    await engine.attach(rig)
    body = row | {"stream": True}
    alone = await ask(engine.alone, body)
    assert alone.choices and (await ask(rig, body)).answer == alone.answer
    assert not rig.endings[-1].kv_failed


@PAIRS
async def test_a_pair_answers_unary_requests_and_refuses_as_one_engine_does(rig, engine):
    await engine.attach(rig)
    for body in (
        table.CHAT,
        table.BOTH["echo"],
        {"prompt": ["1, 2,", "A b"], "max_tokens": 3},
    ):
        assert (await ask(rig, body)).answer == (await ask(engine.alone, body)).answer
    for body in (*table.REFUSED.values(), table.CHAT | {"n": 2}):
        split, alone = await ask(rig, body), await ask(engine.alone, body)
        assert (split.error or [200])[0] == (alone.error or [200])[0]


async def test_the_kv_really_moves_over_nixl(rig, nixl):
    await nixl.attach(rig)
    moved = await metric(nixl.decode, "vllm:nixl_bytes_transferred_sum")
    assert (await ask(rig, long_prompt("Anna") | {"max_tokens": 2})).text

    async def bytes_moved():
        return await metric(nixl.decode, "vllm:nixl_bytes_transferred_sum") - moved

    assert await until(bytes_moved) > 1 << 20


@PAIRS
@pytest.mark.parametrize("half", ["prefill", "decode"])
async def test_a_pair_holds_no_kv_after_its_client_has_left(rig, engine, half):
    await engine.attach(rig)
    await until(lambda: holds_no_kv(engine))
    hero = {"prefill": "Carl", "decode": "Dora"}[half]  # A longer name would overflow the context.
    body = long_prompt(hero) | {"max_tokens": 300, "stream": True}
    async with rig.asking("/v1/completions", **body) as client:
        if half == "decode":
            await until(lambda: rig.fleet.plane.jobs and next(iter(rig.fleet.plane.jobs)).deltas)
            await until(lambda: holds_kv(engine.decode))
        else:
            await until(lambda: engine.prefill.host.links[0].running)
            await call(engine.prefill, "/v1/models")  # It has had time to read the request.
        assert not client.done()
    await rig.fleet.idle()
    # At worst vLLM's lease must run out, which is still sooner than the answer would have ended.
    await until(lambda: holds_no_kv(engine), timeout=LEASE_SECONDS + 10)
    assert (await ask(rig, table.CHAT)).text


async def test_kv_that_no_decode_engine_fetches_is_counted_and_ends_with_vllms_lease(rig, nixl):
    await nixl.attach(rig)
    nixl.decode.host.engine.generate = lambda attempt: asyncio.Future()
    async with rig.asking("/v1/completions", **long_prompt("Boris")):
        await until(lambda: nixl.decode.host.links[0].running)
        await until(lambda: holds_kv(nixl.prefill))
    await until(lambda: rig.fleet.plane.totals.stranded == 1)
    await until(lambda: holds_no_kv(nixl))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["1, 2, 3,", ["1, 2,", "A b"]], ids=["one", "batch"])
async def test_sglangs_own_route_is_handed_off_with_the_prompts_logprobs(
    rig, mooncake, text, stream
):
    await mooncake.attach(rig)
    body = {"model": MODEL, "text": text, "stream": stream, "return_logprob": True}
    body |= {"logprob_start_len": 0, "sampling_params": {"max_new_tokens": 3, "temperature": 0}}

    async def said(**server):
        chunks = (await rig.ask("/generate", **server, **body)).chunks
        replies = chunks[0] if isinstance(chunks[0], list) else chunks
        return sorted(
            (reply["text"], [token for _, token, _ in reply["meta_info"]["input_token_logprobs"]])
            for reply in replies
            if reply["meta_info"]["finish_reason"]
        )

    alone = await said(engine=mooncake.alone)
    assert alone[0][1] and await said() == alone


async def test_a_prefix_stays_on_its_prefill_rank(rig, mooncake):
    await mooncake.attach(rig)
    for hero in ("Carla", "Dora"):
        for turn in range(3):
            body = long_prompt(hero)
            assert (
                await ask(rig, body | {"prompt": f"{body['prompt']}{turn}", "max_tokens": 2})
            ).text
            await rig.fleet.idle()
            assert (rig.endings[-1].usage.cached_tokens > 400) == (turn > 0)
    ranks = rig.fleet.plane.routing.targets_of(rig.seen_as(mooncake.prefill))
    assert all(len(rank.cache) for rank in ranks)


@PAIRS
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
async def test_responses_and_messages_are_handed_off(rig, engine, path):
    await engine.attach(rig)
    messages = table.user(f"{path} is the way. " * 20)
    body = {"messages": messages, "max_tokens": 4}
    own = {"input": messages, "max_output_tokens": 4} if "responses" in path else body
    reply = await rig.ask(path, model=MODEL, temperature=0, **own)
    assert json.dumps((await ask(engine.alone, body)).text).encode() in reply.raw
    assert len(rig.endings) == 2 and not rig.endings[-1].kv_failed


async def test_reasoning_and_a_call_survive_on_a_nixl_pair(start_rig, nixl):
    rig = await start_rig(breaker_failures=1000)
    await rig.attach(nixl.prefill, role="prefill")
    breaks = await Breaks.attach(rig, nixl.decode, role="decode")
    script = say(f"<think>Hm, so what</think>Let me see.{table.CALL}")
    body = {"messages": table.user(script), "tools": table.TOOLS, "stream": True} | table.THINKING
    whole = await ask(nixl.alone, body)
    for after in (4, 9, 20):
        breaks.after = [after]
        assert (await ask(rig, body)).answer == whole.answer
        assert not (breaks.after or rig.endings[-1].kv_failed)
