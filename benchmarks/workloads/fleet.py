"""What 1,000 engines cost a control plane: in each routing decision, and in heartbeats."""

import asyncio
import time

import psutil

from benchmarks.processes import BenchmarkError, Processes
from benchmarks.results import Result
from benchmarks.rounds import STEP, Plan, record
from benchmarks.routing.decision import decision_cost
from benchmarks.shapes import Served, Stage

FEW, MANY = 10, 1_000
SECONDS = 5.0


async def idle_percent(served: Served, engines: int) -> float:
    began, cpu = time.perf_counter(), served.process.cpu()
    await asyncio.sleep(SECONDS)
    share = (served.process.cpu() - cpu) / (time.perf_counter() - began)
    sockets = psutil.Process(served.process.pid).net_connections()
    if sum(each.status == psutil.CONN_ESTABLISHED for each in sockets) < engines:
        raise BenchmarkError(f"{engines} engines do not have a connection each")
    return 100 * share


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result("Large fleets", subject="engines")
    decisions = {count: [0.0] * plan.rounds for count in (FEW, MANY)}
    for turn in range(plan.rounds):
        for count, costs in decisions.items():
            costs[turn] = 1e6 * decision_cost(count)
    stage = Stage(processes, plan.cores, STEP)
    fleets = {count: await stage.serve() for count in (FEW, MANY)}
    for count, served in fleets.items():
        await stage.add_sdk_engines(served, count)
    for turn in range(plan.rounds):
        shares = await asyncio.gather(*(idle_percent(fleets[count], count) for count in fleets))
        for (count, served), share in zip(fleets.items(), shares, strict=True):
            sample = {
                "decision µs": decisions[count][turn],
                "idle, % of a core": share,
                "MB": served.process.rss() / 1e6,
            }
            record(result, f"{count:,}", sample)
    result.target(
        f"{MANY:,} engines: a routing decision / that with {FEW}",
        result.figure(f"{MANY:,}", "decision µs"),
        limit=3,
        of=result.figure(f"{FEW:,}", "decision µs"),
    )
    result.target(
        f"{MANY:,} engines: idle heartbeats, % of a core",
        result.figure(f"{MANY:,}", "idle, % of a core"),
        limit=15,
    )
    return result
