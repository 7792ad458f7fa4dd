"""Plays the simulator's traffic against routers, over real sockets and with time running faster."""

import asyncio
import time
from collections.abc import Callable, Sequence

import aiohttp
import msgspec

from benchmarks.processes import HOST, BenchmarkError
from control_plane.simulator.engine import MODEL
from control_plane.simulator.report import Samples
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import Traffic
from data_plane.runtime.clock import Timer

_TRIES = 20


class Player:
    """Requests go to the routers in turn. It is also the traffic's clock."""

    def __init__(self, ports: Sequence[int], compression: float) -> None:
        self._ports = ports
        self._compression = compression
        self._began = 0.0
        self._sent = 0
        #: Counted from when a request was due, so lateness is part of them.
        self.samples = Samples()
        #: For each request, the uncompressed seconds by which it was sent late.
        self.lateness: list[float] = []
        #: Requests that a router dropped, and that went to the next one.
        self.repeated = 0

    def now(self) -> float:
        return (time.monotonic() - self._began) * self._compression

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(max(delay, 0) / self._compression, callback)

    async def play(self, traffic: Traffic) -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
        self._began, all_sent = time.monotonic(), asyncio.Event()

        def ask(request: TracedRequest, on_end: Callable[[], object]) -> None:
            group.create_task(self._ask(session, request, self._sent, on_end))
            self._sent += 1
            if self._sent == traffic.requests:
                all_sent.set()

        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            asyncio.TaskGroup() as group,
        ):
            traffic.begin(self, ask)
            await all_sent.wait()

    async def _ask(
        self,
        session: aiohttp.ClientSession,
        request: TracedRequest,
        turn: int,
        on_end: Callable[[], object],
    ) -> None:
        due = self.now() if request.conversation else request.arrival
        fields = {
            "model": MODEL,
            "prompt": request.prompt(SimulateSettings().block_tokens),
            "max_tokens": request.output_tokens,
            "stream": True,
        }
        self.lateness.append(max(self.now() - due, 0))
        first_tokens: list[float] = []
        for tried in range(_TRIES):
            port = self._ports[(turn + tried) % len(self._ports)]
            body = msgspec.json.encode(fields | {"user": "again"} if tried else fields)
            try:
                await self._stream(session, port, body, first_tokens)
            except aiohttp.ClientError:
                continue
            self.repeated += bool(tried)
            self.samples.add(due, first_tokens[0], self.now(), request.output_tokens)
            on_end()
            return
        raise BenchmarkError(f"no router answered a request in {_TRIES} tries")

    async def _stream(
        self, session: aiohttp.ClientSession, port: int, body: bytes, first_tokens: list[float]
    ) -> None:
        """Read an answer to its end, and note when its first token came."""
        url, headers = f"http://{HOST}:{port}/v1/completions", {"content-type": "application/json"}
        answer = b""
        async with session.post(url, data=body, headers=headers) as reply:
            async for data in reply.content.iter_any():
                had_begun, answer = b'"first"' in answer, answer + data
                if not had_begun and b'"first"' in answer:
                    first_tokens.append(self.now())
        if b'"first"' not in answer or b"the rest" not in answer:
            raise BenchmarkError(f"an answer is incomplete: {reply.status} {answer[-300:]!r}")
