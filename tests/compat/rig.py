"""Processes of Tokenplane from other installations, which `make test-compat` makes in .build."""

import json
from pathlib import Path

import aiohttp

from tests.harness.processes import ROOT, free_port, missing
from tests.harness.waiting import until
from tests.sidecar.mocks.agent import WORDS
from tests.sidecar.rig import MESSAGES, Reply

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]


class Installation:
    def __init__(self, name, processes):
        self._processes, self._python = processes, ROOT / ".build" / name / "bin/python"
        if not (ROOT / ".build" / name / ".done").exists():
            missing(f".build/{name} is not installed; `make test-compat` installs it")

    def python(self, *arguments, env=None):
        # Not in the checkout, whose packages would be found first.
        return self._processes.start(self._python, *arguments, env=env, cwd=self._processes.folder)

    def tokenplane(self, *arguments):
        return self.python("-m", "tokenplane", *arguments)

    def serve(self, *flags, command="serve"):
        port, grpc_port = free_port(), free_port()
        process = self.tokenplane(command, "--port", port, "--grpc-port", grpc_port, *flags)
        process.url, process.address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        return process

    def facade(self, *control_planes):
        port, addresses = free_port(), [each.address for each in control_planes]
        process = self.tokenplane("facade", "--port", port, "--control-plane", *addresses)
        process.url = f"http://127.0.0.1:{port}"
        return process

    def sdk_engine(self, model, *control_planes):
        env = {"TOKENPLANE_CONTROL_PLANE": " ".join(each.address for each in control_planes)}
        script = Path(__file__).with_name("sdk_engine.py")
        return self.python(script, model, json.dumps(WORDS), env=env)


async def has_engines(process, count):
    async def enough():
        assert process.poll() is None, process.output
        try:
            async with aiohttp.request("GET", f"{process.url}/registered_number") as reply:
                return reply.ok and (await reply.json())["mixed"] == count
        except OSError:
            return False

    await until(enough, timeout=120)


async def ask(server, model, **fields):
    body = {"model": model, "messages": MESSAGES} | fields
    async with aiohttp.request("POST", f"{server.url}/v1/chat/completions", json=body) as reply:
        return Reply(reply.status, reply.headers, await reply.read())
