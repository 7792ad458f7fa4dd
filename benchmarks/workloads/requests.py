"""CPU per request, with 64 clients that each ask again as soon as they have an answer."""

import time
from collections.abc import Callable, Sequence

from benchmarks.agents import Agents
from benchmarks.answers import Question
from benchmarks.load import Faults, one_after_another
from benchmarks.peers import PEERS
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, compare
from benchmarks.shapes import OURS, WITH_RUST, Shape

CLIENTS = 64
TOKENS = 16
SECONDS = 1.5


async def one_message(plan: Plan, processes: Processes, kilobytes: int) -> Result:
    def question() -> Question:
        return Question.distinct(TOKENS, stream=False, size=1000 * kilobytes)

    what = f"CPU per unary {kilobytes} KB request"
    return await _run(plan, processes, what, (*OURS, *PEERS), lambda: question)


async def agents(plan: Plan, processes: Processes, turns: bool, stream: bool = False) -> Result:
    """With `turns`, each request repeats an earlier one and adds a turn. Otherwise all is new."""

    def questions() -> Callable[[], Question]:
        crowd = Agents(CLIENTS, TOKENS, stream)
        return crowd.next_turn if turns else crowd.newcomer

    what = f"CPU per agent's {'streamed' if stream else 'unary'} request"
    what += " that adds a turn" if turns else " that is all new"
    return await _run(plan, processes, what, WITH_RUST, questions)


async def _run(
    plan: Plan,
    processes: Processes,
    what: str,
    routers: Sequence[str],
    questions: Callable[[], Callable[[], Question]],
) -> Result:
    # Each router has a source of its own, so that it sees every turn of its conversations.
    sources: dict[int, Callable[[], Question]] = {}

    async def warm_up(shape: Shape) -> None:
        sources[shape.port] = questions()
        await one_after_another(shape.port, CLIENTS, 0.5, sources[shape.port])

    async def measure(shape: Shape) -> Sample:
        began, cpu = time.perf_counter(), shape.cpu()
        replies = await one_after_another(shape.port, CLIENTS, SECONDS, sources[shape.port])
        rate = len(replies) / (time.perf_counter() - began)
        return shape.cost(cpu, len(replies)) | {"requests/s": rate, FAULTS: Faults(replies).total}

    result = Result(f"{what}: {CLIENTS} clients")
    await compare(
        result,
        plan,
        processes,
        routers=plan.routers or routers,
        step=0,
        warm_up=warm_up,
        measure=measure,
    )
    return result
