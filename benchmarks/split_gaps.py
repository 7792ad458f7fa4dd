"""Inter-token latency of running streams while long prompts arrive: disaggregated against mixed.

    python -m benchmarks.split_gaps

Both fleets are two embedded engines with the default model and a thread each. Streams run
throughout: first alone, then while long prompts that share no prefix arrive on a fixed schedule.
"""

import asyncio
import itertools
import random
import statistics
import time

import aiohttp
from rich.console import Console
from rich.table import Table

from benchmarks.processes import HOST, BenchmarkError, Processes, free_port

FLEETS = {"2 mixed": ("--engines", 2), "1 prefill, 1 decode": ("--prefill", 1, "--decode", 1)}
STREAMS = 4
QUIET_SECONDS = 8.0
PROMPTS = 8
PROMPT_TOKENS = 600
PROMPT_INTERVAL = 3.0
_LOADING_SECONDS = 600.0
_ORDINARY_TOKENS = range(1000, 40_000)


async def complete(session: aiohttp.ClientSession, arrivals: list[float], **body: object) -> None:
    """Stream a completion, and note when each token arrives."""
    # With logprobs every token is an event, also one that ends within a character.
    body |= {"stream": True, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b'data: {"error"'):
                raise BenchmarkError(line.decode())
            if b'"token_logprobs"' in line:
                arrivals.append(time.perf_counter())


async def first_token_time(session: aiohttp.ClientSession, number: int) -> float:
    await asyncio.sleep(number * PROMPT_INTERVAL)
    prompt = random.Random(number).choices(_ORDINARY_TOKENS, k=PROMPT_TOKENS)
    arrivals: list[float] = []
    sent = time.perf_counter()
    await complete(session, arrivals, prompt=prompt, max_tokens=1)
    return arrivals[0] - sent


def gap_cells(streams: list[list[float]], start: float, end: float) -> list[str]:
    """The mean, p50, p99 and longest of the gaps that ended between two times, in ms."""
    pairs = (pair for arrivals in streams for pair in itertools.pairwise(arrivals))
    gaps = [later - earlier for earlier, later in pairs if start <= later < end]
    percentiles = statistics.quantiles(gaps, n=100, method="inclusive")
    figures = statistics.mean(gaps), percentiles[49], percentiles[98], max(gaps)
    return [f"{seconds * 1000:.0f}" for seconds in figures]


async def measure(session: aiohttp.ClientSession) -> list[list[str]]:
    """The table's cells for the quiet phase and for the busy one."""
    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    async with asyncio.TaskGroup() as group:
        running = [
            group.create_task(complete(session, arrivals, prompt=f"Story {at}:", max_tokens=4000))
            for at, arrivals in enumerate(streams)
        ]
        while not all(streams):
            await asyncio.sleep(0.1)
        quiet = time.perf_counter()
        await asyncio.sleep(QUIET_SECONDS)
        busy = time.perf_counter()
        waits = await asyncio.gather(*(first_token_time(session, at) for at in range(PROMPTS)))
        end = time.perf_counter()
        for task in running:
            if not task.cancel():
                raise BenchmarkError("a stream ended before the last long prompt was answered")
    return [
        ["none", *gap_cells(streams, quiet, busy), ""],
        ["arriving", *gap_cells(streams, busy, end), f"{statistics.mean(waits):.2f}"],
    ]


async def run_fleet(flags: tuple[object, ...]) -> list[list[str]]:
    port = free_port()
    with Processes("split_gaps") as processes:
        ports = "--port", port, "--grpc-port", free_port()
        fleet = processes.tokenplane("up", *ports, "--threads", 1, *flags)

        async def ready() -> bool:
            return "is ready" in fleet.log.read_text()

        await fleet.until(ready, _LOADING_SECONDS)
        async with aiohttp.ClientSession(f"http://{HOST}:{port}") as session:
            return await measure(session)


async def main() -> None:
    gaps = ("Gap, ms: mean", "p50", "p99", "longest")
    table = Table("Fleet", "Long prompts", *gaps, "Their first token, s")
    for name, flags in FLEETS.items():
        for row in await run_fleet(flags):
            table.add_row(name, *row)
    Console().print(table)


if __name__ == "__main__":
    asyncio.run(main())
