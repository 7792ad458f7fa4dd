"""The limits on items and bytes, on a real router that may take no more than the manifests give."""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from io import BytesIO

import aiohttp
import grpc
import psutil
import pytest

from data_plane.codec.limits import MAX_MESSAGES, MAX_PARTS, MAX_PROMPTS, MAX_VALUES
from data_plane.contract.failure import Failure
from data_plane.wire.fields import field_head
from tests.facade.wire import post
from tests.harness.processes import free_port, missing
from tests.harness.waiting import until
from tests.ops.served import Served, chat, samples
from tests.sidecar.mocks.openai import OpenAiMock, event, open_stream
from tokenplane.v1.inference_pb2 import MultiplexRequest, MultiplexResponse

MANIFESTS_BYTES = 512 << 20
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture
async def engine():
    mock = await OpenAiMock(context=1 << 30).start()
    yield mock
    await mock.stop()


def cap(pid, kind, limit):
    if not hasattr(resource, "prlimit"):
        missing("only Linux can limit another process")
    resource.prlimit(pid, kind, (limit, limit))


async def capped(processes, *flags):
    served = Served(processes, *flags, env={})
    await until(lambda: "attached with" in served.process.output)
    await served.has()
    now = psutil.Process(served.process.pid).memory_info()
    cap(served.process.pid, resource.RLIMIT_DATA, now.data - now.rss + MANIFESTS_BYTES)
    return served


async def over_http(served, path, body):
    async with aiohttp.request("POST", served.url + path, data=BytesIO(body)) as reply:
        return reply.status, await reply.text()


async def over_grpc(served, method, data):
    async with grpc.aio.insecure_channel(served.address) as channel:
        try:
            await channel.unary_unary(f"/tokenplane.v1.InferenceService/{method}")(data)
        except grpc.aio.AioRpcError as failed:
            return Failure.from_call(failed)
    return None


async def buffered(served):
    found = samples(await served.text("/metrics"))
    return next(each.value for each in found if each.name == "tokenplane_buffered_bytes")


def field(number, data):
    return field_head(number, len(data)) + data


def many(item, count):
    return b",".join([item] * count)


async def test_too_many_items_are_refused_over_http_rest_and_grpc(processes, engine):
    served, flood = await capped(processes, "--upstream", engine.url), 4_000_000
    message, part = b'{"role":"user","content":"a"}', b'{"type":"text","text":"a"}'
    for paths, form, item, limit, what in (
        ((CHAT, "/api/v1/chat", "/v1/messages"), b'{"max_tokens":1,"messages":[%b]}', b"{}", 0, ""),
        ((CHAT, "/api/v1/chat"), b'{"messages":[%b]}', message, MAX_MESSAGES, "messages"),
        ((CHAT,), b'{"messages":[{"role":"a","content":[%b]}]}', part, MAX_PARTS, "content parts"),
        (("/api/v1/chat",), b'{"messages":[{"parts":[%b]}]}', part, MAX_PARTS, "content parts"),
        ((COMPLETIONS,), b'{"prompt":[%b]}', b'"a"', MAX_PROMPTS, "items in prompt"),
        (("/v1/embeddings",), b'{"input":[%b]}', b'"a"', MAX_PROMPTS, "items in input"),
        ((COMPLETIONS, "/v1/rerank", "/v1/responses"), b'{"prompt":[%b]}', b'"a"', 0, ""),
        ((COMPLETIONS,), b'{"prompt":[%b]}', b"300", MAX_VALUES + 1, "values"),
    ):
        for path in paths:
            status, text = await over_http(
                served, path, form % many(item, limit + 1 if limit else flood)
            )
            assert (status, f"{what}" in text, "has over" in text) == (413, True, True), (
                path,
                text,
            )
    for method, data in (
        ("Chat", field(2, b"") * flood),
        ("Chat", field(2, b"") * (MAX_MESSAGES + 1)),
        ("Chat", field(2, field(3, b"") * flood)),
        ("Chat", field(14, b'{"a":[%b]}' % many(b"{}", flood))),
        ("Embed", field(2, b"") * flood),
        ("Complete", field(2, field(2, b"\1" * flood))),
    ):
        assert (await over_grpc(served, method, data)).label == "too_large"

    async with grpc.aio.insecure_channel(served.address) as channel:
        stream = channel.stream_stream("/tokenplane.v1.InferenceService/Multiplex")()
        whole = field(3, b"\x08\x07" + field(2, field(1, field(2, b"") * flood)))
        await stream.write(
            MultiplexRequest(fragment={"id": 7, "data": whole[:9]}).SerializeToString()
        )
        for at in range(9, len(whole), 1 << 18):
            piece = {
                "id": 7,
                "data": whole[at : at + (1 << 18)],
                "last": at + (1 << 18) >= len(whole),
            }
            await stream.write(MultiplexRequest(fragment=piece).SerializeToString())
        while not (events := MultiplexResponse.FromString(await stream.read()).step.events):
            pass
        assert (events[0].id, "has over" in events[0].end.error.message) == (7, True)

    at_the_limit = b'{"max_tokens":1,"messages":[%b]}' % many(message, MAX_MESSAGES)
    assert (await over_http(served, CHAT, at_the_limit))[0] == 200
    await until(lambda: _is_zero(served))


async def _is_zero(served):
    return await buffered(served) == 0


async def test_waiting_bodies_are_bounded_and_leave_room_for_small_requests(processes, engine):
    served = await capped(processes, "--upstream", engine.url)
    await served.rest("models:pause", {})
    text = b"a" * 30_000_000
    body, typed = json.dumps(chat("TEXT")).encode().replace(b"TEXT", text), field(2, field(2, text))
    calls = [over_http(served, path, body) for path in (CHAT, "/api/v1/chat") for _ in range(6)]
    calls += [over_grpc(served, "Chat", typed) for _ in range(8)]
    tasks = list(map(asyncio.create_task, calls))

    async def settled():
        waiting = (await served.rest("requests"))["total"]
        return waiting + sum(task.done() for task in tasks) == len(tasks) and waiting

    assert await until(settled) <= 3
    for refusal in (task.result() for task in tasks if task.done()):
        assert "--max-buffered-bytes" in str(refusal) and getattr(refusal, "label", 429) in (
            429,
            "over_limit",
        )
    small = asyncio.create_task(over_http(served, CHAT, json.dumps(chat(max_tokens=1)).encode()))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await served.rest("models:resume", {})
    assert (await small)[0] == 200
    await until(lambda: _is_zero(served))


async def test_a_fan_out_that_would_not_fit_is_refused(processes, engine):
    decode = await OpenAiMock(context=1 << 30).start()
    served = await capped(processes, "--prefill-addr", engine.url, "--decode-addr", decode.url)
    body = json.dumps({"prompt": "a" * 1_000_000, "n": 500, "max_tokens": 1}).encode()
    await until(lambda: served.process.output.count("attached with") == 2)
    status, text = await over_http(served, COMPLETIONS, body)
    await decode.stop()
    assert (status, "--max-buffered-bytes" in text, engine.generations) == (413, True, [])


async def test_stalled_readers_are_cut_off_before_they_crowd_out_requests(processes, engine):
    async def endless(request):
        stream = await open_stream(request)
        while True:
            await stream.write(
                event({"choices": [{"index": 0, "delta": {"content": "a" * 30_000}}]})
            )

    served = await capped(processes, "--upstream", engine.url, "--max-buffered-bytes", 4 << 20)
    engine.on_generate(endless)
    readers = []
    for _ in range(12):
        readers.append(reader := socket.socket())
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
        reader.sendall(post(chat(stream=True)))
    await until(lambda: engine.aborted >= 6)
    assert await buffered(served) <= 4 << 20 and engine.running > 0
    engine.on_generate(engine.generate)
    assert (await over_http(served, CHAT, json.dumps(chat(max_tokens=1)).encode()))[0] == 200
    for reader in readers:
        reader.close()
    await until(lambda: _is_zero(served))


async def test_a_log_that_no_one_reads_loses_lines_and_stops_nothing(engine):
    port, (unread, log) = free_port(), os.pipe()
    flags = ("--port", port, "--grpc-port", 0, "--max-waiting-time", 0)
    command = [sys.executable, "-m", "tokenplane", "serve", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as router:
        try:
            await asyncio.to_thread(router.stdout.readline)
            # Each line holds 256 escaped characters of the model's name, as its error.
            body, headers = chat(model="\N{GRINNING FACE}" * 200), {"x-request-id": "a" * 256}
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as http:

                async def has_dropped():
                    for reply in await asyncio.gather(
                        *(http.post(CHAT, json=body) for _ in range(50))
                    ):
                        await reply.read()
                    text = await (await http.get("/metrics")).text()
                    return "tokenplane_log_lines_dropped_total 0.0" not in text

                await until(has_dropped)
                assert (await http.get("/health")).status == 200
            router.terminate()
            await until(lambda: router.poll() is not None)
            assert router.returncode == 0
        finally:
            router.kill()
            os.close(unread), os.close(log)


@pytest.mark.parametrize("limit_is_known", [True, False])
async def test_without_file_descriptors_connections_wait_and_no_engine_is_out(
    processes, engine, limit_is_known
):
    port, go = free_port(), asyncio.Event()
    flags = ("--port", port, "--grpc-port", 0, "--upstream", engine.url, "--probe-interval", 0.05)
    limit = ("sh", "-c", 'ulimit -n 100 && exec "$@"', "sh") if limit_is_known else ()
    router = processes.start(*limit, sys.executable, "-m", "tokenplane", "serve", *flags)
    await router.says("attached with"), await router.says("listening")

    async def held(request):
        await go.wait()
        return await engine.generate(request)

    engine.on_generate(held)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True)
    ) as http:

        async def ask():
            async with http.post(
                f"http://127.0.0.1:{port}{CHAT}", json=chat(max_tokens=1)
            ) as reply:
                return reply.status

        first = [asyncio.create_task(ask()) for _ in range(10)]
        await until(lambda: engine.running == 10)
        if not limit_is_known:
            cap(router.pid, resource.RLIMIT_NOFILE, psutil.Process(router.pid).num_fds() + 5)
        asking = asyncio.gather(*first, *(ask() for _ in range(140 if limit_is_known else 10)))
        await router.says("new connections wait")
        go.set()
        assert set(await asking) == {200}
    assert "is unhealthy" not in router.output
