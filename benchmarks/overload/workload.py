"""Poisson arrivals at up to ten times what two engines serve, from three kinds of client.

python -m benchmarks overload

Every router has its defaults. An answer is good if it is whole, and came while its client waited.
"""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.answers import Question
from benchmarks.client import Client
from benchmarks.overload.engine import SLOTS, STEP
from benchmarks.peers import start_peer
from benchmarks.processes import HOST, Process, Processes, free_port
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, record
from benchmarks.shapes import attached

ENGINES = 2
TOKENS = (4, 12)
#: Answers a second.
CAPACITY = ENGINES * SLOTS / (STEP * statistics.fmean(TOKENS))
LOADS = (0.5, 0.9, 1.5, 3, 10)
SECONDS, CLIENT_TIMEOUT = 60, 8
#: The seconds after the end of the load at which one more request is timed.
RECOVERY_SECONDS = 5
ROUTERS = ("Tokenplane", "smg")
CLIENTS = ("state a deadline", "give up", "wait")
GOOD = "good answers / capacity"


class Outcome(NamedTuple):
    status: int
    is_whole: bool
    sent: float
    ended: float


@dataclass
class Site:
    port: int
    processes: list[Process]


def row_of(router: str, clients: str, load: float) -> str:
    return f"{router}, {load:g}x, clients {clients}"


async def run(plan: Plan, processes: Processes) -> Result:
    """The cases of one load run side by side, each with engines of its own. They mostly sleep."""
    result = Result(f"Overload: {CAPACITY:g} answers a second is the capacity", subject="case")
    cases = [(router, clients) for router in ROUTERS for clients in CLIENTS]
    for load in LOADS:
        sites = [await _start(processes, router) for router, _ in cases]
        samples = await asyncio.gather(
            *(_offer(site.port, load, case[1]) for site, case in zip(sites, cases, strict=True))
        )
        for case, sample in zip(cases, samples, strict=True):
            record(result, row := row_of(*case, load), sample)
            if case[0] == ROUTERS[0] and load >= 3:
                result.target(f"Share of the capacity lost: {row}", 1 - sample[GOOD], limit=0.05)
        for process in (process for site in sites for process in site.processes):
            process.kill()
    return result


async def _start(processes: Processes, router: str) -> Site:
    ports, port = [free_port() for _ in range(ENGINES)], free_port()
    engines = [processes.python("benchmarks.overload.engine", each) for each in ports]
    for engine, each in zip(engines, ports, strict=True):
        await engine.listens(each)
    urls = [f"http://{HOST}:{each}" for each in ports]
    if router == "smg":
        return Site(port, [await start_peer(processes, router, port, urls), *engines])
    flags = ("--port", port, "--grpc-port", free_port(), "--upstream", *urls)
    await attached(ours := processes.tokenplane("serve", *flags), port, ENGINES)
    return Site(port, [ours, *engines])


async def _offer(port: int, load: float, clients: str) -> Sample:
    rng, began, at = random.Random(0), time.monotonic(), 0.0
    asking: list[asyncio.Task[Outcome]] = []
    while (at := at + rng.expovariate(load * CAPACITY)) < SECONDS:
        await asyncio.sleep(began + at - time.monotonic())
        question = Question.distinct(rng.randint(*TOKENS), stream=rng.random() < 0.5)
        asking.append(asyncio.create_task(_ask(port, question, clients)))
    await asyncio.sleep(began + SECONDS + RECOVERY_SECONDS - time.monotonic())
    after = await _ask(port, Question.distinct(1, stream=False), "give up")
    outcomes = [task.result() for task in asking if task.done()]
    for task in asking:
        task.cancel()
    # No answer can end in the first moments, so they are left out.
    first, last = began + STEP * statistics.fmean(TOKENS), began + SECONDS
    good = [each.ended - each.sent for each in outcomes if each.is_whole and each.ended <= last]
    sample = {
        GOOD: len(good) / (last - first) / CAPACITY,
        "their median, s": statistics.median(good),
    }
    if refusals := [each.ended - each.sent for each in outcomes if each.status >= 400]:
        sample["median refusal, s"] = statistics.median(refusals)
    cut = sum(each.status == 200 and not each.is_whole for each in outcomes if clients == "wait")
    return sample | {"next answer, s": after.ended - after.sent, FAULTS: cut}


async def _ask(port: int, question: Question, clients: str) -> Outcome:
    client, sent = Client(port), time.monotonic()
    if clients == "state a deadline":
        question.headers = b"x-request-timeout: %d\r\n" % CLIENT_TIMEOUT
    try:
        reply = await client.ask(question, 10 * SECONDS if clients == "wait" else CLIENT_TIMEOUT)
    finally:
        client.close()
    return Outcome(reply.status, reply.fault() is None, sent, time.monotonic())
