"""Coding agents on four engines, under the virtual clock. Noise cannot change it."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.routing.baselines import Dynamo, LMetric, Smg
from benchmarks.routing.thunder_agent import ThunderAgent
from control_plane.routing.settings import RoutingSettings
from control_plane.simulator.conversations import read_conversations
from control_plane.simulator.replay import Client, Replay
from control_plane.simulator.report import FleetSize, Latency, Samples
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import ClosedLoop

ENGINES = 4
#: The rule's constants were chosen on one half of the conversations.
HALVES = {"tuning": slice(0, None, 2), "reported": slice(1, None, 2)}

_FLEET = FleetSize(ENGINES)
_OURS, _WITHOUT = "cache_aware", "no-hold"
_RULES: dict[str, Callable[[SimulateSettings], Replay]] = {
    "SMG": lambda settings: Replay(settings, _FLEET, RoutingSettings(), Smg()),
    "Dynamo": lambda settings: Replay(settings, _FLEET, RoutingSettings(), Dynamo()),
    "LMetric": lambda settings: Replay(settings, _FLEET, RoutingSettings(), LMetric()),
    "ThunderAgent": lambda settings: ThunderAgent(settings, _FLEET),
    _WITHOUT: lambda settings: Replay(settings, _FLEET, RoutingSettings(max_hold_time=0)),
    _OURS: lambda settings: Replay(settings, _FLEET, RoutingSettings()),
}
# ThunderAgent is not among them, because it needs clients to report each conversation's id and end.
_BASELINES = "SMG", "Dynamo", "LMetric"
_CROWDED = SimulateSettings(agents=64)
_TIERED = replace(_CROWDED, tier_tokens=3 * _CROWDED.cache_tokens)
_CHATS_PER_SECOND = 1.0


@dataclass(frozen=True)
class Workload:
    settings: SimulateSettings = _CROWDED
    has_short_chats: bool = False
    rules: tuple[str, ...] = tuple(_RULES)


WORKLOADS = {
    "no-tier": Workload(),
    "announced-tier": Workload(_TIERED),
    "unannounced-tier": Workload(replace(_TIERED, announce_tier=False)),
    "short-chats": Workload(has_short_chats=True),
    "no-cache-reports": Workload(replace(_CROWDED, cache_reports="none"), rules=(_OURS,)),
    "three-replicas": Workload(replace(_CROWDED, replicas=3), rules=(_OURS,)),
}


class Outcome(NamedTuple):
    #: The mean seconds per conversation.
    conversation: float
    hit_rate: float
    #: The TTFT of the agents' turns, and the p99 TTFT of the short chats, if there are any.
    first_token: Latency
    chat_p99: float


def play(workload: Workload, rule: str, trace: Path, half: str) -> Outcome:
    conversations = read_conversations(trace, workload.settings)[HALVES[half]]
    replay = _RULES[rule](workload.settings)
    traffic, chats = ClosedLoop(conversations, workload.settings), Samples()
    if workload.has_short_chats:
        _mix_in_chats(replay, traffic, chats)
    summary = replay.run(traffic).summary
    assert summary.conversation and not summary.failed
    chat_p99 = Latency.of(chats.first_token).p99 if chats.whole else 0
    return Outcome(summary.conversation.mean, summary.hit_rate, summary.first_token, chat_p99)


def rows(workload: str, outcomes: dict[str, Outcome]) -> Iterator[str]:
    """Each rule's figures. In brackets is the ratio to the lowest figure of any baseline."""
    baselines = [outcomes[rule] for rule in _BASELINES if rule in outcomes]

    def cell(outcome: Outcome, figure: Callable[[Outcome], float], digits: int) -> str:
        best = min(map(figure, baselines), default=0)
        ratio = f" ({figure(outcome) / best:.3f})" if best else ""
        return f"{figure(outcome):,.{digits}f}{ratio}" if figure(outcome) else ""

    for rule, outcome in outcomes.items():
        first = outcome.first_token
        yield (
            f"| {workload} | {rule} | {cell(outcome, lambda each: each.conversation, 0)} "
            f"| {outcome.hit_rate:.2f} | {first.mean:.2f} | {first.p50:.2f} "
            f"| {cell(outcome, lambda each: each.first_token.p99, 1)} | {first.longest:.0f} "
            f"| {cell(outcome, lambda each: each.chat_p99, 1)} |"
        )


def _mix_in_chats(replay: Replay, traffic: ClosedLoop, samples: Samples) -> None:
    """Poisson arrivals of 200 to 4,000 new tokens, for as long as agents are at work."""
    rng, blocks = Random(0), itertools.count(2**58)

    def chat() -> None:
        if len(replay.samples.whole) + len(samples.whole) >= traffic.requests:
            return
        traffic.requests += 1
        tokens = int(200 * 20 ** rng.random())
        own = tuple(itertools.islice(blocks, -(-tokens // SimulateSettings().block_tokens)))
        request = TracedRequest(0, tokens, rng.randint(50, 500), own)
        replay.send(Client(request, replay.clock, samples, lambda: None))
        replay.clock.call_later(rng.expovariate(_CHATS_PER_SECOND), chat)

    chat()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="agent_conversations.jsonl, or a folder of traces")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rules", nargs="+", choices=_RULES, default=list(_RULES))
    parser.add_argument("--agents", type=int, default=_CROWDED.agents)
    parser.add_argument("--half", choices=HALVES, default="reported")
    given = parser.parse_args()
    print(
        "| Workload | Rule | Conversation, mean (s) | Hit rate | TTFT, mean (s) | p50 | p99 "
        "| Longest | Short chats' p99 |\n" + "|---" * 9 + "|"
    )
    with ProcessPoolExecutor() as pool:
        for name in given.only:
            workload = WORKLOADS[name]
            settings = replace(workload.settings, agents=given.agents)
            workload = dataclasses.replace(workload, settings=settings)
            rules = [rule for rule in workload.rules if rule in given.rules]
            run = partial(play, workload, trace=given.trace, half=given.half)
            for row in rows(name, dict(zip(rules, pool.map(run, rules), strict=True))):
                print(row, flush=True)


if __name__ == "__main__":
    main()
