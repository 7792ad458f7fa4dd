"""An HTTP engine that, as vLLM does, runs so many requests at once and queues the rest in order.

python -m benchmarks.overload.engine PORT

It has vLLM's gauges, does not say its capacity, and drops a request whose client has left.
"""

import asyncio
import re
import sys

import msgspec
import uvloop
from aiohttp import web

from benchmarks.answers import MODEL
from benchmarks.http_engine import Chat, completion, writes
from benchmarks.processes import HOST

SLOTS = 8
#: Seconds for a token.
STEP = 0.25


class Engine:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(SLOTS)
        self._open = 0

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/chat/completions":
            self._open += 1
            try:
                return await self._answer(request)
            finally:
                self._open -= 1
        if request.path == "/metrics":
            running, name = min(self._open, SLOTS), "vllm:num_requests"
            return web.Response(
                text=f"{name}_running {running}\n{name}_waiting {self._open - running}\n"
            )
        card = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 100_000}
        known = request.path in ("/health", "/v1/models")
        return web.json_response({"object": "list", "data": [card]}, status=200 if known else 404)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        chat = msgspec.json.decode(await request.read(), type=Chat)
        if not chat.stream:
            async with self._slots:
                await asyncio.sleep(chat.length * STEP)
            body = msgspec.json.encode(completion(chat))
            return web.Response(body=body, content_type="application/json")
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        async with self._slots:
            for chunks in writes(chat):
                await asyncio.sleep(STEP)
                await stream.write(b"".join(re.findall(rb"data: .*\n\n", chunks)))
        return stream


async def run(port: int) -> None:
    runner = web.ServerRunner(
        web.Server(Engine().serve, handler_cancellation=True, access_log=None)
    )
    await runner.setup()
    await web.TCPSite(runner, HOST, port, backlog=4096).start()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(run(int(sys.argv[1])))
