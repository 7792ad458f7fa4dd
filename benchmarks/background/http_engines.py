"""The engine model behind the routes of vLLM that a router uses. It states no capacity.

Usage: python -m benchmarks.background.http_engines flat|slowing COMPRESSION PORT...
"""

import asyncio
import sys
from array import array
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from benchmarks.background.engine import MODEL, TOKEN, Speeds, SteppingEngine, Work
from benchmarks.background.workload import FLAT, SLOWING
from benchmarks.processes import HOST
from benchmarks.routing.http_engines import FastClock

SPEEDS = {"flat": FLAT, "slowing": SLOWING}


def _ids(text: bytes) -> list[int]:
    return array("i", text[: len(text) // 4 * 4]).tolist()


class HttpEngine:
    def __init__(self, speeds: Speeds, clock: FastClock) -> None:
        self._clock, self._engine = clock, SteppingEngine(speeds, clock.virtual)

    async def listen(self, port: int) -> None:
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/benchmark/counts", self._counts)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/completions", self._complete)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, HOST, port, backlog=1024).start()

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({})

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 32_768}
        return web.json_response({"object": "list", "data": [model]})

    async def _metrics(self, _: web.Request) -> web.Response:
        engine = self._engine
        return web.Response(
            text=f'vllm:num_requests_running{{engine="0"}} {engine.gauges[0]}\n'
            f'vllm:num_requests_waiting{{engine="0"}} {engine.gauges[1]}\n'
            f'vllm:kv_cache_usage_perc{{engine="0"}} {engine.kv_usage}\n'
            f'vllm:cache_config_info{{kv_cache_size_tokens="{engine.speeds.cache_tokens}"}} 1\n'
        )

    async def _counts(self, _: web.Request) -> web.Response:
        engine = self._engine
        slots = [engine.slot_seconds[False], engine.slot_seconds[True]]
        return web.json_response({"slots": slots, "generated": list(engine.generated.items())})

    async def _tokenize(self, request: web.Request) -> web.Response:
        text = (await request.json()).get("prompt", "")
        return web.json_response({"tokens": _ids(text.encode())})

    async def _detokenize(self, request: web.Request) -> web.Response:
        ids = (await request.json())["tokens"]
        return web.json_response({"prompt": array("i", ids).tobytes().decode()})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        prompt = body["prompt"]
        prompt = prompt.encode() if type(prompt) is str else array("i", prompt).tobytes()
        tokens: asyncio.Queue[bool] = asyncio.Queue()
        work = Work(prompt, body["max_tokens"], tokens.put_nowait)
        self._clock.catch_up()
        self._engine.submit(work)
        try:
            if body.get("stream"):
                return await self._stream(request, work, tokens, body.get("return_token_ids"))
            while not await tokens.get():
                pass
            choice = {"index": 0, "text": TOKEN * work.generated, "finish_reason": "length"}
            return web.json_response(_reply([choice], usage=_usage(work)))
        finally:
            self._engine.cancel(work)

    async def _stream(
        self, request: web.Request, work: Work, tokens: asyncio.Queue[bool], has_ids: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        choice: dict[str, Any] = {"index": 0, "text": TOKEN, "finish_reason": None}
        if has_ids:
            choice["token_ids"] = _ids(TOKEN.encode())
        event = _event([choice])
        while not await tokens.get():
            await response.write(event)
        ending = _event([choice | {"finish_reason": "length"}]) + _event([], usage=_usage(work))
        await response.write_eof(ending + b"data: [DONE]\n\n")
        return response


def _usage(work: Work) -> dict[str, Any]:
    return {
        "prompt_tokens": work.prompt_tokens,
        "completion_tokens": work.generated,
        "total_tokens": work.prompt_tokens + work.generated,
        "prompt_tokens_details": {"cached_tokens": work.cached_tokens},
    }


def _reply(choices: list[Any], **fields: Any) -> dict[str, Any]:
    head = {"id": "cmpl-1", "object": "text_completion", "created": 0, "model": MODEL}
    return head | {"choices": choices} | fields


def _event(choices: list[Any], **fields: Any) -> bytes:
    return b"data: " + msgspec.json.encode(_reply(choices, **fields)) + b"\n\n"


async def serve(speeds: str, compression: str, *ports: str) -> None:
    clock = FastClock(float(compression))
    for port in ports:
        await HttpEngine(SPEEDS[speeds], clock).listen(int(port))
    await clock.run()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
