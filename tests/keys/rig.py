"""A router in the test's own process, with an engine and a facade, and an HTTP client for it."""

import contextlib

import aiohttp

from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings, TeamSettings
from data_plane.facade.replicas.client import RemoteInference
from data_plane.facade.server import FacadeServer
from data_plane.facade.settings import FacadeSettings
from tests.app.rig import CHAT, Reply, SteeredEngine
from tests.harness.fleet import Fleet
from tests.harness.processes import free_port
from tests.harness.waiting import until

ADMIN = "admin-secret"
TEAMS = (TeamSettings("search"), TeamSettings("ads"))


class Site:
    def __init__(self, url, fleet):
        self.url, self.fleet = url, fleet

    async def http(self, method, path, secret=ADMIN, body=None, **headers):
        headers |= {"Authorization": f"Bearer {secret}"} if secret else {}
        async with aiohttp.request(method, self.url + path, json=body, headers=headers) as reply:
            return Reply(reply.status, reply.headers, await reply.text())

    async def chat(self, secret, **headers):
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        return await self.http("POST", CHAT, secret, body, **headers)

    async def status(self, secret):
        return (await self.chat(secret)).status

    async def until_status(self, secret, expected, path="/v1/models"):
        async def has_status():
            return (await self.http("GET", path, secret)).status == expected

        await until(has_status)

    async def post_key(self, name, team="search", **fields):
        return await self.http("POST", "/api/v1/keys", body={"name": name, "team": team, **fields})

    async def issue(self, name, team="search", **fields):
        reply = await self.post_key(name, team, **fields)
        assert reply.status == 200, reply.body
        return reply.json["key"]

    async def revoke(self, name):
        return await self.http("DELETE", f"/api/v1/keys/{name}")

    async def keys(self):
        listed = (await self.http("GET", "/api/v1/keys")).json.get("keys", [])
        return {key["name"]: key for key in listed}

    async def problems(self):
        fleet = (await self.http("GET", "/api/v1/fleet")).json
        return [f"{x['summary']}: {x.get('detail', '')}" for x in fleet.get("problems", [])]

    def reload(self, **settings):
        """Replace the access settings, as a change to the config file does."""
        settings = {"admin_secret": ADMIN, "team": TEAMS} | settings
        self.fleet.access.adopt(Access(AccessSettings(**settings)))


@contextlib.asynccontextmanager
async def open_router(**settings):
    """A router without teams or engines, which stops at the end of the block."""
    async with Fleet(admin_secret=ADMIN, **settings) as fleet:
        yield Site(await fleet.facade(), fleet)


class Sites:
    def __init__(self, stack):
        self._stack = stack

    async def router(self, **settings):
        fleet = Fleet(**{"admin_secret": ADMIN, "team": TEAMS} | settings)
        await self._stack.enter_async_context(fleet)
        site = Site(await fleet.facade(), fleet)
        await fleet.add(engine := SteeredEngine(), name="engine")
        site.engine = engine
        return site

    async def facade(self, *routers, **settings):
        """A facade with settings of its own, as `tokenplane facade` has."""
        access = Access(AccessSettings(**{"admin_secret": ADMIN} | settings))
        fleet = routers[0].fleet
        remote = RemoteInference([each.fleet.address for each in routers], access)
        access.directory = remote.directory
        await self._stack.enter_async_context(remote)
        await until(lambda: len(remote._streams) == len(routers))
        http = FacadeSettings(port=free_port())
        server = FacadeServer(remote, remote.channel, http, access, fleet.process)
        await server.start()
        self._stack.push_async_callback(server.stop)
        return Site(f"http://127.0.0.1:{http.port}", fleet)
