"""Nothing is lost, or added, between the client and the engine."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import MODEL, OpenAiMock, Refusal, event, open_stream
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import CHAT, COMPLETIONS, WITH_USAGE

SCHEMA = {"type": "object", "properties": {"z": {}, "a": {"y": 1, "b": 2}, "m": {}}}
HEAD = {"id": "x", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
REQUESTS = [
    {},
    {"stream": True},
    WITH_USAGE | {"n": 3, "seed": 5},
    WITH_USAGE | {"path": COMPLETIONS, "prompt": ["One?", "Two?"], "stop": "caf"},
    {"path": COMPLETIONS, "prompt": [65, 63], "n": 2},
]


def without_ids(reply):
    return [chunk | {"id": None} for chunk in reply.chunks]


def chunk(delta, finish=None, **fields):
    return HEAD | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish} | fields]}


def replay(*chunks):
    async def handler(request):
        stream = await open_stream(request)
        await stream.write(b"".join(map(event, chunks)) + b"data: [DONE]\n\n")
        return stream

    return handler


@pytest.mark.parametrize("kind", [OpenAiMock, FastDeployMock])
async def test_a_client_gets_what_it_would_get_from_the_engine(rig, kind):
    engine = await rig.attach(kind())
    for body in (each | {"temperature": 0} for each in REQUESTS):
        direct, routed = await rig.ask(engine=engine, **body), await rig.ask(**body)
        assert routed.status == 200
        assert routed.headers["content-type"].split(";")[0] in direct.headers["content-type"]
        assert without_ids(routed) == without_ids(direct)
        assert engine.seen[-1].body.get("stream") == body.get("stream")


async def test_fastdeploys_usage_chunks_for_each_choice_are_added_up(rig):
    await rig.attach(FastDeployMock())
    body = {"path": COMPLETIONS, "prompt": ["One?", "Three?"], "n": 2, "max_tokens": 5}
    await rig.ask(**body, stream=True)
    counted = rig.endings[-1].usage
    assert (counted.prompt_tokens, counted.completion_tokens, counted.total_tokens) == (10, 20, 30)


async def test_the_engine_gets_every_field_in_its_order_and_no_other(rig):
    engine = await rig.attach(VllmMock())
    image = {"type": "image_url", "image_url": {"url": "data:,x", "detail": "low"}}
    body = {
        "messages": [{"role": "user", "content": [image], "invented": {"z": 1, "a": None}}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": False},
        "seed": 2**63 - 1,
        "invented": [2**64 - 1, {"z": 0.1, "a": ""}],
    }
    assert (await rig.ask(**body)).status == 200
    assert json.dumps(engine.seen[-1].body) == json.dumps({"model": MODEL} | body)


async def test_tool_calls_reasoning_and_unknown_fields_come_back(rig):
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"z":'}}
    logprobs = {"content": [{"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": []}]}
    chunks = [
        chunk({"role": "assistant", "reasoning_content": "hm"}),
        chunk({"content": "a"}),
        chunk({"content": 'b"\\\n\u2028😀'}),
        chunk({"content": "c", "audio": {"z": 1, "a": 2**63}}),
        chunk({"content": "d"}, logprobs=logprobs),
        chunk({"content": "e"}) | {"created": 2, "timings": {"ms": 1.5}},
        chunk({"content": "f"}),
        chunk({"tool_calls": [call]}, "tool_calls", stop_reason=7),
    ]
    engine = await rig.attach(OpenAiMock())
    engine.on_generate(replay(*chunks))
    assert json.dumps((await rig.ask(stream=True)).chunks) == json.dumps(chunks)


async def test_token_ids_reach_only_the_client_that_asked_for_them(rig):
    engine = await rig.attach(VllmMock())
    assert not (await rig.ask(stream=True)).shows_ids
    assert engine.seen[-1].body["return_token_ids"]
    body = {"stream": True, "return_token_ids": True}
    assert without_ids(await rig.ask(**body)) == without_ids(await rig.ask(engine=engine, **body))


async def test_an_engine_that_refuses_the_sidecars_own_fields_is_asked_without_them(rig):
    engine = await rig.attach(OpenAiMock())

    async def strict(request):
        if "stream_options" in await request.json():
            raise Refusal(422, "extra field: stream_options")
        return await engine.generate(request)

    engine.on_generate(strict)
    assert [(await rig.ask(stream=True)).status for _ in range(2)] == [200, 200]
    assert ["stream_options" in seen.body for seen in engine.seen] == [True, False] * 2
    assert (await rig.ask(**WITH_USAGE)).status == 422


async def test_an_error_that_quotes_the_body_does_not_change_how_others_are_sent(rig):
    engine = await rig.attach(VllmMock())

    async def quotes(request):
        if "bad" in await request.json():
            raise Refusal(400, f"cannot read {await request.text()}")
        return await engine.generate(request)

    engine.on_generate(quotes)
    refused = await rig.ask(stream=True, bad=1)
    assert (refused.status, b"stream_options" in refused.raw) == (400, False)
    await rig.ask(stream=True)
    assert engine.seen[-1].body.keys() >= {"stream_options", "return_token_ids"}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
        {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"id": "c"}]}]},
        {"path": COMPLETIONS, "prompt": [[65, 63], [66, 63]]},
    ],
)
async def test_every_shape_of_prompt_is_retried_unchanged(rig, body):
    engine = await rig.attach(VllmMock())

    async def fails_once(request):
        if len(engine.seen) == 1:
            raise Refusal(500, "oops")
        return await engine.generate(request)

    engine.on_generate(fails_once)
    assert (await rig.ask(**body)).status == 200
    first, second = engine.seen
    assert first.raw == second.raw
    assert all(first.body[key] == body[key] for key in body.keys() - {"path"})


async def test_embeddings_keep_their_numbers(rig):
    engine = await rig.attach(VllmMock())
    body = {"path": "/v1/embeddings", "input": ["a", "bb"]}
    assert (await rig.ask(**body)).json == (await rig.ask(engine=engine, **body)).json


async def test_the_engine_gets_its_own_key_the_request_id_and_the_trace(start_rig):
    rig = await start_rig(api_key=("client-key",))
    engine = await rig.attach(OpenAiMock(key="engine-key"), upstream_api_key="engine-key")
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    headers = {"authorization": "Bearer client-key", "x-request-id": "r-1", "traceparent": trace}
    assert (await rig.ask(headers=headers)).status == 200
    sent = engine.seen[-1].headers
    assert (sent["x-request-id"], sent["traceparent"]) == ("r-1", trace)
    assert "client-key" not in str(sent)


async def test_an_alias_is_the_clients_name_and_never_the_engines(rig):
    engine = await rig.attach(VllmMock(), served_model_name=(f"public={MODEL}",))
    reply = await rig.ask(model="public", stream=True)
    assert {chunk["model"] for chunk in reply.chunks} == {"public"}
    assert engine.seen[-1].body["model"] == MODEL


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
async def test_a_clients_hand_off_fields_never_reach_an_engine(rig, path):
    engine = await rig.attach(VllmMock())
    params = {"kv_transfer_params": {"remote_host": "elsewhere"}}
    fields = {"bootstrap_host": "elsewhere", "disaggregate_info": {"prefill_ip": "elsewhere"}}
    body = params | fields | {"vllm_xargs": params | {"kept": 1}, "metadata": fields}
    await rig.ask(path, **body, background=True)  # Responses is relayed because of this field.
    assert b"elsewhere" not in engine.seen[-1].raw
    assert engine.seen[-1].body["vllm_xargs"] == {"kept": 1}


async def test_truncation_is_left_to_vllm_and_done_for_sglang(start_rig):
    body = {"path": COMPLETIONS, "prompt": "x" * 500 + "Why?", "truncate_prompt_tokens": 4}
    for kind, prompt in [(VllmMock, body["prompt"]), (SglangMock, list(b"Why?"))]:
        rig = await start_rig()
        engine = await rig.attach(kind())
        assert (await rig.ask(**body)).counts[0] == 4
        assert engine.generations[-1].body["prompt"] == prompt
        await rig.ask(COMPLETIONS, truncate_prompt_tokens=-5)
        assert engine.generations[-1].body["truncate_prompt_tokens"] == -1


async def test_the_first_event_arrives_before_the_engine_sends_another(rig):
    engine, read = await rig.attach(OpenAiMock()), asyncio.Event()

    async def waits(request):
        stream = await open_stream(request)
        await stream.write(event(chunk({"content": "a"})))
        await read.wait()
        await stream.write(event(chunk({}, "stop")))
        return stream

    engine.on_generate(waits)
    async with rig.open(stream=True) as reply:
        assert reply.content_type == "text/event-stream"
        assert reply.content_length is None
        assert b'"a"' in await reply.content.readline()
        read.set()
        assert (await reply.read()).endswith(b"data: [DONE]\n\n")


async def test_a_two_megabyte_line_and_a_ten_megabyte_image_pass_whole(rig):
    engine = await rig.attach(OpenAiMock())
    engine.on_generate(replay(chunk({"content": "x" * (2 << 20)}, "stop")))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (10 << 20)}}
    reply = await rig.ask(messages=[{"role": "user", "content": [image]}], stream=True)
    assert reply.text == "x" * (2 << 20)
    assert engine.seen[-1].body["messages"][0]["content"] == [image]


async def test_minus_infinity_in_a_reply_does_not_fail_it(rig):
    engine = await rig.attach(OpenAiMock())

    async def handler(request):
        return web.json_response({"choices": [{"index": 0, "text": "a", "score": -float("inf")}]})

    engine.on_generate(handler)
    assert (await rig.ask(COMPLETIONS)).json["choices"] == [
        {"index": 0, "text": "a", "score": None}
    ]


async def test_a_client_that_stops_reading_holds_back_only_its_own_stream(rig):
    engine, written = await rig.attach(OpenAiMock()), [0]

    async def endless(request):
        stream = await open_stream(request)
        while True:
            await stream.write(event(chunk({"content": "x" * 3000})))
            written[0] += 1
            await asyncio.sleep(0)

    engine.routes[CHAT] = endless
    async with rig.open(stream=True):

        async def stands_still():
            before = written[0]
            for _ in range(3):
                assert (await rig.ask(COMPLETIONS, stream=True)).status == 200
            return written[0] == before

        await until(stands_still)
    await until(lambda: engine.aborted == 1)
