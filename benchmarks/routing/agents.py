"""Coding agents on four engines, under the virtual clock. Noise cannot change it."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

from msgspec.structs import replace

from benchmarks.routing.baselines import Dynamo, LMetric, Smg
from benchmarks.routing.thunder_agent import ThunderAgent
from control_plane.routing.settings import RoutingSettings
from control_plane.simulator.conversations import read_conversations
from control_plane.simulator.replay import Client, Replay
from control_plane.simulator.report import FleetSize, Latency, Samples, Summary
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import ClosedLoop

ENGINES = 4
#: The rule's constants were chosen on one half of the conversations.
HALVES = {"tuning": slice(0, None, 2), "reported": slice(1, None, 2)}

_FLEET = FleetSize(ENGINES)
_OURS, _WITHOUT = "cache_aware", "cache_aware, --max-hold-time 0"
_RULES: dict[str, Callable[[SimulateSettings], Replay]] = {
    "SMG": lambda settings: Replay(settings, _FLEET, RoutingSettings(), Smg()),
    "Dynamo": lambda settings: Replay(settings, _FLEET, RoutingSettings(), Dynamo()),
    "LMetric": lambda settings: Replay(settings, _FLEET, RoutingSettings(), LMetric()),
    "ThunderAgent": lambda settings: ThunderAgent(settings, _FLEET),
    _WITHOUT: lambda settings: Replay(settings, _FLEET, RoutingSettings(max_hold_time=0)),
    _OURS: lambda settings: Replay(settings, _FLEET, RoutingSettings()),
}
_AGENTS = (32, 48, 64, 96)
_LONG_WAIT = 30.0
_CHATS_PER_SECOND = 1.0


@dataclass(frozen=True)
class Run:
    rule: str
    settings: SimulateSettings
    variant: str = ""
    has_short_chats: bool = False

    def play(self, trace: Path, half: str) -> tuple[Summary, str]:
        """Gives its row of the table too."""
        conversations = read_conversations(trace, self.settings)[HALVES[half]]
        replay = _RULES[self.rule](self.settings)
        traffic, chats = ClosedLoop(conversations, self.settings), Samples()
        if self.has_short_chats:
            _mix_in_chats(replay, traffic, chats)
        summary, first_tokens = replay.run(traffic).summary, replay.samples.first_token
        assert summary.conversation and not summary.failed
        first, slow = summary.first_token, sum(each > _LONG_WAIT for each in first_tokens)
        note = f"; their p99 is {Latency.of(chats.first_token).p99:.1f} s" if chats.whole else ""
        return summary, (
            f"| {self.settings.agents} | {self.rule} | {self.variant}{note} "
            f"| {summary.conversation.mean:,.0f} | {summary.hit_rate:.2f} | {first.mean:.2f} "
            f"| {first.p50:.2f} | {first.longest:.0f} | {slow / len(first_tokens):.1%} |"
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


def _variants() -> list[Run]:
    base = SimulateSettings(agents=64)
    return [
        Run(_OURS, replace(base, cache_reports="none"), "engines tell only their size"),
        Run(_OURS, replace(base, replicas=3), "three replicas"),
        *(Run(rule, base, "short chats", has_short_chats=True) for rule in (_WITHOUT, _OURS)),
    ]


def _plot(results: Sequence[tuple[Run, Summary]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for rule, marker in zip(_RULES, "sv^Dxo", strict=True):
        points = {
            run.settings.agents: summary.conversation.mean
            for run, summary in results
            if run.rule == rule and summary.conversation and not run.variant
        }
        if not points:
            continue
        width = 2.5 if rule == _OURS else 1.2
        axes.plot(list(points), list(points.values()), marker=marker, linewidth=width, label=rule)
    axes.set(xlabel="agents at once (N)", ylabel="mean time for a conversation (s)", ylim=0)
    axes.set_xticks(sorted({run.settings.agents for run, _ in results}))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="agent_conversations.jsonl, or a folder of traces")
    parser.add_argument("--agents", nargs="+", type=int, default=_AGENTS)
    parser.add_argument(
        "--rules", nargs="+", choices=_RULES, default=[x for x in _RULES if x != _WITHOUT]
    )
    parser.add_argument("--half", choices=HALVES, default="reported")
    parser.add_argument("--no-variants", action="store_true", help="leave out those at N = 64")
    parser.add_argument("--plot", type=Path, help="plot a conversation's time against N")
    given = parser.parse_args()
    runs = [Run(rule, SimulateSettings(agents=n)) for n in given.agents for rule in given.rules]
    runs += [] if given.no_variants else _variants()
    print(
        "| N | Rule | Variant | Conversation, mean (s) | Hit rate | First token, mean (s) | p50 "
        f"| Longest | Over {_LONG_WAIT:g} s |\n" + "|---" * 9 + "|"
    )
    summaries = []
    with ProcessPoolExecutor() as pool:
        for summary, row in pool.map(partial(Run.play, trace=given.trace, half=given.half), runs):
            summaries.append(summary)
            print(row, flush=True)
    if given.plot:
        _plot(list(zip(runs, summaries, strict=True)), given.plot)


if __name__ == "__main__":
    main()
