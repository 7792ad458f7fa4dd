"""The simulator's engines behind OpenAI's completions route, with time running faster.

They tell nothing of their cache size or speed. An answer is its first token, and the rest at its
end. Usage: python -m benchmarks.routing.http_engines COMPRESSION none|cached_tokens PORT...
"""

import asyncio
import sys
import time
from itertools import accumulate
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from benchmarks.processes import HOST
from control_plane.simulator.clock import VirtualClock
from control_plane.simulator.engine import MODEL, VirtualEngine
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse
from tokenplane.v1.output_pb2 import Usage


class FastClock:
    """Keeps a virtual clock at a multiple of real time, so that late timers do not add up."""

    def __init__(self, compression: float) -> None:
        self.virtual = VirtualClock()
        self._compression = compression
        self._began = time.monotonic()

    def catch_up(self) -> None:
        due = (time.monotonic() - self._began) * self._compression
        self.virtual.advance(max(due - self.virtual.now(), 0))

    async def run(self) -> None:
        while True:
            self.catch_up()
            await asyncio.sleep(0.001)


class HttpEngine:
    def __init__(self, settings: SimulateSettings, clock: FastClock) -> None:
        self._block_tokens = settings.block_tokens
        self._clock = clock
        self._requests: list[TracedRequest] = []
        self._repeats: set[int] = set()
        self._outputs: dict[int, asyncio.Queue[str | Usage]] = {}
        rate = settings.prefill_rate[0]
        self._engine = VirtualEngine(settings, rate, self._requests, clock.virtual)
        self._engine.send = self._hand_out

    async def listen(self, port: int) -> None:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get("/benchmark/blocks", self._blocks)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, HOST, port, backlog=1024).start()

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})

    async def _blocks(self, _: web.Request) -> web.Response:
        """A request that was sent again may find its own first try, so it does not count."""
        counted = self._engine.blocks_found.keys() - self._repeats
        found = sum(self._engine.blocks_found[id] for id in counted)
        asked = sum(len(self._requests[id].blocks) for id in counted)
        return web.json_response({"found": found, "asked": asked})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        id = len(self._requests)
        self._requests.append(self._read(body["prompt"], body["max_tokens"]))
        if body.get("user") == "again":
            self._repeats.add(id)
        outputs = self._outputs[id] = asyncio.Queue()
        frame = AttachResponse()
        frame.starts.add(id=id).request.request_id = str(id)
        self._clock.catch_up()
        self._engine.receive(frame)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        while isinstance(item := await outputs.get(), str):
            await response.write(_event(id, choices=[{"index": 0, "text": item}]))
        ending = _event(id, choices=[{"index": 0, "text": "", "finish_reason": "length"}])
        ending += _event(id, choices=[], usage=_usage_json(item))
        await response.write_eof(ending + b"data: [DONE]\n\n")
        return response

    def _read(self, prompt: str, output_tokens: int) -> TracedRequest:
        """Four characters are a token, and a block is named by a chained hash of its text."""
        size = 4 * self._block_tokens
        texts = (prompt[at : at + size] for at in range(0, len(prompt), size))
        blocks = tuple(accumulate(texts, lambda chain, text: hash((chain, text)), initial=0))[1:]
        return TracedRequest(0, max(len(prompt) // 4, 1), output_tokens, blocks)

    def _hand_out(self, frame: AttachRequest) -> None:
        for id, text in zip(frame.step.ids, frame.step.texts, strict=True):
            self._outputs[id].put_nowait(text)
        for event in frame.step.events:
            self._outputs.pop(event.id).put_nowait(event.end.usage)


def _event(id: int, **fields: Any) -> bytes:
    chunk = {"id": f"cmpl-{id}", "object": "text_completion", "created": 0, "model": MODEL}
    return b"data: " + msgspec.json.encode(chunk | fields) + b"\n\n"


def _usage_json(usage: Usage) -> dict[str, Any]:
    counts: dict[str, Any] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    if usage.HasField("cached_tokens"):
        counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    return counts


async def serve(compression: str, cache_reports: str, *ports: str) -> None:
    settings = msgspec.convert({"cache_reports": cache_reports}, SimulateSettings)
    clock = FastClock(float(compression))
    for port in ports:
        await HttpEngine(settings, clock).listen(int(port))
    await clock.run()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
