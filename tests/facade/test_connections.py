"""Clients that leave, lag, dawdle or send too much, and a facade that stops."""

import asyncio
import gc
import itertools
import json
import re
import socket
import struct
import weakref

import pytest

from data_plane.contract.failure import StartupError
from data_plane.facade import sink
from data_plane.facade.settings import FacadeSettings
from data_plane.facade.sockets import bind
from tests.facade.engines import Scripted, accept_and_stay_silent, greet, stay_silent
from tests.facade.wire import ASK, ASK_STREAM, CHAT, post
from tests.harness.waiting import until

PADDING = "." * 20_000


async def flood(attempt):
    for number in itertools.count():
        await attempt.send(f"<{number}>{PADDING}")


@pytest.mark.parametrize("body", [ASK, ASK_STREAM], ids=["plain", "stream"])
@pytest.mark.parametrize("script", [stay_silent, accept_and_stay_silent])
async def test_a_disconnect_cancels_a_silent_engine(start_site, body, script):
    site = await start_site(api_key=("key",))
    engine = await site.add(Scripted(script))
    client = await site.connect(post(body, CHAT, "x-api-key: key"))
    await until(lambda: engine.running)
    client.close()
    await until(lambda: not engine.running)
    await site.idle()
    assert len(engine.attempts) == 1


async def test_a_disconnect_behind_a_pipelined_request_cancels_the_first(site):
    engine = await site.add(Scripted(accept_and_stay_silent))
    client = await site.connect(post(ASK_STREAM) * 2)
    await client.read_until(b"200 OK")
    client.close()
    await until(lambda: not engine.running)
    await site.idle()


async def test_a_slow_reader_pauses_only_its_own_request_and_loses_nothing(site):
    engine = await site.add(Scripted(flood))
    slow = await site.connect(ASK_STREAM)
    await until(lambda: engine.attempts and engine.attempts[0].paused)
    engine.script = greet
    assert (await site.openai.chat.completions.create(**ASK)).choices[0].finish_reason == "stop"
    received = await slow.read_until(b"<1500>")
    numbers = [int(number) for number in re.findall(rb"<(\d+)>", received)]
    assert numbers == list(range(len(numbers)))


async def test_a_disconnect_while_a_send_is_blocked_cancels_without_the_collector(site):
    engine = await site.add(Scripted(flood))
    gc.disable()
    try:
        client = await site.connect(ASK_STREAM)
        await until(lambda: engine.attempts and engine.attempts[0].paused)
        client.close()
        await until(lambda: not engine.running)
        await site.idle()
    finally:
        gc.enable()


async def test_an_engine_that_ignores_the_pause_is_cancelled_at_the_byte_limit(site, monkeypatch):
    monkeypatch.setattr(sink, "MAX_UNSENT_BYTES", 100_000)

    async def heedless(attempt):
        while True:
            attempt.text(PADDING)
            await asyncio.sleep(0)

    engine = await site.add(Scripted(heedless))
    client = await site.connect(ASK_STREAM)
    await until(lambda: engine.attempts and not engine.running)
    assert b"[DONE]" not in await client.read_until(b"fell too far behind")


async def test_a_client_that_never_reads_is_dropped(start_site):
    site = await start_site(send_timeout=0.2)
    engine = await site.add(Scripted(flood))
    await site.connect(ASK_STREAM)
    await until(lambda: engine.attempts and not engine.running, timeout=30)


async def test_a_quiet_stream_gets_comments_and_outlasts_the_other_time_limits(start_site):
    limits = {"header_timeout": 0.5, "body_timeout": 0.5, "send_timeout": 0.5}
    site = await start_site(sse_comment_interval=0.1, **limits)
    await site.add(Scripted(accept_and_stay_silent))
    client = await site.connect(ASK_STREAM)
    await client.read_until(b"e\r\n: keep-alive\n\n\r\n" * 10)


async def test_an_idle_connection_is_held_to_the_keep_alive_time_alone(start_site):
    assert FacadeSettings().timeout_keep_alive > 60
    site = await start_site(header_timeout=0.5, body_timeout=0.5)
    await site.add(Scripted())
    kept = await site.connect(ASK)
    await kept.read_until(b'"total_tokens"')
    for _ in range(2):  # Each is a wait of the header time.
        assert await (await site.connect(b"")).read_to_end() == b""
    await kept.send(post(ASK_STREAM))
    await kept.read_until(b"[DONE]")


async def test_a_connection_that_is_reset_while_idle_is_freed(site):
    client = await site.connect(b"GET /health HTTP/1.1\r\n\r\n")
    await client.read_until(b"}")
    [connection] = map(weakref.ref, site.server._connections())
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()

    def freed():
        gc.collect()
        return connection() is None

    await until(freed)


@pytest.mark.parametrize(("cut", "part"), [(20, b"header"), (-5, b"body")])
async def test_a_request_that_never_completes_gets_408(start_site, cut, part):
    site = await start_site(**{f"{part.decode()}_timeout": 0.1})
    reply = await (await site.connect(post(ASK)[:cut])).read_to_end()
    assert reply.startswith(b"HTTP/1.1 408")
    assert part in reply


async def test_an_offer_to_upgrade_to_http2_is_ignored(site):
    await site.add(Scripted())
    offer = ("Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AAEAAEAA", "Upgrade: h2c")
    client = await site.connect(post(ASK, CHAT, *offer))
    assert b"Hello" in await client.read_until(b"}")


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
async def test_headers_over_the_limit_get_431(site, ending):
    client = await site.connect(b"GET /health HTTP/1.1\r\nx: " + b"a" * 100_000 + ending)
    assert (await client.read_to_end()).startswith(b"HTTP/1.1 431")


async def test_a_large_body_crosses_and_one_over_the_limit_gets_413(start_site):
    limit = 10 << 20
    site = await start_site(max_body_bytes=limit)
    engine = await site.add(Scripted())

    def body(size):
        part = {"type": "image_url", "image_url": {"url": "@"}}
        text = json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode()
        return text.replace(b"@", b"A" * (size - len(text) + 1))

    async def without_length(size):
        yield body(size)

    for size, status in (limit + 1, 413), (limit, 200):
        for data in memoryview(body(size)), without_length(size):
            async with site.http.post(CHAT, data=data) as response:
                assert response.status == status
    assert [each.request.ByteSize() > limit - 200 for each in engine.attempts] == [True, True]


async def test_a_body_that_is_announced_too_large_is_not_asked_for(site):
    head = f"POST {CHAT} HTTP/1.1\r\ncontent-length: {1 << 40}\r\nexpect: 100-continue\r\n\r\n"
    assert (await (await site.connect(head.encode())).read_to_end()).startswith(b"HTTP/1.1 413")


async def test_a_stop_lets_running_streams_finish_and_takes_nothing_new(start_site):
    site = await start_site(timeout_graceful_shutdown=60)
    go_on = asyncio.Event()

    async def wait_then_greet(attempt):
        attempt.accept()
        await go_on.wait()
        await greet(attempt)

    await site.add(Scripted(wait_then_greet))
    idle, running = await site.connect(b""), await site.connect(ASK_STREAM)
    await running.read_until(b"200 OK")
    stopping = asyncio.create_task(site.server.stop())
    assert await idle.read_to_end() == b""
    with pytest.raises(ConnectionRefusedError):
        await site.connect(b"")
    go_on.set()
    assert b"[DONE]" in await running.read_to_end()
    await stopping


async def test_past_the_grace_time_a_stop_ends_requests_with_an_error(start_site):
    site = await start_site(timeout_graceful_shutdown=0.1)
    engine = await site.add(Scripted(accept_and_stay_silent))
    plain, stream = await site.connect(ASK), await site.connect(ASK_STREAM)
    await stream.read_until(b"200 OK")
    await until(lambda: engine.running == 2)
    await site.server.stop()
    assert (await plain.read_to_end()).startswith(b"HTTP/1.1 503")
    assert b'"code":"shutting_down"' in await stream.read_to_end()
    await until(lambda: not engine.running)


def test_a_port_in_use_is_named_with_its_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = FacadeSettings(port=0, metrics_port=taken.getsockname()[1])
        with pytest.raises(StartupError, match="already in use; choose another --metrics-port"):
            bind(settings)
