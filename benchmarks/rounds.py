"""Interleaved rounds: whatever disturbs the machine for a while disturbs every router alike."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from benchmarks.processes import Processes
from benchmarks.results import Result, Sample, number
from benchmarks.shapes import Cores, Shape, Stage

#: Seconds between two tokens of a stream, unless a workload says otherwise.
STEP = 0.02


@dataclass(frozen=True)
class Plan:
    """What the command line asked for."""

    cores: Cores
    rounds: int
    #: Empty leaves the choice to each workload.
    routers: Sequence[str]
    soak_minutes: float


def record(result: Result, row: str, sample: Sample) -> None:
    """Add a sample, and show it as progress."""
    result.add(row, sample)
    figures = ", ".join(f"{column} {number(value)}" for column, value in sample.items())
    print(f"  {row}: {figures}", file=sys.stderr)


async def compare(
    result: Result,
    plan: Plan,
    processes: Processes,
    *,
    routers: Sequence[str],
    step: float,
    warm_up: Callable[[Shape], Awaitable[object]],
    measure: Callable[[Shape], Awaitable[Sample]],
    dialect: str = "vllm",
) -> None:
    """Start all routers, warm each up, then measure one at a time, round after round."""
    stage = Stage(processes, plan.cores, step, dialect)
    shapes = {name: await stage.start(name) for name in routers}
    for shape in shapes.values():
        await warm_up(shape)
    for _ in range(plan.rounds):
        for name, shape in shapes.items():
            record(result, name, await measure(shape))
