"""Memory per stream and CPU per token, with 10,000 slow streams against 1,000."""

import asyncio

from benchmarks.load import Faults, Streams
from benchmarks.processes import BenchmarkError, Processes, raise_open_files_limit
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, record
from benchmarks.shapes import Shape, Stage
from benchmarks.workloads.streams import per_token

FEW, MANY = 1_000, 10_000
SLOW_STEP = 1.0
ARRIVALS_PER_SECOND = 700
#: Each stream gets a few spare tokens after the ramp, because its start may lag behind the ramp.
TOKENS, MEASURED_TOKENS = 10, 4


async def measure(shape: Shape, count: int, tokens: int) -> Sample:
    """Empty if the first streams ended too soon after the last began."""
    at_rest = {name: process.rss() for name, process in shape.parts.items()}
    streams = Streams(shape.port, count, tokens, count / ARRIVALS_PER_SECOND, SLOW_STEP)
    await streams.all_flowing()
    await asyncio.sleep(SLOW_STEP / 2)  # Steps come in bursts: begin between two.
    sample = await per_token(shape, streams, MEASURED_TOKENS)
    del sample["tokens/s"]  # Four bursts give no rate.
    for name, process in shape.parts.items():
        sample[f"{name} KB"] = (process.rss() - at_rest[name]) / count / 1000
    all_open = streams.progress.flowing == count
    if faults := Faults(await streams.replies).total:
        return {FAULTS: faults}
    return sample | {FAULTS: 0} if all_open else {}


async def measure_anew(plan: Plan, processes: Processes, name: str, count: int) -> Sample:
    """In new processes, since memory that earlier streams freed would hide the cost."""
    for tokens in (TOKENS, 6 * TOKENS):
        with processes:
            shape = await Stage(processes, plan.cores, SLOW_STEP).start(name)
            await Streams(shape.port, 64, 1, ramp=0).replies
            if sample := await measure(shape, count, tokens):
                return sample
    raise BenchmarkError(f"{name} is too slow to have {count:,} streams open at once")


async def run(plan: Plan, processes: Processes) -> Result:
    if raise_open_files_limit() < MANY + 1000:
        raise BenchmarkError(f"raise the hard limit of open files to {MANY + 1000:,}")
    result = Result("Many streams, a token a second: CPU per token and memory per stream")
    for _ in range(plan.rounds):
        for name in plan.routers or ("attach",):
            for count in (FEW, MANY):
                sample = await measure_anew(plan, processes, name, count)
                record(result, f"{name}, {count:,}", sample)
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
