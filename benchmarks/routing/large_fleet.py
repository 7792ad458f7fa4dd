"""Routing quality with many engines and replicas against one replica, under the virtual clock.

Each group of eight engines adds the traffic of the "agents" scenario, with conversations of its
own. All groups share the system prompts, and any request may go to any engine. The caches start
empty, so the TTFT is that of the requests in the second half of the run.
"""

import argparse
import heapq
import time
from dataclasses import replace
from functools import partial

from benchmarks.routing.workloads import AGENTS, ENGINES
from control_plane.routing.settings import RoutingSettings
from control_plane.simulator.replay import Replay
from control_plane.simulator.report import FleetSize, Samples
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import OpenLoop


def fleet_trace(engines: int, seconds: float) -> list[TracedRequest]:
    shared, groups = AGENTS.prefixes * AGENTS.prefix_blocks, engines // ENGINES

    def of_group(group: int) -> list[TracedRequest]:
        return [
            replace(
                each, blocks=tuple(x if x < shared else x * groups + group for x in each.blocks)
            )
            for each in AGENTS.trace(round(seconds * AGENTS.requests_per_second), seed=group)
        ]

    return list(heapq.merge(*map(of_group, range(groups)), key=lambda each: each.arrival))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=1000)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=20)
    given = parser.parse_args()
    trace, means = fleet_trace(given.engines, given.seconds), []
    print(f"{given.engines:,} engines, {len(trace):,} requests\n")
    print("| Replicas | Hit rate | Mean TTFT (s) | p99 | Mean / first row's | CPU s per replica |")
    print("|---" * 6 + "|")
    for replicas in given.replicas:
        settings, began = SimulateSettings(replicas=replicas), time.process_time()
        replay = Replay(settings, FleetSize(given.engines), RoutingSettings())
        replay.clock.call_later(given.seconds / 2, partial(setattr, replay, "samples", Samples()))
        summary = replay.run(OpenLoop(trace, settings)).summary
        assert not summary.failed
        means.append((ttft := summary.first_token).mean)
        print(
            f"| {replicas} | {summary.hit_rate:.3f} | {ttft.mean:.3f} | {ttft.p99:.2f} "
            f"| {ttft.mean / means[0]:.2f} | {(time.process_time() - began) / replicas:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
