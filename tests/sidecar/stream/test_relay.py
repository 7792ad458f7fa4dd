"""The routes that are relayed as they are."""

import asyncio

import pytest
from aiohttp import web

from data_plane.apis.catalog import RELAY_PATHS
from data_plane.contract.failure import Failure
from data_plane.sdk.attempt import Attempt
from tests.harness.waiting import until
from tests.sidecar.mocks.openai import MODEL, OpenAiMock, forever, hang_up, open_stream
from tests.sidecar.mocks.storing import StoringMock
from tokenplane.v1.engine_pb2 import Start
from tokenplane.v1.request_pb2 import RelayRequest, Request

EVENTS = b'event: message_start\ndata: {"type": "message_start"}\n\n: ping\n\n'
LAST_EVENT = b'event: message_stop\ndata: {"type": "message_stop"}\n\n'


@pytest.fixture
async def rig(start_rig):
    return await start_rig(facade={"agent_apis": "relay"})


def streams(data):
    async def handler(request):
        stream = await open_stream(request)
        for at in range(0, len(data), 7):
            await stream.write(data[at : at + 7])
        return stream

    return handler


async def test_bodies_pass_byte_for_byte_in_both_directions(rig):
    engine = await rig.attach(OpenAiMock())
    sent, answered = b'{ "z": 1.0, "model" : "toy", "a": "\\u00e9" }', b'{ "z": 1e0,  "a": 2 }'

    async def handler(request):
        return web.Response(body=answered, content_type="application/json")

    for path in RELAY_PATHS:
        engine.routes[path] = handler
        headers = {"content-type": "application/json", "anthropic-version": "1", "cookie": "c"}
        async with rig.http.post(rig.url + path, data=sent, headers=headers) as reply:
            assert await reply.read() == answered
        seen = engine.seen[-1]
        assert (seen.path, seen.raw, seen.headers["anthropic-version"]) == (path, sent, "1")
        assert "cookie" not in seen.headers


async def test_an_alias_is_rewritten_and_a_refusal_kept(rig):
    engine = await rig.attach(OpenAiMock(), served_model_name=(f"public={MODEL}",))
    reply = await rig.ask("/v1/rerank", model="public", query="q")
    assert engine.seen[-1].body == {"model": MODEL, "query": "q"}
    assert (reply.status, reply.json) == (404, {"detail": "Not Found"})


@pytest.mark.parametrize("whole", [True, False])
async def test_a_stream_passes_as_it_is_and_a_cut_one_ends_with_an_error(rig, whole):
    engine = await rig.attach(OpenAiMock())
    engine.routes["/v1/messages"] = streams(EVENTS + (LAST_EVENT if whole else LAST_EVENT[:30]))
    reply = await rig.ask("/v1/messages", stream=True)
    assert (
        reply.raw == EVENTS + LAST_EVENT
        if whole
        else reply.raw.startswith(EVENTS + b"event: error")
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_a_previous_response_id_goes_to_the_engine_that_holds_it(rig, stream):
    engines = [await rig.attach(OpenAiMock()) for _ in range(3)]
    for engine in engines:

        async def respond(request, name=f"resp_{engine.port}"):
            if not stream:
                return web.json_response({"id": name})
            data = b'data: {"type":"response.completed","response":{"id":"%b"}}\n\n' % name.encode()
            return await streams(data)(request)

        engine.routes["/v1/responses"] = respond
    await rig.ask("/v1/responses", input="first", stream=stream)
    [holder] = [engine for engine in engines if engine.seen]
    for turn in range(5):
        body = {"input": str(turn), "previous_response_id": f"resp_{holder.port}"}
        assert (await rig.ask("/v1/responses", stream=stream, **body)).status == 200
    assert len(holder.seen) == 6


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_stream_is_complete_at_its_final_event(rig, monkeypatch, hangs_up):
    monkeypatch.setattr("data_plane.sidecar.stream.relay._CLOSING_SECONDS", 0.01)
    final = b'data: {"type":"response.completed","response":{"usage":{"input_tokens":7}}}\n\n'

    async def handler(request):
        await streams(final)(request)
        return hang_up(request) if hangs_up else await forever()

    engine = await rig.attach(OpenAiMock())
    engine.routes["/v1/responses"] = handler
    assert (await rig.ask("/v1/responses", input="Hi", stream=True)).raw == final
    assert [ending.usage.prompt_tokens for ending in rig.endings] == [7]


async def test_a_client_that_leaves_aborts_a_relayed_request(rig):
    engine = await rig.attach(OpenAiMock())
    engine.routes["/generate"] = lambda request: forever()
    async with rig.asking("/generate", text="Hi"):
        await until(lambda: engine.running)
    await until(lambda: engine.aborted)


async def test_the_sidecar_calls_only_its_list_of_paths(rig):
    engine = await rig.attach(OpenAiMock())
    request = Request(relay=RelayRequest(path="/sleep", body=b"{}"))
    with pytest.raises(Failure, match="does not relay"):
        await engine.host.engine.generate(Attempt(Start(request=request), None))
    assert not engine.seen


RESPONSES_STREAM = (
    b'event: response.created\ndata: {"type":"response.created","sequence_number":0}\n\n',
    b'event: response.output_text.delta\ndata: {"delta":"Hi","sequence_number":1}\n\n',
    b'event: response.completed\ndata: {"response":{"usage":{"input_tokens":2800,'
    b'"output_tokens":160,"input_tokens_details":{"cached_tokens":800}}}}\n\n',
)
MESSAGES_STREAM = (
    b'event: message_start\ndata: {"message":{"usage":{"input_tokens":2000,'
    b'"cache_read_input_tokens":800,"output_tokens":1}}}\n\n',
    b'event: content_block_delta\ndata: {"delta":{"text":"Hi"}}\n\n',
    b'event: message_delta\ndata: {"usage":{"output_tokens":160}}\n\n' + LAST_EVENT,
)


@pytest.mark.parametrize(
    ("path", "events"), [("/v1/responses", RESPONSES_STREAM), ("/v1/messages", MESSAGES_STREAM)]
)
async def test_a_relayed_stream_has_its_true_usage_and_first_token(rig, path, events):
    engine, prefilled = await rig.attach(OpenAiMock()), asyncio.Event()

    async def handler(request):
        stream = await open_stream(request)
        await stream.write(events[0])
        await prefilled.wait()
        await stream.write(b"".join(events[1:]))
        return stream

    engine.routes[path] = handler
    async with rig.open(path, stream=True) as reply:
        await reply.content.readuntil(b"\n\n")
        [job] = rig.fleet.plane.jobs
        assert job.first_token_at is None
        prefilled.set()
        await reply.read()
    assert job.first_token_at is not None
    usage = job.usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (2800, 800, 160)


async def test_a_relayed_streams_error_follows_its_numbering(rig):
    engine = await rig.attach(OpenAiMock())
    engine.routes["/v1/responses"] = streams(b"".join(RESPONSES_STREAM[:2]))
    last = (await rig.ask("/v1/responses", stream=True)).chunks[-1]
    assert (last["type"], last["sequence_number"]) == ("error", 2)


async def test_a_chain_on_an_engine_that_stores_it_outlives_the_router(start_rig):
    engine, previous = StoringMock(), None
    for turn in range(1, 4):
        rig = await start_rig()
        async with rig.asking("/v1/responses", input="Hi", previous_response_id=previous) as asked:
            await rig.attach(engine)  # The request is there first.
            made = (await asked).json
        assert (made["turns"], rig.endings[-1].usage.prompt_tokens) == (turn, 7)
        previous = made["id"]
    assert (await rig.ask("/v1/responses", input="Hi", store=False)).json["object"] == "response"
