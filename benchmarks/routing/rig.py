"""What the live benchmarks share: HTTP engines, and a trace played against routers."""

import argparse
import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import msgspec

from benchmarks.processes import HOST, BenchmarkError, Process, Processes, free_port
from benchmarks.routing.workloads import ENGINES, SPEED, sped_up
from control_plane.simulator.engine import MODEL
from control_plane.simulator.report import Samples
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest, read_trace

_TRIES = 20


def arguments(description: str | None, requests: int) -> tuple[list[TracedRequest], float]:
    """The requests to play and the time compression, from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--requests", type=int, default=requests, help="play only the first ones")
    parser.add_argument("--compression", type=float, default=8, help="how fast all time runs")
    given = parser.parse_args()
    trace = read_trace(given.trace)
    played = sped_up(trace[: given.requests], SPEED)
    print(
        f"The first {len(played):,} of {len(trace):,} requests, with time compressed "
        f"{given.compression:g} times. Times are scaled back."
    )
    return played, given.compression


async def start_engines(processes: Processes, compression: float, cache_reports: str) -> list[str]:
    """Start a fleet with empty caches, and give its URLs."""
    ports: set[int] = set()
    while len(ports) < ENGINES:
        ports.add(free_port())
    fleet = processes.python("benchmarks.routing.http_engines", compression, cache_reports, *ports)
    for port in ports:
        await fleet.listens(port)
    return [f"http://{HOST}:{port}" for port in ports]


async def start_serve(processes: Processes, port: int, grpc_port: int, *flags: str) -> Process:
    router = processes.tokenplane(
        "serve", "--port", port, "--grpc-port", grpc_port, "--log-level", "warning", *flags
    )
    await router.listens(port)
    return router


async def until_attached(router: Process, port: int) -> None:
    async def has_all() -> bool:
        async with aiohttp.request("GET", f"http://{HOST}:{port}/registered_number") as reply:
            return reply.ok and (await reply.json())["mixed"] == ENGINES

    await router.until(has_all)


async def hit_rate(engines: Sequence[str]) -> float:
    """The share of prompt blocks that the engines found in their caches."""
    found = asked = 0
    for url in engines:
        async with aiohttp.request("GET", f"{url}/benchmark/blocks") as reply:
            blocks = await reply.json()
        found, asked = found + blocks["found"], asked + blocks["asked"]
    return found / asked


class Player:
    """Sends each request at its time, to the routers in turn, whatever became of earlier ones."""

    def __init__(self, ports: Sequence[int], compression: float) -> None:
        self._ports = ports
        self._compression = compression
        self._began = 0.0
        #: Counted from when a request was due, so lateness is part of them.
        self.samples = Samples()
        #: For each request, the uncompressed seconds by which it was sent late.
        self.lateness: list[float] = []
        #: Requests that a router dropped, and that went to the next one.
        self.repeated = 0

    async def play(self, trace: Sequence[TracedRequest]) -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
        self._began = time.monotonic()
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            asyncio.TaskGroup() as group,
        ):
            for turn, request in enumerate(trace):
                if (early := request.arrival - self._now()) > 0:
                    await asyncio.sleep(early / self._compression)
                group.create_task(self._ask(session, request, turn))

    def _now(self) -> float:
        return (time.monotonic() - self._began) * self._compression

    async def _ask(self, session: aiohttp.ClientSession, request: TracedRequest, turn: int) -> None:
        fields = {
            "model": MODEL,
            "prompt": request.prompt(SimulateSettings().block_tokens),
            "max_tokens": request.output_tokens,
            "stream": True,
        }
        self.lateness.append(max(self._now() - request.arrival, 0))
        for tried in range(_TRIES):
            port = self._ports[(turn + tried) % len(self._ports)]
            body = msgspec.json.encode(fields | {"user": "again"} if tried else fields)
            try:
                first_token = await self._stream(session, port, body)
            except aiohttp.ClientError:
                continue
            self.repeated += bool(tried)
            self.samples.add(request.arrival, first_token, self._now(), request.output_tokens)
            return
        raise BenchmarkError(f"no router answered a request in {_TRIES} tries")

    async def _stream(self, session: aiohttp.ClientSession, port: int, body: bytes) -> float:
        """Read an answer to its end, and say when its first token came."""
        url, headers = f"http://{HOST}:{port}/v1/completions", {"content-type": "application/json"}
        first_token, answer = None, b""
        async with session.post(url, data=body, headers=headers) as reply:
            async for data in reply.content.iter_any():
                answer += data
                if first_token is None and b'"first"' in answer:
                    first_token = self._now()
        if first_token is None or b"the rest" not in answer:
            raise BenchmarkError(f"an answer is incomplete: {reply.status} {answer[-300:]!r}")
        return first_token
