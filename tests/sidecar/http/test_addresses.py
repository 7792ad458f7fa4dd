"""An upstream whose name or address changes. Its servers share a port on loopback addresses."""

import asyncio
import contextlib
import errno
import socket

import pytest
from aiohttp import web
from yarl import URL

from data_plane.sidecar.http import addresses, connector
from data_plane.sidecar.http.client import Client
from data_plane.sidecar.http.connector import Connector, resolve
from data_plane.sidecar.http.errors import ConnectFailed
from tests.harness.processes import free_port
from tests.harness.waiting import until

OLD, NEW = "127.0.0.1", "127.0.0.2"
DOWN = socket.gaierror(socket.EAI_AGAIN, "DNS is down")
UNKNOWN = socket.gaierror(socket.EAI_NONAME, "no such name")
SILENT = object()


class Network:
    def __init__(self):
        self.port, self.now, self.answer, self.lookups = free_port(), 1000.0, [OLD], 0
        self.servers = {}
        url = URL(f"http://engine.test:{self.port}")
        self.client = Client(Connector(url, 2, resolver=self.resolve), {})

    async def resolve(self, host, port):
        self.lookups += 1
        if self.answer is SILENT:
            await asyncio.Event().wait()
        if isinstance(self.answer, OSError):
            raise self.answer
        return [entry for ip in self.answer for entry in await resolve(ip, port)]

    async def start(self, ip):
        async def handle(request):
            return web.Response(text=ip)

        self.servers[ip] = runner = web.ServerRunner(web.Server(handle))
        await runner.setup()
        await web.TCPSite(runner, ip, self.port).start()

    async def stop(self, ip):
        await self.servers.pop(ip).cleanup()

    async def ask(self, pooled=False):
        """Return the address of the server that answers."""
        with contextlib.closing(await self.client.request("GET", "/", pooled=pooled)) as response:
            body = b""
            while piece := await response.read_some():
                body += piece
        return body.decode()


@pytest.fixture
async def network(monkeypatch):
    network = Network()
    monkeypatch.setattr(addresses, "monotonic", lambda: network.now)
    for ip in (OLD, NEW):
        await network.start(ip)
    yield network
    network.client.close()
    for ip in list(network.servers):
        await network.stop(ip)


@pytest.mark.parametrize("outage", [DOWN, UNKNOWN, [], SILENT], ids=range(4))
async def test_the_last_known_address_is_used_while_dns_is_down(network, outage):
    assert await network.ask() == OLD
    network.answer = outage
    for seconds in (11, 86_400):
        network.now += seconds
        assert await asyncio.gather(*(network.ask() for _ in range(5))) == [OLD] * 5
    assert network.lookups <= 3


async def test_an_engine_may_restart_while_dns_is_down(network):
    await network.ask()
    network.answer = DOWN
    await network.stop(OLD)
    with pytest.raises(ConnectFailed):
        await network.ask()
    await network.start(OLD)
    assert await network.ask() == OLD
    network.answer, network.now = [NEW], network.now + 2
    assert await network.ask() == NEW


async def test_the_address_of_a_removed_name_is_not_used_for_its_next_owner(network):
    await network.ask()
    network.answer = UNKNOWN
    await network.stop(OLD)
    with pytest.raises(ConnectFailed):
        await network.ask()
    await network.start(OLD)
    with pytest.raises(ConnectFailed, match="no such name"):
        await network.ask()


async def test_a_name_that_appears_later_is_used_at_once(network):
    network.answer = UNKNOWN
    with pytest.raises(ConnectFailed, match=r"engine\.test.*no such name"):
        await network.ask()
    network.answer = [NEW]
    assert await network.ask() == NEW


async def test_a_request_follows_an_engine_that_has_moved(network):
    await network.ask()
    network.answer = [NEW]
    await network.stop(OLD)
    assert await network.ask() == NEW


async def test_a_request_leaves_an_old_address_that_drops_its_packets(network, monkeypatch):
    async def start_connection(found, **options):
        if found[0][4][0] == OLD:
            raise TimeoutError(errno.ETIMEDOUT, "no reply")
        return await real(found, **options)

    await network.ask()
    network.answer, real = [NEW], connector.start_connection
    monkeypatch.setattr(connector, "start_connection", start_connection)
    assert await network.ask() == NEW


async def test_busy_connections_leave_an_old_address_that_still_answers(network):
    async def has_moved():
        return await network.ask(pooled=True) == NEW

    assert await network.ask(pooled=True) == OLD
    network.answer, network.now = [NEW], network.now + 11
    await until(has_moved)


async def test_connections_are_kept_when_a_name_gains_an_address(network):
    await network.ask(pooled=True)
    network.answer, network.now = [NEW, OLD], network.now + 11
    assert await network.ask() == NEW
    assert await network.ask(pooled=True) == OLD
