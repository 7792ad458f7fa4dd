"""What the live benchmarks share: HTTP engines, and routers in front of them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import aiohttp

from benchmarks import peers
from benchmarks.processes import HOST, Process, Processes, free_port
from benchmarks.routing.workloads import ENGINES, SPEED, sped_up
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest, read_trace

#: The engines do not report their KV memory, so the sidecars get it as a flag.
KV_MEMORY_FLAG = f"--kv-memory-tokens={SimulateSettings().cache_tokens}"


def arguments(
    description: str | None, requests: int, compression: float = 8
) -> tuple[list[TracedRequest], float]:
    """The requests to play and the time compression, from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--requests", type=int, default=requests, help="play only the first ones")
    parser.add_argument(
        "--compression", type=float, default=compression, help="how fast all time runs"
    )
    given = parser.parse_args()
    trace = read_trace(given.trace)
    played = sped_up(trace[: given.requests], SPEED)
    print(
        f"The first {len(played):,} of {len(trace):,} requests, with time compressed "
        f"{given.compression:g} times. Times are scaled back."
    )
    return played, given.compression


async def start_engines(
    processes: Processes, compression: float, cache_reports: str, count: int = ENGINES
) -> list[str]:
    """Start a fleet with empty caches, and give its URLs."""
    ports: set[int] = set()
    while len(ports) < count:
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


async def start_router(processes: Processes, name: str, engines: list[str], *flags: str) -> int:
    """A peer or `serve --upstream`, ready for requests. Gives its port."""
    port = free_port()
    if name in peers.RUST_ROUTERS:
        await peers.start_peer(processes, name, port, engines)
    else:
        upstreams = [f"--upstream={url}" for url in engines]
        serve = await start_serve(processes, port, free_port(), *upstreams, KV_MEMORY_FLAG, *flags)
        await until_attached(serve, port, len(engines))
    return port


async def until_attached(router: Process, port: int, count: int = ENGINES) -> None:
    async def has_all() -> bool:
        async with aiohttp.request("GET", f"http://{HOST}:{port}/registered_number") as reply:
            return reply.ok and (await reply.json())["mixed"] == count

    await router.until(has_all)


async def hit_rate(engines: Sequence[str]) -> float:
    """The share of prompt blocks that the engines found in their caches."""
    found = asked = 0
    for url in engines:
        async with aiohttp.request("GET", f"{url}/benchmark/blocks") as reply:
            blocks = await reply.json()
        found, asked = found + blocks["found"], asked + blocks["asked"]
    return found / asked
