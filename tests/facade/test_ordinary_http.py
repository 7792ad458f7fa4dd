"""What clients, proxies and browsers expect of any HTTP server."""

import asyncio
import gzip
import json
import re
import zlib

import pytest

from data_plane.contract.failure import Failure, StartupError
from data_plane.facade.bodies import zstd
from tests.facade.engines import Scripted, greet, stay_silent
from tests.facade.wire import ASK, ASK_STREAM, CHAT, post
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_BUSY

COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
LIMIT = 1 << 20


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_a_compressed_body_is_read_within_the_limit(start_site, encoding):
    site, compress = await start_site(max_body_bytes=LIMIT), COMPRESSORS[encoding]
    engine = await site.add(Scripted())

    async def send(data, path=CHAT, name=encoding):
        return await site.call("POST", path, data=data, headers={"content-encoding": name})

    body = json.dumps({"messages": [{"role": "user", "content": "ab" * (LIMIT // 3)}]}).encode()
    for data in (compress(body), compress(body[:9]) + compress(body[9:])):
        assert (await send(data, name=encoding.upper()))[0] == 200
        assert engine.attempts[-1].prompt_text == "ab" * (LIMIT // 3)
    assert (await send(compress(body), "/api/v1/chat"))[0] == 200
    assert (await send(compress(b" " * (LIMIT + 1))))[0] == 413
    for broken in (compress(body)[:-5], body, compress(body) + b"rest"):
        status, reply = await send(broken)
        assert (status, f"is not {encoding}" in reply["error"]["message"]) == (400, True)
    assert (await send(body, name="br"))[0] == 415


@pytest.mark.parametrize(
    "offer",
    [
        ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAE"),
        ("upgrade:h2c", "x-long: " + "a" * 3000, "CONNECTION: upgrade"),
        ("Connection: Upgrade", "UPGRADE: websocket"),
    ],
)
async def test_an_offer_of_an_upgrade_is_passed_over_however_it_is_written(site, offer):
    await site.add(Scripted())
    client = await site.connect(post(ASK, CHAT, *offer) * 2 + post(ASK, CHAT, "connection: close"))
    assert re.findall(rb"HTTP/1.1 (\d+)", await client.read_to_end()) == [b"200"] * 3


async def test_a_client_of_http_1_0_gets_no_chunks(site):
    await site.add(Scripted())
    for body, ending in ((ASK_STREAM, b"data: [DONE]\n\n"), (ASK, b"}")):
        client = await site.connect(post(body).replace(b"HTTP/1.1", b"HTTP/1.0"))
        head, _, rest = (await client.read_to_end()).partition(b"\r\n\r\n")
        assert b" 200 " in head and b"chunked" not in head
        assert rest.endswith(ending) and b"\r\n" not in rest


async def test_a_trailing_slash_changes_nothing(site):
    await site.add(Scripted())
    assert await site.get("/v1/models/", allow_redirects=False) == await site.get("/v1/models")
    assert (await site.call("POST", f"{CHAT}/", json=ASK, allow_redirects=False))[0] == 200


@pytest.mark.parametrize("piece", [b"a: b\r\n", b"aaaaaa"])
@pytest.mark.parametrize("key", [b"right", b"wrong"])
async def test_trailers_without_end_are_cut_off(start_site, piece, key):
    site = await start_site(api_key=("right",))
    head = b"POST %b HTTP/1.1\r\nx-api-key: %b\r\n" % (CHAT.encode(), key)
    client = await site.connect(head + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n")
    with pytest.raises(ConnectionError):
        for _ in range(10_000):
            await client.send(piece * 2000)
            await asyncio.sleep(0)
    assert b" 431 " in await client.read_to_end()


async def test_a_stream_with_a_silent_engine_gets_its_head_and_comments(start_site):
    site, speak = await start_site(sse_comment_interval=0.1), asyncio.Event()

    async def late(attempt):
        await speak.wait()
        await greet(attempt)

    await site.add(Scripted(late))
    async with site.http.post(CHAT, json=ASK_STREAM) as reply:
        assert (reply.status, reply.content_type) == (200, "text/event-stream")
        for _ in range(2):
            assert await reply.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        speak.set()
        assert (await reply.read()).endswith(b"data: [DONE]\n\n")


async def test_the_end_of_a_wait_for_capacity_keeps_its_status(start_site):
    site = await start_site(sse_comment_interval=0.5, max_waiting_time=1.2)
    engine = await site.add(Scripted(stay_silent, capacity=1))
    await site.connect(ASK)
    await until(lambda: engine.running)
    async with site.http.post(CHAT, json=ASK_STREAM) as reply:
        assert (reply.status, "retry-after" in reply.headers) == (503, True)


@pytest.mark.parametrize("path", [CHAT, "/api/v1/chat"])
async def test_a_refusal_tells_the_engines_own_wait(site, path):
    async def later(attempt):
        raise Failure(REASON_BUSY, "later", retry_after=20)

    engine = await site.add(Scripted(later))
    for _ in range(3):
        async with site.http.post(path, json=ASK) as reply:
            assert (reply.status, 10 < int(reply.headers["retry-after"]) <= 20) == (429, True)
    assert len(engine.attempts) == 1


async def test_only_the_allowed_origins_may_call_and_not_the_admin_routes(start_site):
    site = await start_site(allow_origin=("https://App.example:443/",))
    await site.add(Scripted())
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}

    async def allowed(method, path, origin, headers=None, **options):
        headers = {"origin": origin} | (headers or {})
        async with site.http.request(method, path, headers=headers, **options) as reply:
            await reply.read()
            return reply.status, reply.headers.get("access-control-allow-origin")

    ours = "https://app.example"
    assert await allowed("OPTIONS", CHAT, ours, asks) == (200, ours)
    assert await allowed("POST", CHAT, ours, json=ASK_STREAM) == (200, ours)
    assert await allowed("POST", CHAT, ours, json={}) == (400, ours)
    assert await allowed("OPTIONS", CHAT, "https://other.example", asks) == (400, None)
    assert (await allowed("GET", "/api/v1/engines", ours))[0] == 403


@pytest.mark.parametrize(
    "setting",
    [
        {"allow_origin": ("app.example",)},
        {"allow_origin": ("https://app.example/chat",)},
        {"forward_header": ("Authorization",)},
        {"forward_header": ("x-a: b",)},
    ],
)
async def test_a_bad_origin_or_header_is_named_at_the_start(start_site, setting):
    with pytest.raises(StartupError, match=next(iter(setting)).replace("_", "-")):
        await start_site(**setting)


async def test_the_rest_routes_honour_a_method_override(site):
    override = {"x-http-method-override": "GET"}
    status, reply = await site.call("POST", "/api/v1/status", data={"a": "b"}, headers=override)
    assert (status, reply["requests"]) == (200, 0)
