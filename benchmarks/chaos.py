"""1,000 streams, while an engine is killed every 2 s and the control planes restart in turn.

python -m benchmarks chaos
"""

import asyncio
import itertools
import random
import statistics
import time
from collections import deque

import psutil

from benchmarks.answers import Question
from benchmarks.client import Client, Progress
from benchmarks.load import Faults, crowd
from benchmarks.processes import HOST, Process, Processes, free_port
from benchmarks.results import FAULTS, Result
from benchmarks.rounds import Plan, record
from benchmarks.shapes import attached, simulated

STREAMS = 1_000
ENGINES = 12
STEP = 0.25
TOKENS = (80, 160)
RAMP = 15.0
SECONDS_BETWEEN_KILLS = 2.0
#: One control plane is restarted in each period, and memory is read at its end.
PERIODS, PERIOD = 6, 15


class Cluster:
    """A facade, two control planes, and simulated engines that are attached to both."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._ports = [(free_port(), free_port()) for _ in range(2)]
        self._flags = [f"--control-plane={HOST}:{grpc_port}" for _, grpc_port in self._ports]
        self.port = free_port()
        self.control_planes = [self._control_plane(replica) for replica in range(2)]
        self.facade = processes.tokenplane("facade", *self._flags, "--port", self.port)
        self._engines = deque(self._engine() for _ in range(ENGINES))
        self.kills = 0

    async def ready(self) -> None:
        for process, (port, _) in zip(self.control_planes, self._ports, strict=True):
            await attached(process, port, ENGINES)
        await attached(self.facade, self.port, ENGINES)

    async def kill_engines(self) -> None:
        """Kill the oldest engine and start a new one, again and again."""
        for due in itertools.count(time.monotonic(), SECONDS_BETWEEN_KILLS):
            await asyncio.sleep(due - time.monotonic())
            self._engines.popleft().kill()
            self._engines.append(self._engine())
            self.kills += 1

    async def restart(self, replica: int) -> None:
        """Returns when it is back, so that the two are never down together."""
        self.control_planes[replica].kill()
        self.control_planes[replica] = self._control_plane(replica)
        await attached(self.control_planes[replica], self._ports[replica][0], ENGINES // 2)

    def _control_plane(self, replica: int) -> Process:
        port, grpc_port = self._ports[replica]
        ports = ("--port", port, "--grpc-port", grpc_port)
        return self._processes.tokenplane("serve", *ports)

    def _engine(self) -> Process:
        return self._processes.tokenplane("engine", *simulated(STEP), *self._flags)


class Audience:
    """Clients that each keep one stream open until they are stopped."""

    def __init__(self) -> None:
        self.staying = True
        self.faults = Faults()
        #: For each stream, by how much its maximum inter-token latency exceeded a step.
        self.pauses: list[float] = []
        self._random = random.Random(0)

    async def act(self, client: Client) -> None:
        while self.staying:
            reply = await client.ask(Question.distinct(self._random.randint(*TOKENS), stream=True))
            self.faults.check(reply)
            self.pauses.append(max(reply.max_itl - STEP, 0))
            if reply.status != 200:
                await asyncio.sleep(STEP)


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result(f"{STREAMS:,} streams while engines and control planes die", subject="second")
    cluster, audience, progress = Cluster(processes), Audience(), Progress()
    await cluster.ready()
    clients = asyncio.create_task(crowd(cluster.port, STREAMS, audience.act, RAMP, progress))
    await asyncio.sleep(RAMP)

    killer = asyncio.create_task(cluster.kill_engines())
    began, rows = time.monotonic(), []
    psutil.cpu_percent()
    for period in range(PERIODS):
        await asyncio.gather(cluster.restart(period % 2), asyncio.sleep(PERIOD))
        rows.append(f"{time.monotonic() - began:.0f}")
        sample = {
            "flowing": progress.flowing,
            "ended": audience.faults.checked,
            "engines killed": cluster.kills,
            "CPU %": psutil.cpu_percent(),
            "facade MB": cluster.facade.rss() / 1e6,
            "control planes MB": sum(each.rss() for each in cluster.control_planes) / 1e6,
        }
        record(result, rows[-1], sample | {FAULTS: audience.faults.total - result.faults})
    killer.cancel()
    audience.staying = False
    await clients

    faults, cuts = audience.faults, statistics.quantiles(audience.pauses, n=100, method="inclusive")
    pauses = {"pause p50, s": cuts[49], "p99": cuts[98], "longest": max(audience.pauses)}
    record(result, "end", {"ended": faults.checked, FAULTS: faults.total - result.faults} | pauses)
    result.target("Chaos: streams failed", faults.total - faults.corrupted, limit=0)
    result.target("Chaos: streams corrupted", faults.corrupted, limit=0)
    # By the second reading both control planes have carried the load.
    for part in ("facade", "control planes"):
        result.target(
            f"Chaos: memory of the {part} at second {rows[-1]} / at {rows[1]}",
            result.figure(rows[-1], f"{part} MB"),
            limit=1.1,
            of=result.figure(rows[1], f"{part} MB"),
        )
    return result
