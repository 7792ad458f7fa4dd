"""cache_aware against three published rules, under the virtual clock. Noise cannot change it."""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.routing.baselines import Dynamo, LMetric, Smg
from benchmarks.routing.workloads import AGENTS, ENGINES, SPEED, Shape, sharing_only
from control_plane.routing.policies.cache_aware import CacheAware
from control_plane.routing.policies.policy import Policy
from control_plane.routing.settings import RoutingSettings
from control_plane.simulator.replay import Replay
from control_plane.simulator.report import FleetSize, Result
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest, read_trace
from control_plane.simulator.traffic import OpenLoop

Trace = Sequence[TracedRequest]

OURS = "cache_aware"
RULES: dict[str, Callable[[], Policy]] = {
    "SMG": Smg,
    "Dynamo": Dynamo,
    "LMetric": LMetric,
    OURS: CacheAware,
}
_REFERENCE = SimulateSettings(speed=SPEED)
# With fewer cache hits, this speed gives the engines as much to compute as in the reference.
_SPEED_WITHOUT_HITS = 1.8


@dataclass(frozen=True)
class Scenario:
    settings: SimulateSettings = _REFERENCE
    derive: Callable[[Trace], Trace] = list
    engines: int = ENGINES

    def run(self, trace: Trace) -> dict[str, Result]:
        derived, fleet, routing = self.derive(trace), FleetSize(self.engines), RoutingSettings()
        return {
            name: Replay(self.settings, fleet, routing, None if name == OURS else rule()).run(
                OpenLoop(derived, self.settings)
            )
            for name, rule in RULES.items()
        }


def _made_up(shape: Shape) -> Scenario:
    return Scenario(SimulateSettings(), lambda _: shape.trace(6000))


SCENARIOS = {
    "reference": Scenario(),
    "half-load": Scenario(replace(_REFERENCE, speed=SPEED / 2)),
    "overload": Scenario(replace(_REFERENCE, speed=3.2)),
    "unequal": Scenario(replace(_REFERENCE, prefill_rate=(18_000, 12_000, 12_000, 6_000))),
    "hot-prefix": Scenario(
        replace(_REFERENCE, speed=_SPEED_WITHOUT_HITS), lambda trace: sharing_only(trace, 16)
    ),
    "no-sharing": Scenario(
        replace(_REFERENCE, speed=_SPEED_WITHOUT_HITS), lambda trace: sharing_only(trace, 0)
    ),
    "cached-tokens-only": Scenario(replace(_REFERENCE, cache_reports="cached_tokens")),
    "no-cache-reports": Scenario(replace(_REFERENCE, cache_reports="none")),
    "three-replicas": Scenario(replace(_REFERENCE, replicas=3)),
    "small-chunks": Scenario(replace(_REFERENCE, chunk_tokens=2048)),
    "32-engines": Scenario(replace(_REFERENCE, speed=4 * SPEED), engines=4 * ENGINES),
    "agents": _made_up(AGENTS),
    "documents": _made_up(Shape(11, 200, 12, 7.5, 0.1, 200)),
    "short-chats": _made_up(Shape(50, 4, 1, 2, 0.5, 300)),
    "long-system-prompts": _made_up(Shape(20, 2, 40, 3, 0, 200)),
}


def rows(scenario: str, results: dict[str, Result]) -> list[str]:
    """Each rule's figures, and its mean TTFT over that of the best baseline."""
    best = min(result.summary.first_token.mean for name, result in results.items() if name != OURS)
    lines = []
    for name, result in results.items():
        summary = result.summary
        assert not summary.failed
        first, later = summary.first_token, summary.per_token
        lines.append(
            f"| {scenario} | {name} | {summary.hit_rate:.3f} | {first.mean:.3f} | {first.p99:.2f} "
            f"| {1000 * later.mean:.1f} | {1000 * later.p99:.0f} | {first.mean / best:.2f} |"
        )
    return lines


def _run(name: str, trace: Path) -> dict[str, Result]:
    return SCENARIOS[name].run(read_trace(trace))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    given = parser.parse_args()
    print(
        "| Scenario | Rule | Hit rate | First token, mean (s) | p99 | Per token, mean (ms) | p99 "
        "| Mean over the best baseline's |\n" + "|---" * 8 + "|"
    )
    with ProcessPoolExecutor() as pool:
        outcomes = pool.map(partial(_run, trace=given.trace), given.only)
        for name, results in zip(given.only, outcomes, strict=True):
            print(*rows(name, results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
