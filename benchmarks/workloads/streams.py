"""CPU per token, with 512 streams at 50 tokens a second each."""

import time

from benchmarks.load import Faults, Streams
from benchmarks.peers import PEERS
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import STEP, Plan, compare
from benchmarks.shapes import OURS, Shape

STREAMS = 512
TOKENS = 200
RAMP = 0.5


async def per_token(shape: Shape, streams: Streams, tokens_each: int) -> Sample:
    """Measure from now until the streams have advanced by `tokens_each`."""
    began, earlier, cpu = time.perf_counter(), streams.progress.tokens, shape.cpu()
    await streams.advance(tokens_each)
    arrived = streams.progress.tokens - earlier
    return shape.cost(cpu, arrived) | {"tokens/s": arrived / (time.perf_counter() - began)}


async def measure(shape: Shape) -> Sample:
    """The window is the middle three fifths of the tokens, clear of starts and endings."""
    streams = Streams(shape.port, STREAMS, TOKENS, RAMP)
    await streams.advance(TOKENS // 5)
    sample = await per_token(shape, streams, TOKENS * 3 // 5)
    return sample | {FAULTS: Faults(await streams.replies).total}


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result(f"CPU per token: {STREAMS} streams, {STREAMS / STEP:,.0f} tokens/s offered")
    await compare(
        result,
        plan,
        processes,
        routers=plan.routers or (*OURS, *PEERS),
        step=STEP,
        warm_up=lambda shape: Streams(shape.port, STREAMS, 10, RAMP).replies,
        measure=measure,
    )
    result.target(
        "CPU per token: router / the better Rust router",
        result.figure("attach", "router µs"),
        limit=0.8,
        of=result.best_rust("router µs"),
    )
    result.target(
        "CPU per token: router and sidecar / the httpx relay",
        result.figure("attach", "together µs"),
        limit=0.5,
        of=result.figure("httpx", "router µs"),
    )
    return result
