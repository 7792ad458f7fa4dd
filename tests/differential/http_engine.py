"""An HTTP engine with vLLM's gauges: python -m tests.differential.http_engine PORT SLOTS

It queues what exceeds its slots. A token takes 20 ms. The prefill of a prompt with "image" pauses
all other requests for 3 s. On SIGTERM it stops listening, and exits 1.5 s later.
"""

import asyncio
import json
import os
import signal
import sys

from aiohttp import web

STEP, IMAGE_SECONDS, GRACE = 0.02, 3, 1.5


class Engine:
    def __init__(self, slots):
        self.slots, self.gpu = asyncio.Semaphore(slots), asyncio.Lock()
        self.open = self.running = 0

    async def serve(self, request):
        if request.path == "/v1/chat/completions":
            self.open += 1
            try:
                return await self.answer(request, await request.json())
            finally:
                self.open -= 1
        if request.path == "/metrics":
            name, waiting = "vllm:num_requests", self.open - self.running
            return web.Response(text=f"{name}_running {self.running}\n{name}_waiting {waiting}\n")
        card = {"id": "m", "object": "model", "owned_by": "vllm", "max_model_len": 100_000}
        is_known = request.path in ("/health", "/v1/models")
        return web.json_response({"data": [card]}, status=200 if is_known else 404)

    async def answer(self, request, body):
        if not body.get("stream"):
            text = "".join([word async for word in self.generate(body)])
            message = {"role": "assistant", "content": text}
            return web.json_response(reply_with(message=message, finish_reason="length"))
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        async for word in self.generate(body):
            await stream.write(event(delta={"content": word}))
        await stream.write(event(delta={}, finish_reason="length") + b"data: [DONE]\n\n")
        return stream

    async def generate(self, body):
        async with self.slots:
            self.running += 1
            try:
                if "image" in str(body["messages"]):
                    async with self.gpu:
                        await asyncio.sleep(IMAGE_SECONDS)
                for number in range(body["max_tokens"]):
                    async with self.gpu:
                        pass
                    await asyncio.sleep(STEP)
                    yield f"{number} "
            finally:
                self.running -= 1


def reply_with(**choice):
    return {"id": "x", "model": "m", "choices": [{"index": 0, **choice}]}


def event(**choice):
    return b"data: %s\n\n" % json.dumps(reply_with(**choice)).encode()


async def main(port, slots):
    server, loop = web.Server(Engine(slots).serve), asyncio.get_running_loop()
    listener = await loop.create_server(server, "127.0.0.1", port, backlog=1024)

    def stop():
        listener.close()
        server.pre_shutdown()  # Closes the idle connections.
        loop.call_later(GRACE, os._exit, 0)

    loop.add_signal_handler(signal.SIGTERM, stop)
    print("listening", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2])))
