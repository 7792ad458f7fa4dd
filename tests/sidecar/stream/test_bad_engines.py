"""Refusals, faults and clients that leave."""

import asyncio

import pytest
from aiohttp import web

from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import OpenAiMock, event, forever, hang_up, open_stream
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import CHAT, COMPLETIONS

TOKEN = event({"id": "x", "choices": [{"index": 0, "delta": {"content": "a"}}]})
PAGE = b"<html><body>Bad Gateway</body></html>"


def sends(data, status=200, content_type="text/event-stream"):
    async def handler(request):
        return web.Response(body=data, status=status, content_type=content_type)

    return handler


async def never_ends_a_line(request):
    stream = await open_stream(request)
    await stream.write(b"data: ")
    while True:
        await stream.write(b"x" * 4096)
        await asyncio.sleep(0)


async def speaks_no_http(request):
    request.transport.write(b"\x00\x01 not HTTP\r\n\r\n")
    return hang_up(request)


async def breaks_off(request):
    await (await open_stream(request)).write(TOKEN * 3)
    return hang_up(request)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [VllmMock, SglangMock])
async def test_a_refusal_keeps_its_status_and_body_and_is_not_retried(rig, kind, stream):
    engine = await rig.attach(kind())
    body = {"max_tokens": 2, "min_tokens": 1, "stream": stream}
    for status in (400, 422):
        engine.refuse(status, "no such sampler")
        engine.seen.clear()
        routed = await rig.ask(**body)
        assert len(engine.seen) == 1
        assert (routed.status, routed.raw) == (status, (await rig.ask(engine=engine, **body)).raw)


async def test_fastdeploys_500_for_a_clients_mistake_becomes_400(rig):
    engine = await rig.attach(FastDeployMock())
    engine.refuse(400, "no such sampler")
    reply = await rig.ask()
    assert (reply.status, reply.error["message"], len(engine.seen)) == (400, "no such sampler", 1)


async def test_a_prompt_that_overflows_one_engine_goes_to_a_larger_one(rig):
    small, large = await rig.attach(VllmMock()), await rig.attach(VllmMock(context=2000))
    # Each byte is a token here, so the router's estimate is far too low.
    for letter in "abcd":
        assert (await rig.ask(COMPLETIONS, prompt=letter * 600)).status == 200
    assert small.generations
    assert len(large.generations) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("handler", "says"),
    [
        (sends(b"\xff\x00 garbage\n\n"), "garbage"),
        (sends(b"data: [1, 2]\n\n"), "not valid JSON for its API"),
        (sends(b'{"choices": 7}'), "not valid JSON for its API"),
        (sends(PAGE, 200, "text/html"), "Bad Gateway"),
        (sends(PAGE, 502, "text/html"), "answered 502"),
        (never_ends_a_line, "--max-reply-bytes"),
        (speaks_no_http, "not HTTP"),
    ],
)
async def test_a_malformed_reply_gives_that_one_request_a_clear_error(rig, handler, says, stream):
    engine = await rig.attach(OpenAiMock(), max_reply_bytes=100_000)
    engine.routes[CHAT] = handler
    bad, good = await asyncio.gather(rig.ask(stream=stream), rig.ask(COMPLETIONS))
    assert says in bad.error["message"]
    assert "html" not in bad.headers["content-type"]
    assert good.status == 200


@pytest.mark.parametrize(
    ("handler", "says"),
    [
        (sends(TOKEN * 3 + event({"error": {"message": "out of memory"}})), "out of memory"),
        (sends(TOKEN * 3 + b'error: {"message": "out of memory"}\n\n'), "out of memory"),
        (sends(TOKEN * 3), "ended before"),
        (sends(TOKEN * 3 + TOKEN[:20]), "ended before"),
        (sends(TOKEN * 3 + b"data: [DONE]\n\n"), "ended before"),
        (breaks_off, "broke"),
    ],
)
async def test_a_failure_inside_a_stream_is_an_error_event(rig, handler, says):
    (await rig.attach(FastDeployMock())).on_generate(handler)
    reply = await rig.ask(stream=True)
    assert reply.choices == [("aaa",)]
    assert says in reply.error["message"]
    assert b"[DONE]" not in reply.raw


async def test_a_redirect_is_not_followed(rig):
    engine, elsewhere = await rig.attach(OpenAiMock()), await rig.serve(OpenAiMock())

    async def redirects(request):
        return web.Response(status=307, headers={"location": elsewhere.url + CHAT})

    engine.on_generate(redirects)
    assert (await rig.ask()).status == 502
    assert not elsewhere.paths


@pytest.mark.parametrize("phase", ["plain", "before headers", "after headers", "mid-stream"])
async def test_a_client_that_leaves_aborts_the_engines_work(rig, phase):
    engine, reached = await rig.attach(VllmMock()), asyncio.Event()

    async def silent(request):
        if phase in ("after headers", "mid-stream"):
            stream = await open_stream(request)
            await stream.write(TOKEN if phase == "mid-stream" else b":\n\n")
        reached.set()
        await forever()

    engine.on_generate(silent)
    async with rig.asking(stream=phase != "plain"):
        await reached.wait()
    await until(lambda: engine.aborted == 1)
    await rig.fleet.idle()
    assert len(engine.seen) == 1
    assert not rig.seen_as(engine).condition.trouble


async def test_only_the_silent_stream_runs_out_of_time(start_rig):
    rig = await start_rig(first_token_timeout=2, max_retries=1)
    engine, failed = await rig.attach(OpenAiMock()), asyncio.Event()

    async def steady(request):
        stream = await open_stream(request)
        await stream.write(TOKEN)
        await failed.wait()
        await stream.write(b"data: [DONE]\n\n")
        return stream

    engine.routes |= {CHAT: steady, COMPLETIONS: lambda request: forever()}
    async with rig.asking(stream=True) as healthy:
        assert (await rig.ask(COMPLETIONS, stream=True)).status == 504
        failed.set()
        assert (await healthy).error is None


@pytest.mark.parametrize("status", [404, 501])
@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank"])
async def test_a_route_that_is_off_is_tried_elsewhere_or_its_refusal_kept(rig, path, status):
    refusal = b'{"error": {"message": "start it with --embeddings", "type": "not_supported"}}'
    without = [await rig.attach(OpenAiMock()) for _ in range(2)]
    for engine in without:
        engine.routes[path] = sends(refusal, status, "application/json")
    reply = await rig.ask(path, input="a")
    assert (reply.status, reply.raw) == (status, refusal)
    assert [len(engine.seen) for engine in without] == [1, 1]

    able = await rig.attach(OpenAiMock())
    able.routes[path] = able.embed
    assert [(await rig.ask(path, input="a")).status for _ in range(12)] == [200] * 12
    assert sum(len(engine.seen) for engine in without) > 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_500_counts_against_an_engine_only_if_another_answers_the_request(rig, stream):
    failing, other = await rig.attach(SglangMock()), await rig.attach(SglangMock())
    for engine in (failing, other):
        engine.refuse(500, "missing ), unterminated subpattern")
    for _ in range(6):
        reply = await rig.ask(stream=stream)
        assert (reply.status, reply.json["message"]) == (500, "missing ), unterminated subpattern")
    assert [rig.seen_as(engine).state for engine in (failing, other)] == ["ready", "ready"]

    other.on_generate(other.generate)
    for _ in range(12):
        assert (await rig.ask(stream=stream)).status == 200
    assert [rig.seen_as(engine).state for engine in (failing, other)] == ["tripped", "ready"]
