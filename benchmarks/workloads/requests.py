"""CPU per plain request, with 64 clients that each ask again as soon as they have an answer."""

import time

from benchmarks.answers import Question
from benchmarks.load import Faults, one_after_another
from benchmarks.peers import PEERS
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, compare
from benchmarks.shapes import OURS, Shape

CLIENTS = 64
TOKENS = 16
SECONDS = 1.5


async def run(plan: Plan, processes: Processes, kilobytes: int) -> Result:
    def question() -> Question:
        return Question.distinct(TOKENS, stream=False, size=1000 * kilobytes)

    async def measure(shape: Shape) -> Sample:
        began, cpu = time.perf_counter(), shape.cpu()
        replies = await one_after_another(shape.port, CLIENTS, SECONDS, question)
        rate = len(replies) / (time.perf_counter() - began)
        return shape.cost(cpu, len(replies)) | {"requests/s": rate, FAULTS: Faults(replies).total}

    result = Result(f"CPU per plain request: {CLIENTS} clients, {kilobytes} KB prompts")
    await compare(
        result,
        plan,
        processes,
        routers=plan.routers or (*OURS, *PEERS),
        step=0,
        warm_up=lambda shape: one_after_another(shape.port, CLIENTS, 0.5, question),
        measure=measure,
    )
    result.target(
        f"CPU per {kilobytes} KB request: router / the better Rust router",
        result.figure("attach", "router µs"),
        limit=2,
        of=result.best_rust("router µs"),
    )
    return result
