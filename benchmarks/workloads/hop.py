"""The cost of a hop: all CPU of `serve --upstream`, over that of the better Rust router.

The Rust routers do not translate Responses or Messages, so those are compared with their chat.
"""

import statistics
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from benchmarks.agents import TURNS, Agents
from benchmarks.answers import Part, Question
from benchmarks.client import Client, Reply
from benchmarks.load import Faults, crowd
from benchmarks.other_apis import AsMessage, AsResponse, AsStoredResponse
from benchmarks.peers import RUST_ROUTERS
from benchmarks.processes import Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import STEP, Plan, record
from benchmarks.shapes import Shape, Stage
from benchmarks.workloads import first_token, requests, streams

OURS, COST = "upstream", "router µs"
#: The turns of a conversation of 1 MB.
LONG_TURNS = 333

Measure = Callable[[Shape], Awaitable[Sample]]
Restate = Callable[[Question], Question]


class Row(NamedTuple):
    name: str
    #: The highest ratio that meets the target.
    target: float
    #: Makes one router's measurement. Each router gets its own, to see every turn of its agents.
    measurement: Callable[[], Measure]
    #: If set, the Rust routers' cost is taken from the last row that has none.
    is_translated: bool = False


def tokens(part: Part) -> Measure:
    return partial(streams.measure, part=part)


def answers(question: Callable[[], Question], count: int, clients: int) -> Measure:
    """The questions are encoded ahead, so that the load's core keeps up with the router's."""

    async def measure(shape: Shape) -> Sample:
        questions = iter([question() for _ in range(count)])

        async def ask(client: Client) -> list[Reply]:
            return [await client.ask(each) for each in questions]

        cpu = shape.cpu()
        replies = await crowd(shape.port, clients, ask)
        return shape.cost(cpu, count) | {FAULTS: sum(Faults(each).total for each in replies)}

    return measure


def turns(restate: Restate, length: int, clients: int) -> Measure:
    """In a round, each agent makes 17 requests, one of which starts a new conversation."""
    agents = Agents(clients, requests.TOKENS, stream=True, turns=length)
    return answers(lambda: restate(agents.next_turn()), 17 * clients, clients)


def small(length: int, stream: bool) -> Measure:
    return answers(partial(Question.distinct, length, stream), 3000, requests.CLIENTS)


def added_wait(direct: Shape) -> Measure:
    async def measure(shape: Shape) -> Sample:
        through, without = await first_token.measure(shape), await first_token.measure(direct, 0.3)
        return through | {COST: through.get("p50 µs", 0) - without["p50 µs"]}

    return measure


def _turn_rows(size: str, length: int, clients: int) -> list[Row]:
    apis: list[tuple[str, Restate]] = [
        ("Responses", AsResponse),
        ("Responses, stored", AsStoredResponse),
        ("Messages", AsMessage),
    ]
    rows = [Row(f"A turn of {size}, on chat", 1.1, partial(turns, lambda x: x, length, clients))]
    return rows + [
        Row(f"A turn of {size}, on {api}", 1.5, partial(turns, restate, length, clients), True)
        for api, restate in apis
    ]


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result("The cost of a hop", subject="work")
    parts: dict[str, Part] = {
        "text": "text",
        "reasoning": "reasoning",
        "tool arguments": "arguments",
    }
    rows = [Row(f"A token of {name}", 1.1, partial(tokens, part)) for name, part in parts.items()]
    await _compare(result, plan, Stage(processes, plan.cores, STEP), rows)
    processes.kill_all()

    stage = Stage(processes, plan.cores, step=0)
    rows = [
        *_turn_rows("100 KB", TURNS, requests.CLIENTS),
        *_turn_rows("1 MB", LONG_TURNS, clients=8),
        Row("A unary 1 KB request", 1.5, partial(small, requests.TOKENS, stream=False)),
        Row("A 1 KB request that streams one token", 2, partial(small, 1, stream=True)),
        Row(
            "Time added before the first token",
            1.75,
            partial(added_wait, await stage.start("direct")),
        ),
    ]
    await _compare(result, plan, stage, rows)
    return result


async def _compare(result: Result, plan: Plan, stage: Stage, rows: list[Row]) -> None:
    """Measure the rows in each round, after one round to warm up. The routers take turns."""
    shapes = {name: await stage.start(name) for name in (OURS, *RUST_ROUTERS)}
    measurements = [
        {name: row.measurement() for name in ([OURS] if row.is_translated else shapes)}
        for row in rows
    ]
    for number in range(plan.rounds + 1):
        costs: Sample = {}
        for row, measures in zip(rows, measurements, strict=True):
            samples = {name: await measure(shapes[name]) for name, measure in measures.items()}
            costs |= {f"{name} µs": sample[COST] for name, sample in samples.items()}
            if number:
                faults = sum(sample[FAULTS] for sample in samples.values())
                record(result, row.name, costs | {FAULTS: faults})
    for row in rows:
        ours, *peers = (statistics.median(result.values(row.name, f"{x} µs")) for x in shapes)
        result.target(row.name, ours, row.target, of=min(peers))
