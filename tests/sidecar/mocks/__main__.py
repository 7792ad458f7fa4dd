"""A mock of vLLM in a process of its own, which a test can stop or kill.

python -m tests.sidecar.mocks PORT

A prompt with "crash" ends the process. One with "slowly" waits for a POST to /go.
One with "blocks the scheduler" pauses all generation until SIGUSR1, and one with "blocks the
server" pauses every route too.
After SIGTERM it fails its health check, drains for two seconds and exits.
"""

import asyncio
import os
import signal
import sys

from aiohttp import web

from tests.sidecar.mocks.vllm import VllmMock


async def main():
    mock, go, stopping = VllmMock(context=10_000), asyncio.Event(), asyncio.Event()
    unblocked = asyncio.Event()
    unblocked.set()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    async def generate(request):
        body = await request.read()
        if b"crash" in body:
            os._exit(1)
        if b"blocks the" in body:
            print("encoding an image", flush=True)
            unblocked.clear()
            if b"blocks the server" in body:
                signal.sigwait([signal.SIGUSR1])
            else:
                await asyncio.to_thread(signal.sigwait, [signal.SIGUSR1])
            unblocked.set()
        await unblocked.wait()
        if b"slowly" in body:
            print("holding a request", flush=True)
            await go.wait()
        return await mock.generate(request)

    async def let_go(request):
        go.set()
        return web.json_response({})

    async def health(request):
        if mock.running:
            print("probed during a request", flush=True)
        return web.Response(status=503 if stopping.is_set() else 200)

    async def metrics(request):
        return web.Response(text="vllm:num_requests_waiting 0\n")

    mock.routes["/health"], mock.routes["/metrics"] = health, metrics
    mock.port, mock.routes["/go"] = int(sys.argv[1]), let_go
    mock.on_generate(generate)
    await mock.start()
    print("listening", flush=True)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await stopping.wait()
    await asyncio.sleep(2 if mock.running else 0)
    os._exit(0)


asyncio.run(main())
