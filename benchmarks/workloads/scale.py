"""The CPU of control planes with 100 engines under streaming load, by the number of replicas.

An engine sends one frame per step to each replica that has a stream on it, however many tokens the
frame holds. Two loads, with few and with many streams on each engine, separate those two costs.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Sequence
from functools import partial

from benchmarks.answers import Question
from benchmarks.load import Faults, Streams, one_after_another
from benchmarks.processes import BenchmarkError, Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, record
from benchmarks.shapes import Served, Stage, attached

ENGINES, REPLICAS = 100, (1, 2)
#: Slow enough for one core to run all the engines and the clients.
STEP = 0.1
#: Streams for each engine. Each is a multiple of every number of replicas.
FEW, MANY = 4, 16
TOKENS, SECONDS, CLIENTS = 60, 3.0, 32


class Fleet:
    def __init__(self, replicas: Sequence[Served]) -> None:
        self._replicas, self._faults = replicas, 0

    def _cpu(self) -> float:
        return sum(each.process.cpu() for each in self._replicas)

    async def measure(self) -> Sample:
        """All figures are sums over the replicas."""
        idle = await self._cores(asyncio.sleep(SECONDS))
        few, few_rate = await self._streaming(FEW)
        many, many_rate = await self._streaming(MANY)
        per_token = (many - few) / (many_rate - few_rate)
        return {
            "idle engine, % of a core": 100 * idle / ENGINES,
            "engine step µs": 1e6 * (few - idle - per_token * few_rate) * STEP / ENGINES,
            "token µs": 1e6 * per_token,
            "request µs": 1e6 * await self._per_request(idle),
            f"{ENGINES * MANY:,} streams, % of a core": 100 * many,
            "tokens/s": many_rate,
            "MB": sum(each.process.rss() for each in self._replicas) / 1e6,
            FAULTS: self._faults,
        }

    async def _cores(self, work: Awaitable[object]) -> float:
        began, cpu = time.perf_counter(), self._cpu()
        await work
        return (self._cpu() - cpu) / (time.perf_counter() - began)

    async def _streaming(self, per_engine: int) -> tuple[float, float]:
        """The cores in use and the tokens per second, while all streams are flowing."""
        count = ENGINES * per_engine // len(self._replicas)
        loads = [Streams(each.port, count, TOKENS, SECONDS, STEP) for each in self._replicas]
        await asyncio.gather(*(each.all_flowing() for each in loads))
        began, tokens = time.perf_counter(), sum(each.progress.tokens for each in loads)
        cores = await self._cores(loads[0].advance(TOKENS // 2))
        tokens = sum(each.progress.tokens for each in loads) - tokens
        rate = tokens / (time.perf_counter() - began)
        if sum(each.progress.flowing for each in loads) < ENGINES * per_engine:
            raise BenchmarkError("the load's core is too slow to keep all streams open at once")
        for each in loads:
            self._faults += Faults(await each.replies).total
        return cores, rate

    async def _per_request(self, idle: float) -> float:
        """The seconds of CPU for a short streamed request with an answer of one token."""
        began, cpu = time.perf_counter(), self._cpu()
        clients, ask = CLIENTS // len(self._replicas), partial(Question.distinct, 1, stream=True)
        loads = (one_after_another(each.port, clients, SECONDS, ask) for each in self._replicas)
        faults = Faults(itertools.chain.from_iterable(await asyncio.gather(*loads)))
        self._faults += faults.total
        return (self._cpu() - cpu - idle * (time.perf_counter() - began)) / faults.checked


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result(f"{ENGINES} engines: CPU of all replicas together", subject="replicas")
    for count in REPLICAS:
        with processes:
            stage = Stage(processes, plan.cores, STEP)
            replicas = await asyncio.gather(*(stage.serve() for _ in range(count)))
            addresses = ",".join(each.control_plane for each in replicas)
            engines = processes.python(
                "benchmarks.sdk_engines", addresses, ENGINES, STEP, core=plan.cores.load
            )
            for each in replicas:
                await attached(engines, each.port, ENGINES)
            for _ in range(plan.rounds):
                record(result, str(count), await Fleet(replicas).measure())
    return result
