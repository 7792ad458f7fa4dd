"""Memory per stream and CPU per token, with 10,000 slow streams against 1,000."""

import asyncio

from benchmarks.load import Streams
from benchmarks.processes import BenchmarkError, Processes, raise_open_files_limit
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, record
from benchmarks.shapes import Shape, Stage
from benchmarks.workloads.streams import per_token

FEW, MANY = 1_000, 10_000
SLOW_STEP = 1.0
TOKENS = 15
ARRIVALS_PER_SECOND = 2_500


async def measure(shape: Shape, count: int) -> Sample:
    await Streams(shape.port, 64, 1, ramp=0).replies
    at_rest = {name: process.rss() for name, process in shape.parts.items()}
    peak = dict(at_rest)
    streams = Streams(shape.port, count, TOKENS, count / ARRIVALS_PER_SECOND)
    sample = asyncio.create_task(per_token(shape, streams))
    open_at_once = 0
    while not sample.done():
        await asyncio.sleep(SLOW_STEP / 2)
        open_at_once = max(open_at_once, streams.progress.flowing)
        peak = {name: max(peak[name], process.rss()) for name, process in shape.parts.items()}
    each = {f"{name} KB": (peak[name] - at_rest[name]) / count / 1000 for name in peak}
    return sample.result() | each | {"open at once": open_at_once}


async def run(plan: Plan, processes: Processes) -> Result:
    if raise_open_files_limit() < MANY + 1000:
        raise BenchmarkError(f"raise the hard limit of open files to {MANY + 1000:,}")
    result = Result("Many streams, a token a second: CPU per token and memory per stream")
    for _ in range(plan.rounds):
        for name in plan.routers or ("attach",):
            for count in (FEW, MANY):
                # New processes each time: memory that an earlier round freed would hide the cost.
                with processes:
                    shape = await Stage(processes, plan.cores, SLOW_STEP).start(name)
                    record(result, f"{name}, {count:,}", await measure(shape, count))
    few, many = f"attach, {FEW:,}", f"attach, {MANY:,}"
    result.target(f"{MANY:,} streams: failed", result.figure(many, FAULTS), limit=0)
    result.target(f"{MANY:,} streams: KB each", result.figure(many, "router KB"), limit=40)
    result.target(
        f"{MANY:,} streams: CPU per token / that at {FEW:,}",
        result.figure(many, "router µs"),
        limit=1.5,
        of=result.figure(few, "router µs"),
    )
    return result
