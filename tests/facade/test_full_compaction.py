"""A conversation can be compacted even if it no longer fits the model's context."""

import asyncio
import json
import random

import pytest

from data_plane.apis.translation.shortening import OMITTED, shortened
from data_plane.codec.requests import request_json
from data_plane.contract.failure import Failure
from tests.apis import translated
from tests.facade.translating import PNG, chat_engine, chat_of, events_of
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED

PATH, COMPACT = "/v1/responses", "/v1/responses/compact"
SUMMARY_SIZE = 500


def history(sizes):
    items = [{"role": "developer", "content": "Be good"}, {"role": "user", "content": "The task"}]
    for number, size in enumerate(sizes):
        call = {"type": "function_call", "call_id": f"c{number}", "name": "read"}
        output = f"start {number} {'x' * size} end {number}"
        items.append(call | {"arguments": json.dumps({"path": "y" * (size // 10)})})
        items.append({"type": "function_call_output", "call_id": f"c{number}", "output": output})
    return items


def size_of(messages):
    return len(json.dumps(messages))


def with_context(context):
    """An engine whose tokens are characters."""

    async def script(attempt):
        prompt = size_of(request_json(attempt.request)["messages"])
        if prompt >= context:
            raise Failure(REASON_CONTEXT_EXCEEDED, "the prompt is too long")
        written = min(SUMMARY_SIZE, context - prompt, attempt.max_tokens or context)
        await attempt.send("Summary" if written == SUMMARY_SIZE else "Fragment")
        attempt.finish("stop" if written == SUMMARY_SIZE else "length")
        attempt.usage(prompt, written)

    return script


async def compact(site, items, stream):
    if not stream:
        return (await site.call("POST", COMPACT, json={"input": items}))[1]
    events = await events_of(site, PATH, {"input": [*items, {"type": "compaction_trigger"}]})
    assert [event["type"] for event in events].count("response.created") == 1
    return events[-1]["response"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("spare", [-30_000, -1, 10, SUMMARY_SIZE])
async def test_the_history_is_shortened_only_if_the_summary_does_not_fit(site, stream, spare):
    items = history([10, 20_000, 10, 20_000])
    engine = await chat_engine(site, with_context(10**6))
    await compact(site, items, stream)
    whole = chat_of(engine)["messages"]
    engine.script = with_context(size_of(whole) + spare)
    response = await compact(site, items, stream)
    sent = chat_of(engine)["messages"]
    assert (sent == whole) == (spare == SUMMARY_SIZE)
    assert (sent[:4], sent[-1], len(sent)) == (whole[:4], whole[-1], len(whole))
    assert sent[5]["content"].startswith("start 1") and sent[5]["content"].endswith("end 1")
    assert response["usage"]["input_tokens"] == size_of(sent)
    await site.call("POST", PATH, json={"input": response["output"]})
    assert chat_of(engine)["messages"][-1]["content"].endswith("\n\nSummary")


async def test_a_summary_that_the_clients_limit_cuts_is_not_repeated(site):
    engine = await chat_engine(site, with_context(10**6))
    body = {"input": history([20_000]), "max_output_tokens": 10}
    assert ((await site.call("POST", COMPACT, json=body))[0], len(engine.attempts)) == (502, 1)


async def test_instructions_that_do_not_fit_are_still_an_error(site):
    await chat_engine(site, with_context(5000))
    body = {"input": history([20_000]), "instructions": "z" * 5000}
    status, reply = await site.call("POST", COMPACT, json=body)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


async def test_a_client_that_leaves_stops_the_summary(site):
    engine = await chat_engine(site, lambda attempt: asyncio.Event().wait())
    asking = asyncio.create_task(compact(site, history([10]), stream=False))
    await until(lambda: engine.attempts)
    asking.cancel()
    await until(lambda: not site.fleet.plane.jobs)


@pytest.mark.parametrize("seed", range(20))
def test_a_shortened_chat_is_well_formed_and_keeps_its_first_and_last_turns(seed):
    rng = random.Random(seed)
    items = history(rng.choices([0, 300, 3000, 40_000], k=rng.randint(100, 200)))
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": PNG}]}
    items.insert(2 * rng.randint(2, 99), picture)
    whole = translated.chat_of({"input": [*items, translated.user("Sum up")]})["messages"]
    share = rng.choice([0.75, 0.25, 0.03])
    short = shortened(whole, share)
    assert 0.8 * share < size_of(short) / size_of(whole) < 1.3 * share + 0.02
    assert (short[0], short[-1]) == (whole[0], whole[-1])
    assert short[1]["content"] == "The task" + OMITTED * (len(short) < len(whole))
    assert short[2]["role"] == "assistant" and PNG not in json.dumps(short)
    assert [x["role"] for x in short[2:]] == [x["role"] for x in whole[2 - len(short) :]]
    for message in short:
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
