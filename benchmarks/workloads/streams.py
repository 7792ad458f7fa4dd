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
RAMP = 0.3


async def per_token(shape: Shape, streams: Streams) -> Sample:
    """Measure while the middle three fifths of the tokens arrive, clear of starts and endings."""
    await streams.reach(0.2)
    began, earlier, cpu = time.perf_counter(), streams.progress.tokens, shape.cpu()
    await streams.reach(0.8)
    arrived = streams.progress.tokens - earlier
    sample = shape.cost(cpu, arrived) | {"tokens/s": arrived / (time.perf_counter() - began)}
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
        measure=lambda shape: per_token(shape, Streams(shape.port, STREAMS, TOKENS, RAMP)),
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
