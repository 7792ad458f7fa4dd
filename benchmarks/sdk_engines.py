"""Many simulated engines in one process, each with a connection of its own.

python -m benchmarks.sdk_engines CONTROL_PLANE[,...] COUNT STEP_SECONDS
"""

import asyncio
import sys

import uvloop

from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.simulated.engine import SimulatedEngine
from data_plane.simulated.settings import SimulatedSettings

# Engines that start in one instant would send their heartbeats in one burst, which is cheaper to
# receive than those of a real fleet.
_SECONDS_BETWEEN_STARTS = 0.007


async def run(replicas: tuple[str, ...], count: int, step: float) -> None:
    settings = SimulatedSettings(step_time=step, prefill_rate=0, chunk_tokens=10**8)
    async with asyncio.TaskGroup() as hosts:
        for number in range(count):
            link = LinkSettings(control_plane=replicas, name=f"engine-{number}")
            hosts.create_task(EngineHost(SimulatedEngine(settings), link).run())
            await asyncio.sleep(_SECONDS_BETWEEN_STARTS)


if __name__ == "__main__":
    uvloop.run(run(tuple(sys.argv[1].split(",")), int(sys.argv[2]), float(sys.argv[3])))
