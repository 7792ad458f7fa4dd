"""How long running streams stall while a 30 MB request passes."""

import time

from benchmarks.answers import Question
from benchmarks.load import Faults, Streams, crowd
from benchmarks.peers import RUST_ROUTERS
from benchmarks.processes import BenchmarkError, Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import STEP, Plan, compare
from benchmarks.shapes import OURS, Shape

MEGABYTES = 30
STREAMS = 64
ROUTERS = (*OURS, *RUST_ROUTERS, "direct")


async def measure(shape: Shape, tokens: int = 75) -> Sample:
    question = Question.distinct(1, stream=False, size=MEGABYTES * 10**6)
    streams = Streams(shape.port, STREAMS, tokens, ramp=0)
    await streams.advance(10)
    [large] = await crowd(shape.port, 1, lambda client: client.ask(question))
    took, outlasted = time.perf_counter() - large.sent, streams.progress.flowing == STREAMS
    replies = await streams.replies
    faults = Faults([large, *replies]).total
    if not (outlasted or faults):  # The streams may have missed the longest stall.
        if tokens > 1000:
            raise BenchmarkError(f"the {MEGABYTES} MB request outlasts the streams beside it")
        return await measure(shape, tokens * 3)
    gap = max(reply.max_itl for reply in replies)
    return {"longest gap, steps": gap / STEP, "the request, ms": 1000 * took, FAULTS: faults}


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result(f"A {MEGABYTES} MB request beside {STREAMS} streams")
    await compare(
        result,
        plan,
        processes,
        routers=plan.routers or ROUTERS,
        step=STEP,
        warm_up=lambda shape: Streams(shape.port, STREAMS, 5, ramp=0).replies,
        measure=measure,
    )
    gaps = [gap for name in OURS if (gap := result.figure(name, "longest gap, steps"))]
    result.target(
        f"{MEGABYTES} MB request: longest stall in steps, in our worst shape",
        max(gaps, default=None),
        limit=10,
    )
    return result
