"""The OpenAI routes and the relayed ones, as their clients see them."""

import asyncio
import json

import openai
import pytest

from data_plane.apis.catalog import RELAY_PATHS
from data_plane.codec.outputs import decode_output
from data_plane.codec.requests import request_json
from data_plane.contract.failure import Failure
from tests.facade.engines import Scripted, stay_silent
from tests.facade.wire import ASK, ASK_STREAM, CHAT
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST, HttpReply
from tokenplane.v1.output_pb2 import Output
from tokenplane.v1.request_pb2 import PRIORITY_LOW


async def test_a_chat_streamed_and_plain(site):
    await site.add(Scripted())
    plain = await site.openai.chat.completions.create(**ASK)
    assert (plain.choices[0].message.content, plain.model) == ("Hello wörld", "org/model")
    assert (plain.choices[0].finish_reason, plain.usage.total_tokens) == ("stop", 7)

    async with site.openai.chat.completions.stream(
        **ASK, stream_options={"include_usage": True}
    ) as stream:
        joined = await stream.get_final_completion()
    message = joined.choices[0].message
    assert (message.role, message.content) == ("assistant", "Hello wörld")
    assert (joined.choices[0].finish_reason, joined.usage) == ("stop", plain.usage)


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_a_completion_streamed_and_plain(site):
    await site.add(Scripted())
    plain = await site.openai.completions.create(model="default", prompt=[1, 2])
    stream = await site.openai.completions.create(model="default", prompt="hi", stream=True)
    chunks = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].text for chunk in chunks) == plain.choices[0].text
    assert {chunk.model for chunk in chunks} == {plain.model} == {"org/model"}


async def test_embeddings(site):
    async def embed(attempt):
        inputs = attempt.request.embedding.inputs
        vectors = [{"index": at, "values": [len(each.text), 0.5]} for at, each in enumerate(inputs)]
        attempt.output(Output(embeddings=vectors))

    await site.add(Scripted(embed))
    reply = await site.openai.embeddings.create(model="org/model", input=["a", "bb"])
    assert [each.embedding for each in reply.data] == [[1, 0.5], [2, 0.5]]


async def test_unknown_fields_cross_in_both_directions(site):
    answer = {"z": 2**70, "model": "local", "choices": [{"message": {"a": None}, "index": 0}]}

    async def reply(attempt):
        attempt.output(decode_output("chat", answer, streamed=False))

    engine = await site.add(Scripted(reply))
    body = {"z": {"b": 1, "a": None}, **ASK, "tools": [{"z": 1, "a": 2, "m": 3}], "seed": 2**64 - 1}
    async with site.http.post(CHAT, json=body) as response:
        assert json.dumps(await response.json()) == json.dumps(answer | {"model": "org/model"})
    assert json.dumps(request_json(engine.attempts[0].request)) == json.dumps(body)


async def test_the_first_event_comes_at_once_under_a_streams_headers(site):
    async def one_token(attempt):
        await attempt.send("first")
        await stay_silent(attempt)

    await site.add(Scripted(one_token))
    async with site.http.post(CHAT, json=ASK_STREAM) as response:
        assert response.content_type == "text/event-stream"
        assert "content-length" not in response.headers
        assert b'"first"' in await response.content.readline()


@pytest.mark.parametrize("stream", [False, True])
async def test_the_status_line_waits_for_the_engines_refusal(site, stream):
    decided = asyncio.Event()

    async def refuse(attempt):
        await decided.wait()
        own = HttpReply(status=422, body=b'{"detail":"no"}', content_type="application/json")
        raise Failure(REASON_INVALID_REQUEST, "no", http=own)

    engine = await site.add(Scripted(refuse))
    asking = asyncio.ensure_future(site.http.post(CHAT, json=ASK | {"stream": stream}))
    await until(lambda: engine.running)
    decided.set()
    async with await asking as response:
        assert (response.status, await response.read()) == (422, b'{"detail":"no"}')
        assert response.headers["x-request-id"]


async def fail_halfway(attempt):
    await attempt.send("half")
    raise Failure.invalid("it broke")


async def test_a_failure_in_a_stream_is_an_error_event_and_no_ending(site):
    await site.add(Scripted(fail_halfway))
    async with site.http.post(CHAT, json=ASK_STREAM) as response:
        *_, last, _ = (text := await response.text()).split("\n\n")
    assert "it broke" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert "[DONE]" not in text
    with pytest.raises(openai.APIError, match="it broke"):
        [chunk async for chunk in await site.openai.chat.completions.create(**ASK_STREAM)]


async def test_a_plain_answer_that_fails_halfway_gets_the_errors_status(site):
    await site.add(Scripted(fail_halfway))
    with pytest.raises(openai.BadRequestError, match="it broke"):
        await site.openai.chat.completions.create(**ASK)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engines_broken_json_fails_only_that_request(site, stream):
    async def garble(attempt):
        attempt.output(Output(verbatim=True, choices=[{"text": "a", "extra_json": "{oops"}]))

    engine = await site.add(Scripted(garble))
    async with site.http.post(CHAT, json=ASK | {"stream": stream}) as response:
        assert "the engine's output is malformed" in await response.text()
    engine.script = Scripted().script
    assert (await site.openai.chat.completions.create(**ASK)).choices[0].finish_reason == "stop"


async def test_bad_input_gets_400_with_the_field_named(site):
    engine = await site.add(Scripted())
    with pytest.raises(openai.BadRequestError) as caught:
        await site.openai.chat.completions.create(**ASK, max_tokens="ten")
    assert (caught.value.param, caught.value.type) == ("max_tokens", "invalid_request_error")
    for name, value in ("x-priority", "top"), ("x-request-timeout", "nan"):
        async with site.http.post(CHAT, json=ASK, headers={name: value}) as response:
            assert (response.status, (await response.json())["error"]["param"]) == (400, name)
    assert not engine.attempts


@pytest.mark.parametrize(("path", "status"), [("/v1/nothing", 404), (CHAT, 405)])
async def test_a_wrong_path_or_method_gets_an_error_in_openais_shape(site, path, status):
    async with site.http.get(path) as response:
        assert response.status == status
        assert path in (await response.json())["error"]["message"]
        assert response.headers["x-request-id"]


async def test_past_the_concurrency_limit_is_429_with_retry_after(start_site):
    site = await start_site(max_concurrency=1)
    engine = await site.add(Scripted(stay_silent))
    await site.connect(ASK)
    await until(lambda: engine.running)
    async with site.http.post(CHAT, json=ASK) as response:
        assert (response.status, response.headers["retry-after"]) == (429, "1")


async def test_headers_reach_the_engine_and_come_back(site):
    engine = await site.add(Scripted(weights_version="v2 é\r\nx: y"), name="one")
    trace = f"00-{'1' * 32}-{'2' * 16}-01"
    headers = {
        "x-request-id": "r é",
        "x-session-id": "s",
        "x-priority": "Low",
        "traceparent": trace,
    }
    async with site.http.post(CHAT, json=ASK, headers=headers) as response:
        assert response.headers["x-request-id"] == "r %C3%A9"
        assert response.headers["x-tokenplane-engine"] == "one"
        assert response.headers["x-tokenplane-weights-version"] == "v2 %C3%A9%0D%0Ax: y"
    sent = engine.attempts[0].request
    assert (sent.request_id, sent.session, sent.priority) == ("r %C3%A9", "s", PRIORITY_LOW)
    assert "1" * 32 in sent.traceparent


async def test_a_deadline_gives_504_and_reaches_the_engine(site):
    engine = await site.add(Scripted(stay_silent))
    async with site.http.post(CHAT, json=ASK, headers={"x-request-timeout": "0.1"}) as response:
        assert response.status == 504
    await until(lambda: not engine.running)


async def test_every_relayed_route_passes_its_body_as_it_is(start_site):
    site = await start_site(agent_apis="relay")

    async def echo(attempt):
        relay = attempt.request.relay
        attempt.accept(201, "application/x-own")
        attempt.output(Output(raw=relay.path.encode() + relay.body))

    engine = await site.add(Scripted(echo))
    headers = {"anthropic-version": "1", "authorization": "Bearer key"}
    for path in RELAY_PATHS:
        async with site.http.post(path, data=b'{ "z":1.50 }', headers=headers) as response:
            assert (response.status, response.content_type) == (201, "application/x-own")
            assert await response.read() == path.encode() + b'{ "z":1.50 }'
    assert dict(engine.attempts[0].request.relay.headers) == {"anthropic-version": "1"}


async def test_a_relayed_stream_fails_in_its_own_apis_form(start_site):
    site = await start_site(agent_apis="relay")
    event = b'event: ping\ndata: {"type":"ping"}\n\n'

    async def relay(attempt):
        attempt.accept(200, "text/event-stream")
        attempt.output(Output(raw=event))
        raise RuntimeError("gone")

    await site.add(Scripted(relay))
    async with site.http.post("/v1/messages", json=ASK_STREAM) as response:
        assert (await response.read()).startswith(event + b'event: error\ndata: {"type":"error"')
    with pytest.raises(openai.APIError, match="gone"):
        [each async for each in await site.openai.responses.create(input="hi", stream=True)]


async def test_models_are_listed_with_aliases_and_found_with_slashes(site):
    model = {"name": "org/model", "context_limit": 99, "aliases": ["short"]}
    await site.add(Scripted(models=[model]))
    assert [each.id async for each in site.openai.models.list()] == ["org/model", "short"]
    assert (await site.openai.models.retrieve("org/model")).max_model_len == 99
    assert (await site.get("/v1/models/org/model"))[0] == 200
    with pytest.raises(openai.NotFoundError) as caught:
        await site.openai.models.retrieve("org/other")
    assert caught.value.code == "model_not_found"
