"""Three published rules, with the same leases and prefix index as cache_aware.

Each looks at every engine, sends a request at once, and takes ties in turn.
"""

from control_plane.routing.bitset import numbers_after
from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.target import Target


class Smg(Policy):
    """The best prefix match, unless it is poor or loads are far apart: then the least busy."""

    def choose(self, candidates: Candidates) -> Target:
        targets, demand = _all(candidates), candidates.demand
        least_busy = min(targets, key=Target.running)
        least, most = least_busy.running(), max(map(Target.running, targets))
        if most - least > 64 and most > 1.5 * least:
            return least_busy
        best = min(targets, key=lambda each: (each.uncached_tokens(demand), each.running()))
        return best if 1 - best.uncached_tokens(demand) / demand.prompt.tokens > 0.3 else least_busy


class Dynamo(Policy):
    """Least queued prefill + uncached + active tokens."""

    def choose(self, candidates: Candidates) -> Target:
        return min(
            _all(candidates), key=lambda each: _prefill(each, candidates) + each.active_tokens()
        )


class LMetric(Policy):
    """Least (queued + uncached prefill tokens) x (running requests + 1)."""

    def choose(self, candidates: Candidates) -> Target:
        return min(
            _all(candidates), key=lambda each: _prefill(each, candidates) * (each.running() + 1)
        )


def _all(candidates: Candidates) -> list[Target]:
    numbers = numbers_after(candidates.free, candidates.last, candidates.free.bit_count())
    return [candidates.targets.by_number[number] for number in numbers]


def _prefill(target: Target, candidates: Candidates) -> int:
    return target.backlog.tokens + target.uncached_tokens(candidates.demand)
