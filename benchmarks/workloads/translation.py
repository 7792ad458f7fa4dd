"""CPU per token on Responses and Messages, beside chat."""

from collections.abc import Callable

from benchmarks.answers import Question
from benchmarks.load import Faults, Streams
from benchmarks.other_apis import AsMessage, AsResponse
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import STEP, Plan, compare
from benchmarks.shapes import Shape
from benchmarks.workloads import streams

_APIS: dict[str, Callable[[Question], Question]] = {
    "chat": lambda question: question,
    "Responses": AsResponse,
    "Messages": AsMessage,
}


async def run(plan: Plan, processes: Processes) -> Result:
    async def tokens(shape: Shape, restate: Callable[[Question], Question]) -> Sample:
        running = Streams(
            shape.port, streams.STREAMS, streams.TOKENS, streams.RAMP, restate=restate
        )
        await running.advance(streams.TOKENS // 5)
        sample = await streams.per_token(shape, running, streams.TOKENS * 3 // 5)
        return sample | {FAULTS: Faults(await running.replies).total}

    async def measure(shape: Shape) -> Sample:
        samples = {name: await tokens(shape, restate) for name, restate in _APIS.items()}
        costs = {f"{name} µs": sample["router µs"] for name, sample in samples.items()}
        return costs | {FAULTS: sum(sample[FAULTS] for sample in samples.values())}

    result = Result("CPU per token, by API")
    routers = plan.routers or ("upstream",)
    await compare(
        result, plan, processes, routers=routers, step=STEP, warm_up=measure, measure=measure
    )
    return result
