"""A real `tokenplane serve`, and the ways in which an operator reaches it."""

import contextlib
import json

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.processes import free_port
from tests.harness.waiting import until

CLIENT_KEY, ENGINE_SECRET, ADMIN_SECRET = "client-key", "engine-secret", "admin-secret"
SECRETS = {
    "TOKENPLANE_API_KEY": CLIENT_KEY,
    "TOKENPLANE_ENGINE_SECRET": ENGINE_SECRET,
    "TOKENPLANE_ADMIN_SECRET": ADMIN_SECRET,
}


class Served:
    def __init__(self, processes, *flags, env=SECRETS):
        self.processes, self.env = processes, env
        port, grpc_port = free_port(), free_port()
        self.url, self.address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        self._flags = ("--port", port, "--grpc-port", grpc_port, *flags)
        self.start()

    def start(self):
        self.process = self.processes.tokenplane("serve", *self._flags, env=self.env)

    def simulated(self, name, *flags):
        arguments = ("--simulated", "--control-plane", self.address, "--name", name, *flags)
        return self.processes.tokenplane("engine", *arguments, env=self.env)

    async def has(self, *names):
        """Wait until it listens, and the named engines are attached."""
        await self.process.says("listening")

        async def attached():
            async with self.open("/api/v1/engines") as reply:
                return reply.ok and set(names) <= (await self.engines()).keys()

        await until(attached)

    @contextlib.asynccontextmanager
    async def open(self, path, body=None, secret=ADMIN_SECRET, headers=None):
        headers = {"authorization": f"Bearer {secret}"} | (headers or {})
        verb = "GET" if body is None else "POST"
        async with aiohttp.request(verb, self.url + path, json=body, headers=headers) as reply:
            yield reply

    async def text(self, path, body=None, **options):
        async with self.open(path, body, **options) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.text()

    async def rest(self, path, body=None, **options):
        return json.loads(await self.text(f"/api/v1/{path}", body, **options))

    async def engines(self):
        return {each["profile"]["name"]: each for each in (await self.rest("engines"))["engines"]}


def samples(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def chat(content="Hello", **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}
