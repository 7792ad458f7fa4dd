"""Memory over minutes of requests and cancels, through a sidecar and an SDK engine at once."""

import asyncio
import random
import time

import aiohttp

from benchmarks.answers import Question
from benchmarks.client import Client
from benchmarks.load import Faults, crowd
from benchmarks.processes import HOST, Processes
from benchmarks.results import FAULTS, Result
from benchmarks.rounds import STEP, Plan, record
from benchmarks.shapes import Cores, Stage

CLIENTS = 32
SECONDS_PER_REQUEST = 0.32
PROMPT_SIZES = (200, 1_000, 10_000, 50_000)
READINGS = 10
#: Caches and indexes fill during the first readings.
WARM_UP_READINGS = 2


class Traffic:
    """Half of the requests are streams. Two in five are abandoned at a random moment."""

    def __init__(self, seconds: float) -> None:
        self.faults = Faults()
        self.cancels = 0
        self._deadline = time.monotonic() + seconds
        self._random = random.Random(0)

    async def act(self, client: Client) -> None:
        draw = self._random
        while (began := time.monotonic()) < self._deadline:
            stream, size = draw.random() < 0.5, draw.choice(PROMPT_SIZES)
            if draw.random() < 0.4:
                await client.ask(Question.distinct(100, stream, size), draw.uniform(0, 10 * STEP))
                self.cancels += 1
            else:
                self.faults.check(await client.ask(Question.distinct(10, stream, size)))
            await asyncio.sleep(began + SECONDS_PER_REQUEST - time.monotonic())


async def run(plan: Plan, processes: Processes) -> Result:
    seconds = 60 * plan.soak_minutes
    result = Result(f"{plan.soak_minutes:g} minutes of requests and cancels", subject="minute")
    stage = Stage(processes, Cores(), STEP)
    served = await stage.serve()
    parts = {
        "router": served.process,
        "SDK engine": await stage.add_sdk_engine(served),
        "sidecar": await stage.add_sidecar(served, engines=2),
    }
    traffic = Traffic(seconds)
    clients = asyncio.create_task(crowd(served.port, CLIENTS, traffic.act, SECONDS_PER_REQUEST))
    rows = [f"{plan.soak_minutes * (at + 1) / READINGS:g}" for at in range(READINGS)]
    for row in rows:
        await asyncio.sleep(seconds / READINGS)
        if row == rows[-1]:
            await clients
        sample = {f"{name} MB": process.rss() / 1e6 for name, process in parts.items()}
        counts = {"answers": traffic.faults.checked, "cancels": traffic.cancels}
        record(result, row, sample | counts | {FAULTS: traffic.faults.total - result.faults})

    # Memory rises and falls with garbage collection. A leak raises its minimum.
    def lowest(name: str, readings: list[str]) -> float:
        return min(value for row in readings for value in result.values(row, f"{name} MB"))

    early, late = rows[WARM_UP_READINGS:][:3], rows[-3:]
    for name in parts:
        result.target(
            f"Soak: least {name} memory in minutes {late[0]}-{late[-1]} / {early[0]}-{early[-1]}",
            lowest(name, late),
            limit=1.05,
            of=lowest(name, early),
        )
    await asyncio.sleep(1)  # The last cancels are still on their way.
    async with aiohttp.request("GET", f"http://{HOST}:{served.port}/load") as reply:
        left = (await reply.json())["server_load"]
    result.target("Soak: requests still counted afterwards", left, limit=0)
    return result
