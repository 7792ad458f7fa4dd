"""The simulator's engines behind OpenAI's completions route, with time running faster.

They tell nothing of their KV memory's size or their speed. An answer is its first token, and the
rest at its end. As real engines do, they drop a request whose client has left.

Usage: python -m benchmarks.routing.http_engines COMPRESSION none|cached_tokens PORT...
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import msgspec
import uvloop
from aiohttp import web
from xxhash import xxh3_64_intdigest

from benchmarks.processes import HOST
from control_plane.simulator.clock import VirtualClock
from control_plane.simulator.engine import MODEL, VirtualEngine, Work
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest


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
        self._settings = settings
        self._clock = clock
        self._engine = VirtualEngine(settings, settings.prefill_rate[0], clock.virtual, self)
        self._texts: dict[Work, asyncio.Queue[str]] = {}
        self._requests = self._blocks_found = self._blocks_asked = 0

    async def listen(self, port: int) -> None:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get("/benchmark/blocks", self._blocks)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, HOST, port, backlog=1024).start()

    def computed(self, work: Work) -> None:
        if texts := self._texts.get(work):
            texts.put_nowait("first")

    def ended(self, work: Work) -> None:
        if texts := self._texts.pop(work, None):
            texts.put_nowait(" and the rest")

    def evicted(self, blocks: Sequence[int]) -> None:
        pass

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})

    async def _blocks(self, _: web.Request) -> web.Response:
        return web.json_response({"found": self._blocks_found, "asked": self._blocks_asked})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        id = self._requests = self._requests + 1
        work = Work(self._read(body["prompt"].encode(), body["max_tokens"]))
        texts = self._texts[work] = asyncio.Queue()
        self._clock.catch_up()
        self._engine.submit(work)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        try:
            await response.prepare(request)
            await response.write(_event(id, choices=[{"index": 0, "text": await texts.get()}]))
            # A request that was sent again may find its own first try, so it does not count.
            if body.get("user") != "again":
                self._blocks_found += work.blocks_found
                self._blocks_asked += len(work.request.blocks)
            ending = _event(id, choices=[{"index": 0, "text": await texts.get()}])
        finally:
            if self._texts.pop(work, None):
                self._engine.cancel(work)
        ending += _event(id, choices=[{"index": 0, "text": "", "finish_reason": "length"}])
        ending += _event(id, choices=[], usage=self._usage(work))
        await response.write_eof(ending + b"data: [DONE]\n\n")
        return response

    def _read(self, prompt: bytes, output_tokens: int) -> TracedRequest:
        """Four bytes are a token, and a block is named by a chained hash of its text."""
        size = 4 * self._settings.block_tokens
        texts = (prompt[at : at + size] for at in range(0, len(prompt), size))
        chain = accumulate(texts, lambda last, text: xxh3_64_intdigest(text, last), initial=0)
        return TracedRequest(0, max(len(prompt) // 4, 1), output_tokens, tuple(chain)[1:])

    def _usage(self, work: Work) -> dict[str, Any]:
        request = work.request
        counts: dict[str, Any] = {
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": request.output_tokens,
            "total_tokens": request.prompt_tokens + request.output_tokens,
        }
        if self._settings.cache_reports != "none":
            counts["prompt_tokens_details"] = {"cached_tokens": work.cached_tokens}
        return counts


def _event(id: int, **fields: Any) -> bytes:
    chunk = {"id": f"cmpl-{id}", "object": "text_completion", "created": 0, "model": MODEL}
    return b"data: " + msgspec.json.encode(chunk | fields) + b"\n\n"


async def serve(compression: str, cache_reports: str, *ports: str) -> None:
    settings = msgspec.convert({"cache_reports": cache_reports}, SimulateSettings)
    clock = FastClock(float(compression))
    for port in ports:
        await HttpEngine(settings, clock).listen(int(port))
    await clock.run()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
