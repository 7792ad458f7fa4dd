"""A mock of vLLM in a process of its own, which a test can stop or kill.

python -m tests.sidecar.mocks PORT

A prompt with "crash" ends the process. One with "slowly" waits for a POST to /go.
"""

import asyncio
import os
import sys

from aiohttp import web

from tests.sidecar.mocks.vllm import VllmMock


async def main():
    mock, go = VllmMock(), asyncio.Event()

    async def generate(request):
        body = await request.read()
        if b"crash" in body:
            os._exit(1)
        if b"slowly" in body:
            print("holding a request", flush=True)
            await go.wait()
        return await mock.generate(request)

    async def let_go(request):
        go.set()
        return web.json_response({})

    mock.port, mock.routes["/go"] = int(sys.argv[1]), let_go
    mock.on_generate(generate)
    await mock.start()
    print("listening", flush=True)
    await asyncio.Future()


asyncio.run(main())
