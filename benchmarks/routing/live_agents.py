"""Agents' conversations over real sockets: `tokenplane serve --upstream` against smg."""

import argparse
from pathlib import Path

import uvloop

from benchmarks.processes import Processes, raise_open_files_limit
from benchmarks.routing import rig
from benchmarks.routing.agents import ENGINES, HALVES
from benchmarks.routing.player import Player
from control_plane.routing.settings import RoutingSettings
from control_plane.simulator.conversations import read_conversations
from control_plane.simulator.report import Latency
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.traffic import ClosedLoop

_ROUTERS = ("smg", "tokenplane")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="agent_conversations.jsonl")
    parser.add_argument("--agents", type=int, default=64)
    parser.add_argument("--compression", type=float, default=40, help="how fast all time runs")
    parser.add_argument("--only", nargs="+", choices=_ROUTERS, default=_ROUTERS)
    given = parser.parse_args()
    settings, compression = SimulateSettings(agents=given.agents), given.compression
    conversations = read_conversations(given.trace, settings)[HALVES["reported"]]
    # This limit is in seconds, so it must run as fast as all else.
    hold = f"--max-hold-time={RoutingSettings().max_hold_time / compression}"
    raise_open_files_limit()
    print(
        f"Time is compressed {compression:g} times, and scaled back.\n\n"
        "| Router | Conversation, mean (s) | Hit rate | First token, mean (s) | p50 | Longest "
        "| Sent again |\n" + "|---" * 7 + "|"
    )
    for router in given.only:
        with Processes(f"routing-agents-{router}") as processes:
            engines = await rig.start_engines(processes, compression, "none", ENGINES)
            player = Player([await rig.start_router(processes, router, engines, hold)], compression)
            await player.play(traffic := ClosedLoop(conversations, settings))
            first, hit_rate = Latency.of(player.samples.first_token), await rig.hit_rate(engines)
        print(
            f"| {router} | {Latency.of(traffic.conversation_seconds).mean:,.0f} | {hit_rate:.2f} "
            f"| {first.mean:.1f} | {first.p50:.2f} | {first.longest:.0f} | {player.repeated} |",
            flush=True,
        )


if __name__ == "__main__":
    uvloop.run(main())
