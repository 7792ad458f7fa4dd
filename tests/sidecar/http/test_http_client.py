"""The sidecar's own HTTP client, against servers that write whatever bytes a test gives them."""

import asyncio
import contextlib
import itertools
import re
import socket

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from data_plane.sidecar.http import client as client_module
from data_plane.sidecar.http.client import Client
from data_plane.sidecar.http.connection import MAX_HEAD_BYTES, SLICE_BYTES
from data_plane.sidecar.http.connector import Connector, resolve
from data_plane.sidecar.http.errors import ConnectFailed, ConnectionBroke, HttpError, NotHttp
from tests.harness.processes import free_port
from tests.harness.waiting import until

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
HANG_UP = object()


class Server:
    """For each request it takes the next script: pieces to write, HANG_UP, or coroutines to run."""

    def __init__(self, scripts, reads_body):
        self.scripts, self.reads_body = list(scripts), reads_body
        self.requests, self.writers, self.tasks = [], [], []
        self.open = 0

    async def serve(self, reader, writer):
        self.writers.append(writer)
        self.tasks.append(asyncio.current_task())
        self.open += 1
        with contextlib.suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while await self._answer(reader, writer):
                pass
        writer.close()
        self.open -= 1

    async def _answer(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0] or 0)
        self.requests.append((head, await reader.readexactly(length * self.reads_body)))
        for step in self.scripts.pop(0):
            if step is HANG_UP:
                return False
            if callable(step):
                await step()
            else:
                writer.write(step)
                await writer.drain()
                for _ in range(3):  # The client reads this piece before the next is written.
                    await asyncio.sleep(0)
        return True


@contextlib.asynccontextmanager
async def serving(*scripts, reads_body=True, host="127.0.0.1", resolver=resolve):
    server = Server(scripts, reads_body)
    listener = await asyncio.start_server(server.serve, "127.0.0.1", 0)
    url = URL(f"http://{host}:{listener.sockets[0].getsockname()[1]}/base")
    client = Client(Connector(url, 10, resolver=resolver), {"Authorization": "usual"})
    try:
        yield server, client
    finally:
        client.close()
        listener.close()
        for task in server.tasks:
            task.cancel()
        await asyncio.gather(*server.tasks)


async def fetch(client, got=None, shortcut=None, body=b"{}", **options):
    got = [] if got is None else got
    response = await client.request("POST", "/x", body, **options)
    try:
        while piece := await response.read_some(shortcut):
            got.append(piece)
    finally:
        response.close()
    return response.status, b"".join(got)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@st.composite
def responses(draw, framings=("length", "chunked", "close")):
    """The framing, the status, the body, and the response's bytes."""
    framing, status = draw(st.sampled_from(framings)), draw(st.sampled_from([200, 404, 503]))
    pieces = draw(st.lists(st.binary(min_size=1, max_size=30) | st.just(chunk(b"a")), max_size=5))
    body = b"".join(pieces)
    head = draw(st.sampled_from([b"", b"HTTP/1.1 103 Early Hints\r\nContent-Length: 0\r\n\r\n"]))
    head += b"HTTP/1.1 %d X\r\n" % status
    if framing == "chunked":
        trailer = draw(st.sampled_from([b"", b"Expires: never\r\n"]))
        rest = b"Transfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n"
        return framing, status, body, head + rest % (b"".join(map(chunk, pieces)), trailer)
    length = b"CONTENT-LENGTH: %d\r\n" % len(body) if framing == "length" else b""
    return framing, status, body, head + length + b"\r\n" + body


def cut(draw, data):
    """Engines cut their streams at the ends of lines, and networks cut them anywhere."""
    line_ends = [found.end() for found in re.finditer(b"\r\n", data)]
    places = draw(st.sets(st.integers(0, len(data)), max_size=4))
    places = sorted({0, len(data), *places, *(at for at in line_ends if draw(st.booleans()))})
    return [data[start:end] for start, end in itertools.pairwise(places)]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@given(data=st.data(), sent=st.lists(responses(), min_size=1, max_size=4))
@settings(max_examples=150)
def test_responses_arrive_whole_however_they_are_framed_cut_and_taken(run, data, sent):
    scripts = [
        cut(data.draw, wire) + [HANG_UP] * (framing == "close") for framing, _, _, wire in sent
    ]
    takes = itertools.cycle(data.draw(st.lists(st.booleans(), min_size=1, max_size=5)))

    async def exchange():
        async with serving(*scripts) as (server, client):
            for _, status, body, _ in sent:
                got = []

                def shortcut(data, start, end, got=got):
                    return next(takes) and not got.append(data[start:end])

                assert await fetch(client, got, shortcut) == (status, body)
            assert len(server.writers) == 1 + sum(each[0] == "close" for each in sent[:-1])

    run(exchange())


@given(data=st.data(), sent=responses(framings=("length", "chunked")))
@settings(max_examples=60)
def test_a_response_that_is_cut_short_is_an_error_after_what_came(data, sent):
    _, _, body, wire = sent
    begun = wire[: data.draw(st.integers(0, len(wire) - 1))]

    async def exchange():
        async with serving([begun, HANG_UP], [OK]) as (_, client):
            got = []
            with pytest.raises(ConnectionBroke):
                await fetch(client, got)
            assert body.startswith(b"".join(got))
            assert await fetch(client) == (200, b"ok")

    uvloop.run(exchange())


@given(data=st.data(), sent=responses(), junk=st.binary(min_size=1, max_size=8))
@settings(max_examples=100)
def test_damaged_bytes_never_hang_or_harm_the_next_request(data, sent, junk):
    at = data.draw(st.integers(0, len(wire := sent[3])))

    async def exchange():
        async with serving([wire[:at] + junk + wire[at:], HANG_UP], [OK]) as (server, client):
            with contextlib.suppress(HttpError):
                await fetch(client)
            await until(lambda: not server.open)
            assert await fetch(client) == (200, b"ok")

    uvloop.run(exchange())


@pytest.mark.parametrize("size", [0, 5, 3 * SLICE_BYTES + 1, 20 << 20])
async def test_a_request_arrives_as_it_was_given(size):
    body = bytes(range(256)) * (size // 256) + bytes(size % 256)
    async with serving([OK], [OK]) as (server, client):
        await fetch(client, body=body, headers={"Authorization": "own"})
        await fetch(client)
        (head, got), (usual, _) = server.requests
        assert head.startswith(b"POST /base/x HTTP/1.1\r\nHost: 127.0.0.1:")
        assert (got == body, b"usual" in head, b"usual" in usual) == (True, False, True)
        assert len(server.writers) == 1


async def test_a_header_cannot_forge_another():
    async with serving() as (server, client):
        with pytest.raises(ValueError, match="forbids"):
            await fetch(client, headers={"X-Request-Id": "a\r\nX-Admin: 1"})
        with pytest.raises(ValueError, match="forbids"):
            await fetch(client, headers={"X-Admin: 1\r\nX-Request-Id": "a"})
        assert not server.writers


async def test_a_refusal_is_read_while_the_body_is_still_being_written():
    refusal = b"HTTP/1.1 413 X\r\ncontent-length: 2\r\n\r\nno"
    async with serving([refusal, asyncio.Event().wait], reads_body=False) as (_, client):
        assert await fetch(client, body=bytes(40 << 20)) == (413, b"no")
        assert not client._idle


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\n", CHUNKED + b"0\r\n"])
async def test_headers_and_trailers_have_a_limit(start):
    async with serving([start + b"x: ", *[b"y" * (MAX_HEAD_BYTES // 4)] * 6]) as (_, client):
        with pytest.raises(NotHttp, match="headers are over"):
            await fetch(client)


async def test_a_second_response_is_given_to_no_request():
    stray = OK.replace(b"ok", b"no")
    async with serving([OK + stray], [OK, stray], [OK]) as (server, client):
        for _ in range(2):
            assert await fetch(client) == (200, b"ok")
            await until(lambda: not server.open)
        assert await fetch(client) == (200, b"ok")


@pytest.mark.parametrize(
    ("script", "pooled", "resent"),
    [([HANG_UP], True, 1), ([b"HTTP/1.1 2", HANG_UP], True, 0), ([HANG_UP], False, 0)],
    ids=["stale", "answered", "new connection"],
)
async def test_only_a_request_on_a_stale_connection_is_sent_again(script, pooled, resent):
    async with serving([OK], script, [OK]) as (server, client):
        await fetch(client)
        resends = []
        with contextlib.nullcontext() if resent else pytest.raises(ConnectionBroke):
            await fetch(client, pooled=pooled, on_resend=lambda: resends.append(1))
        assert (len(resends), len(server.requests)) == (resent, 2 + resent)


async def test_a_reader_that_stops_makes_the_server_wait():
    pieces = [chunk(bytes(1 << 20))] * 64
    async with serving([CHUNKED, *pieces, b"0\r\n\r\n"]) as (server, client):
        response = await client.request("GET", "/")
        await until(server.writers[0].transport.get_write_buffer_size)
        assert response._unread < 1 << 20
        size = 0
        while piece := await response.read_some():
            size += len(piece)
        assert size == 64 << 20


async def test_leaving_hangs_up_and_lingering_keeps_the_connection():
    go_on = asyncio.Event()
    async with serving([CHUNKED], [CHUNKED, go_on.wait, b"0\r\n\r\n"], [OK]) as (server, client):
        (await client.request("GET", "/")).close()
        await until(lambda: not server.open)
        response = await client.request("GET", "/")
        response.linger()
        response.close()
        go_on.set()
        await until(lambda: response.is_over)
        assert (await fetch(client), len(server.writers)) == ((200, b"ok"), 2)


async def test_an_error_in_the_fast_path_reaches_the_reader():
    waits = asyncio.Event()
    async with serving([CHUNKED, waits.wait, chunk(b"a")]) as (_, client):
        response = await client.request("GET", "/")
        waits.set()
        with pytest.raises(ZeroDivisionError):
            await response.read_some(lambda *piece: 1 / 0)


async def test_an_idle_connection_is_closed(monkeypatch):
    monkeypatch.setattr(client_module, "KEEPALIVE_SECONDS", 0.05)
    async with serving([OK]) as (server, client):
        assert await fetch(client) == (200, b"ok")
        await until(lambda: not server.open)


async def test_each_address_of_a_name_is_tried():
    async def resolver(host, port):
        return [*await resolve("127.0.0.1", free_port()), *await resolve("127.0.0.1", port)]

    async with serving([OK], host="engine.test", resolver=resolver) as (server, client):
        assert await fetch(client) == (200, b"ok")
        assert b"Host: engine.test:" in server.requests[0][0]


async def test_a_refused_connection_names_its_address():
    port = free_port()
    with pytest.raises(ConnectFailed, match=f"127.0.0.1:{port}"):
        await fetch(Client(Connector(URL(f"http://127.0.0.1:{port}"), 10), {}))


@pytest.mark.skipif(not hasattr(socket, "TCP_QUICKACK"), reason="only Linux can delay its ACKs")
async def test_a_steady_stream_has_its_acks_delayed():
    async with serving([CHUNKED]) as (_, client):
        response = await client.request("POST", "/x", b"{}")
        own = response._source._transport.get_extra_info("socket")
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        reading = asyncio.create_task(response.read_some(lambda *piece: True))
        await until(lambda: not own.getsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK), timeout=5)
        assert not reading.done()
        reading.cancel()
        response.close()
