"""CPU per token, with 512 streams at 50 tokens a second each."""

import time
from functools import partial

from benchmarks.answers import Part
from benchmarks.load import Faults, Streams
from benchmarks.peers import PEERS
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import STEP, Plan, compare
from benchmarks.shapes import OURS, WITH_RUST, Shape

STREAMS = 512
TOKENS = 200
RAMP = 0.5


async def per_token(shape: Shape, streams: Streams, tokens_each: int) -> Sample:
    """Measure from now until the streams have advanced by `tokens_each`."""
    began, earlier, cpu = time.perf_counter(), streams.progress.tokens, shape.cpu()
    await streams.advance(tokens_each)
    arrived = streams.progress.tokens - earlier
    return shape.cost(cpu, arrived) | {"tokens/s": arrived / (time.perf_counter() - began)}


async def measure(shape: Shape, part: Part) -> Sample:
    """The window is the middle three fifths of the tokens, clear of starts and endings."""
    streams = Streams(shape.port, STREAMS, TOKENS, RAMP, part=part)
    await streams.advance(TOKENS // 5)
    sample = await per_token(shape, streams, TOKENS * 3 // 5)
    return sample | {FAULTS: Faults(await streams.replies).total}


async def run(
    plan: Plan, processes: Processes, part: Part = "text", dialect: str = "vllm"
) -> Result:
    what = f"CPU per token of {part} from {dialect}"
    every_shape = (part, dialect) == ("text", "vllm")
    result = Result(f"{what}: {STREAMS} streams, {STREAMS / STEP:,.0f} tokens/s offered")
    await compare(
        result,
        plan,
        processes,
        routers=plan.routers or ((*OURS, *PEERS) if every_shape else WITH_RUST),
        step=STEP,
        warm_up=lambda shape: Streams(shape.port, STREAMS, 10, RAMP, part=part).replies,
        measure=partial(measure, part=part),
        dialect=dialect,
    )
    return result
