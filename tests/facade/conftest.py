"""A control plane and a facade on loopback. Each test runs over both of the facade's transports."""

import contextlib
import functools

import aiohttp
import openai
import pytest

from data_plane.facade.server import FacadeServer
from data_plane.facade.settings import FacadeSettings
from tests.facade.wire import Client, post
from tests.harness.fleet import Fleet, take


class Site:
    async def start(self, stack, transport, settings):
        self._stack = stack
        own = take(FacadeSettings, settings := {"port": 0} | settings)
        self.fleet = fleet = await stack.enter_async_context(Fleet(**settings))
        inference = fleet.server.inference if transport == "direct" else await fleet.remote()
        self.server = FacadeServer(
            inference, lambda: fleet.channel, own, fleet.access, fleet.process
        )
        await self.server.start()
        stack.push_async_callback(self.server.stop)
        self.port = self.server.ports["port"]
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = await stack.enter_async_context(aiohttp.ClientSession(self.url))
        return self

    @functools.cached_property
    def openai(self):
        client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)
        self._stack.push_async_callback(client.close)
        return client

    async def add(self, engine, **settings):
        name = f"engine-{len(self.fleet.plane.registry.engines)}"
        await self.fleet.add(engine, **{"name": name} | settings)
        return engine

    async def call(self, method, path, **options):
        """The status, and the body as a JSON value or as text."""
        async with self.http.request(method, path, **options) as response:
            is_json = response.content_type == "application/json"
            return response.status, await (response.json() if is_json else response.text())

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def connect(self, request):
        """Open a connection and send these bytes, or a chat request with this body."""
        client = Client()
        self._stack.callback(client.close)
        await client.connect(self.port)
        await client.send(request if isinstance(request, bytes) else post(request))
        return client

    async def idle(self):
        await self.fleet.idle()


@pytest.fixture(params=["direct", "grpc"])
async def start_site(request):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **settings: Site().start(stack, request.param, settings)


@pytest.fixture
async def site(start_site):
    return await start_site()
