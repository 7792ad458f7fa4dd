"""A trace over real sockets: `tokenplane serve --upstream` against smg and vllm-router."""

from collections.abc import Sequence

import uvloop

from benchmarks import peers
from benchmarks.processes import Processes, raise_open_files_limit
from benchmarks.routing import rig
from benchmarks.routing.player import Player
from control_plane.simulator.report import Latency
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import OpenLoop

# The peers' policy does not read answers, so each of them needs only one run.
RUNS = (
    *((peer, "cached_tokens") for peer in peers.RUST_ROUTERS),
    ("tokenplane", "cached_tokens"),
    ("tokenplane", "none"),
)


async def measure(
    router: str, cache_reports: str, trace: Sequence[TracedRequest], compression: float
) -> tuple[float, Player]:
    """The hit rate, and the player with its samples."""
    with Processes(f"routing-{router}-{cache_reports}") as processes:
        engines = await rig.start_engines(processes, compression, cache_reports)
        player = Player([await rig.start_router(processes, router, engines)], compression)
        await player.play(OpenLoop(trace, SimulateSettings()))
        return await rig.hit_rate(engines), player


async def main() -> None:
    trace, compression = rig.arguments(__doc__, requests=5000)
    raise_open_files_limit()
    print(
        "\n| Router | Engines report | Hit rate | First token, mean (s) | p50 | p99 "
        "| Per token, mean (ms) | Sent late, mean (s) | p99 | Sent again |\n" + "|---" * 10 + "|"
    )
    means = {}
    for run in RUNS:
        hit_rate, player = await measure(*run, trace, compression)
        first, late = Latency.of(player.samples.first_token), Latency.of(player.lateness)
        means[run] = first.mean
        print(
            f"| {' | '.join(run)} | {hit_rate:.3f} | {first.mean:.2f} | {first.p50:.2f} "
            f"| {first.p99:.2f} | {1000 * Latency.of(player.samples.per_token).mean:.0f} "
            f"| {late.mean:.3f} | {late.p99:.3f} | {player.repeated} |",
            flush=True,
        )
    best = min(means.pop((peer, "cached_tokens")) for peer in peers.RUST_ROUTERS)
    print()
    for (_, cache_reports), mean in means.items():
        print(f"Engines report {cache_reports}: {mean / best:.2f} of the better peer's mean")


if __name__ == "__main__":
    uvloop.run(main())
