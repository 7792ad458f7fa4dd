"""What translating Responses and Messages costs, beside the same work as chat."""

from collections.abc import Callable

from benchmarks.agents import Agents
from benchmarks.answers import Question
from benchmarks.load import Faults, Streams, one_after_another
from benchmarks.other_apis import AsMessage, AsResponse
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import STEP, Plan, compare
from benchmarks.shapes import Shape
from benchmarks.workloads import requests, streams

_APIS: dict[str, Callable[[Question], Question]] = {
    "chat": lambda question: question,
    "Responses": AsResponse,
    "Messages": AsMessage,
}


async def run(plan: Plan, processes: Processes, per_token: bool) -> Result:
    async def tokens(shape: Shape, restate: Callable[[Question], Question]) -> Sample:
        running = Streams(
            shape.port, streams.STREAMS, streams.TOKENS, streams.RAMP, restate=restate
        )
        await running.advance(streams.TOKENS // 5)
        sample = await streams.per_token(shape, running, streams.TOKENS * 3 // 5)
        return sample | {FAULTS: Faults(await running.replies).total}

    async def turns(shape: Shape, restate: Callable[[Question], Question]) -> Sample:
        crowd, cpu = Agents(requests.CLIENTS, requests.TOKENS, stream=True), shape.cpu()
        replies = await one_after_another(
            shape.port, requests.CLIENTS, requests.SECONDS, lambda: restate(crowd.next_turn())
        )
        return shape.cost(cpu, len(replies)) | {FAULTS: Faults(replies).total}

    async def measure(shape: Shape) -> Sample:
        samples = {
            name: await (tokens if per_token else turns)(shape, restate)
            for name, restate in _APIS.items()
        }
        costs = {f"{name} µs": sample["router µs"] for name, sample in samples.items()}
        return costs | {FAULTS: sum(sample[FAULTS] for sample in samples.values())}

    result = Result(f"CPU per {'token' if per_token else 'streamed turn of an agent'}, by API")
    routers, step = plan.routers or ("upstream",), STEP if per_token else 0
    await compare(
        result, plan, processes, routers=routers, step=step, warm_up=measure, measure=measure
    )
    return result
