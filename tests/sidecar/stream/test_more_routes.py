"""Ranking, scoring and audio, which are relayed by model, and the headers that go with requests."""

import email.utils
import time

import openai
import pytest
from aiohttp import web

from tests.harness.scripted import Asked, chat
from tests.sidecar.mocks.openai import MODEL, OpenAiMock, event, open_stream
from tests.sidecar.rig import MESSAGES

SOUND = bytes(range(256)) * 2000 + b"\r\n--\r\n"


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank", "/score", "/v1/score", "/detokenize"])
async def test_a_route_is_relayed_by_model(rig, path):
    async def answer(request):
        return web.json_response({"asked": await request.json()})

    other, engine = await rig.attach(OpenAiMock(["other"])), await rig.attach(OpenAiMock())
    engine.routes[path] = other.routes[path] = answer
    for _ in range(2):
        assert (await rig.ask(path, query="q")).json == {"asked": {"model": MODEL, "query": "q"}}
    assert not other.seen


@pytest.fixture
async def speaker(rig):
    """The engine's model has a public alias, which a form must not carry to the engine."""
    engine = await rig.attach(OpenAiMock(), served_model_name=("public",))
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="-", max_retries=0) as client:
        engine.client = client
        yield engine


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("route", ["transcriptions", "translations"])
async def test_a_recording_reaches_its_engine_whole(speaker, route):
    async def listen(request):
        head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + await request.read()).get_payload()
        form = {
            x.get_param("name", "", "content-disposition"): x.get_payload(decode=True)
            for x in parts
        }
        assert (form["model"], form["file"]) == (MODEL.encode(), SOUND)
        if form.get("stream"):
            stream = await open_stream(request)
            await stream.write(event({"type": "transcript.text.done", "text": "hi"}))
            return stream
        is_text = form.get("response_format") == b"text"
        return web.Response(text="hi") if is_text else web.json_response({"text": "hi"})

    speaker.routes[f"/v1/audio/{route}"] = listen
    create, asked = getattr(speaker.client.audio, route).create, {"file": ("a.wav", SOUND)}
    assert (await create(model="public", **asked)).text == "hi"
    assert await create(model="public", response_format="text", **asked) == "hi"
    if route == "transcriptions":
        assert [x.text async for x in await create(model="public", stream=True, **asked)] == ["hi"]


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("multipart/form-data", b"--a--"),
        ("multipart/form-data; boundary=a", b""),
        ("multipart/form-data; boundary=a", b"--a\r\nx: y\r\n\r\ncut"),
    ],
)
async def test_a_broken_form_is_named(rig, content_type, body):
    url, headers = f"{rig.url}/v1/audio/transcriptions", {"content-type": content_type}
    async with rig.http.post(url, data=body, headers=headers) as reply:
        assert (reply.status, "boundary" in await reply.text()) == (400, True)


@pytest.mark.parametrize(
    ("given", "shown"), [("audio/wav", "audio/wav"), ("text/html", "application/octet-stream")]
)
async def test_speech_comes_back_as_it_is_but_never_as_a_page(speaker, given, shown):
    async def speak(request):
        return web.Response(body=SOUND, content_type=given)

    speaker.routes["/v1/audio/speech"] = speak
    reply = await speaker.client.audio.speech.create(model="public", voice="alloy", input="hi")
    assert (reply.content, reply.response.headers["content-type"]) == (SOUND, shown)


async def test_only_the_named_headers_reach_the_engine(start_rig):
    names = ("X-Tenant", "user-agent")
    rig = await start_rig(facade={"forward_header": names}, forward_headers=names)
    engine = await rig.attach(OpenAiMock())
    headers = {"x-tenant": "a b", "user-agent": "mine", "x-other": "no", "authorization": "no"}
    await rig.ask(headers=headers)
    await rig.http.post(f"{rig.url}/api/v1/chat", json={"messages": MESSAGES}, headers=headers)
    request = chat()
    request.forwarded_headers.update(headers)
    await Asked(await rig.fleet.remote(), request)
    for seen in engine.generations:
        assert seen.headers.getall("x-tenant") == ["a b"]
        assert not {"x-other", "authorization"} & {name.lower() for name in seen.headers}
    assert len(engine.generations) == 3
    assert engine.generations[0].headers.getall("user-agent") == ["mine"]


@pytest.mark.parametrize("as_date", [False, True])
async def test_an_engines_retry_after_reaches_the_client_and_is_obeyed(rig, as_date):
    async def later(request):
        value = email.utils.formatdate(time.time() + 20, usegmt=True) if as_date else "20"
        return web.json_response({"error": "later"}, status=429, headers={"retry-after": value})

    engine = await rig.attach(OpenAiMock())
    engine.on_generate(later)
    first, second = await rig.ask(), await rig.ask()
    assert (first.status, first.json, second.status) == (429, {"error": "later"}, 429)
    assert 10 < int(second.headers["retry-after"]) <= int(first.headers["retry-after"]) <= 20
    assert len(engine.generations) == 1
