"""A real `serve` or `up` process with HTTP and CLI helpers, and engines that a test controls."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
from dataclasses import dataclass

import aiohttp
import psutil
from aiohttp import web

from data_plane.contract.failure import Failure
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.engine import Engine
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from tests.harness.processes import free_port
from tests.harness.waiting import PATIENCE, until
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST
from tokenplane.v1.profile_pb2 import Model, Profile

CHAT = "/v1/chat/completions"


@dataclass
class Reply:
    status: int
    headers: dict
    body: str

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def engine(self):
        return self.headers["x-tokenplane-engine"]

    @property
    def events(self):
        return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", self.body, re.MULTILINE)]

    @property
    def text(self):
        """The text of a stream, which must have completed without an error."""
        assert self.status == 200 and self.body.endswith("data: [DONE]\n\n"), self.body
        assert not any("error" in event for event in self.events), self.body
        deltas = [choice["delta"] for event in self.events for choice in event["choices"]]
        return "".join(delta.get("content") or "" for delta in deltas)


class Router:
    def __init__(self, processes):
        self.processes = processes
        self.port, self.grpc_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.grpc_port}"
        self.secret = ""
        self._hosts = {}

    async def start(self, command, *flags, env=None):
        ports = ("--port", self.port, "--grpc-port", self.grpc_port)
        self.process = self.processes.tokenplane(command, *ports, *flags, env=env)
        await self.process.says("Tokenplane is ")

    async def http(self, path, body=None, *, port=None, secret=None, begun=None):
        """Each call opens a connection. `begun` is set once the response headers arrive."""
        url = f"http://127.0.0.1:{port or self.port}{path}"
        secret = self.secret if secret is None else secret
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        method = "GET" if body is None else "POST"
        async with aiohttp.request(method, url, json=body, headers=headers) as reply:
            if begun:
                begun.set()
            return Reply(reply.status, reply.headers, await reply.text())

    async def chat(self, content="Hello", *, port=None, secret=None, begun=None, **fields):
        body = {"messages": [{"role": "user", "content": content}], "stream": True, **fields}
        return await self.http(CHAT, body, port=port, secret=secret, begun=begun)

    async def begin_chat(self, **options):
        """Wait until the answer has begun, and return a task for the whole reply."""
        begun = asyncio.Event()
        task = asyncio.create_task(self.chat(begun=begun, **options))
        await until(lambda: begun.is_set() or task.done())
        return task

    async def engines(self):
        listed = (await self.http("/api/v1/engines")).json.get("engines", [])
        return {engine["profile"]["name"]: engine for engine in listed}

    async def states(self):
        return {name: engine["state"] for name, engine in (await self.engines()).items()}

    async def has_ready(self, count):
        async def enough():
            return list((await self.states()).values()).count("ready") == count

        await until(enough)

    async def cli(self, command, *words, **options):
        """Run an operator's command against this router, and wait for it to exit."""
        line = [
            sys.executable,
            "-m",
            "tokenplane",
            *command.split(),
            "--control-plane",
            self.address,
        ]
        return await asyncio.to_thread(
            subprocess.run,
            [*line, *words],
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            **options,
        )

    async def add(self, name, engine=None, **link):
        """Attach an engine that runs in the test's own process."""
        engine = engine or SteeredEngine()
        settings = LinkSettings(control_plane=(self.address,), name=name, **link)
        host = EngineHost(engine, settings, process=ProcessSettings(timeout_graceful_shutdown=0))
        self._hosts[host] = asyncio.create_task(host.run())

        async def attached():
            return name in await self.engines()

        await until(attached)
        return engine

    async def close(self):
        for host in self._hosts:
            host.stop()
        await asyncio.gather(*self._hosts.values())

    def children(self, command=""):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if not command or command in child.cmdline():
                    found.append(child)
        return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


class SteeredEngine(Engine):
    """Generates the name of its weights as every token. It pauses while `flowing` is clear.

    The source "missing" is rejected without a change, and "broken" loads but cannot generate.
    """

    TOKENS = 8

    def __init__(self, model="m"):
        self.model = model
        self.weights = "old"
        self.loads = 0
        self.running = 0
        self.flowing, self.loadable = asyncio.Event(), asyncio.Event()
        self.flowing.set()
        self.loadable.set()

    async def describe(self):
        return Profile(models=[Model(name=self.model)], kind="steered")

    async def generate(self, attempt):
        if self.weights == "broken":
            raise RuntimeError("the weights hold NaN")
        self.running += 1
        try:
            for _ in range(self.TOKENS):
                await attempt.send(f"{self.weights} ")
                await self.flowing.wait()
                await asyncio.sleep(0.005)
            attempt.finish()
        finally:
            self.running -= 1

    async def update_weights(self, source):
        if source == "missing":
            raise Failure(REASON_INVALID_REQUEST, "there is no such folder")
        self.loads += 1
        await self.loadable.wait()
        self.weights = source


class HttpEngine:
    """A minimal OpenAI-compatible server. It fails its next `failures` requests."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.failures = 0
        self.requests = []
        self.flowing = asyncio.Event()
        self.flowing.set()
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._models)
        app.router.add_post(CHAT, self._chat)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self, socket_path=None):
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()
        if socket_path:
            await web.UnixSite(self.runner, socket_path).start()

    async def _models(self, request):
        return web.json_response({"object": "list", "data": [{"id": "m", "object": "model"}]})

    async def _chat(self, request):
        body = await request.json()
        self.requests.append((asyncio.get_running_loop().time(), request.headers, body))
        if self.failures:
            self.failures -= 1
            return web.json_response({"error": {"message": "out of order"}}, status=500)
        if not body.get("stream"):
            message = {"role": "assistant", "content": "one"}
            choice = {"index": 0, "message": message, "finish_reason": "length"}
            return web.json_response({"id": "c", "model": "m", "choices": [choice]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for text, reason in (("one ", None), ("two", "stop")):
            choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
            chunk = {"id": "c", "model": "m", "choices": [choice]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await self.flowing.wait()
        await response.write(b"data: [DONE]\n\n")
        return response
