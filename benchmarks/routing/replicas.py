"""The hit rate with one control plane, with three, and with three that are killed in turn.

Real processes: each HTTP engine has a sidecar that attaches to every replica.
"""

import asyncio
from collections.abc import Sequence

import uvloop

from benchmarks.processes import HOST, Processes, free_port, raise_open_files_limit
from benchmarks.routing import rig
from benchmarks.routing.player import Player
from control_plane.simulator.report import Latency
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import OpenLoop


async def measure(
    replicas: int, restarts: bool, trace: Sequence[TracedRequest], compression: float
) -> tuple[float, Player]:
    with Processes(f"routing-replicas-{replicas}-{restarts}") as processes:
        engines = await rig.start_engines(processes, compression, "cached_tokens")
        ports = {free_port(): free_port() for _ in range(replicas)}
        routers = {port: await rig.start_serve(processes, port, ports[port]) for port in ports}
        flags = [f"--control-plane={HOST}:{grpc_port}" for grpc_port in ports.values()]
        for url in engines:
            processes.tokenplane("attach", url, rig.KV_MEMORY_FLAG, *flags)
        for port, router in routers.items():
            await rig.until_attached(router, port)
        player = Player(list(ports), compression)
        playing = asyncio.create_task(player.play(OpenLoop(trace, SimulateSettings())))
        for port, router in routers.items() if restarts else ():
            await asyncio.sleep(trace[-1].arrival / compression / (replicas + 2))
            router.kill()
            await rig.until_attached(await rig.start_serve(processes, port, ports[port]), port)
        await playing
        return await rig.hit_rate(engines), player


async def main() -> None:
    # Twelve processes share the machine, and a restart takes one core for seconds.
    trace, compression = rig.arguments(__doc__, requests=3000, compression=3)
    raise_open_files_limit()
    print("\n| Replicas | Hit rate | First token, mean (s) | Sent again |\n|---|---|---|---|")
    for replicas, restarts in (1, False), (3, False), (3, True):
        hit_rate, player = await measure(replicas, restarts, trace, compression)
        name = f"{replicas}, each killed and restarted once" if restarts else replicas
        mean = Latency.of(player.samples.first_token).mean
        print(f"| {name} | {hit_rate:.3f} | {mean:.2f} | {player.repeated} |", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
