"""The time to first token (TTFT) that a router adds, for one client and an instant engine."""

import statistics

from benchmarks.answers import Question
from benchmarks.load import Faults, one_after_another
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, compare
from benchmarks.shapes import SHAPES, Shape

# Lets the work that follows one answer end before the next question is timed.
PAUSE = 0.002


async def measure(shape: Shape, seconds: float = 1.0) -> Sample:
    replies = await one_after_another(
        shape.port, 1, seconds, lambda: Question.distinct(1, stream=True), PAUSE
    )
    waits = [1e6 * (reply.first_token - reply.sent) for reply in replies if reply.first_token]
    return ({"p50 µs": statistics.median(waits)} if waits else {}) | {FAULTS: Faults(replies).total}


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result("Time to first token: one client")
    await compare(
        result,
        plan,
        processes,
        routers=list(dict.fromkeys(("direct", *(plan.routers or SHAPES)))),
        step=0,
        warm_up=lambda shape: measure(shape, seconds=0.3),
        measure=measure,
    )
    # An SDK engine cannot be asked without a router, so it too is compared with the HTTP engine.
    for samples in result.rounds.values():
        for sample, direct in zip(samples, result.values("direct", "p50 µs"), strict=True):
            if "p50 µs" in sample:
                sample["added µs"] = sample["p50 µs"] - direct
    return result
