"""Session affinity, by consistent hashing with bounded loads.

The ring is built from engine names, so all replicas agree on it, and when an engine leaves only
its own sessions move.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice

from xxhash import xxh3_64_intdigest

from control_plane.routing.bitset import TargetSet
from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.target import Target

_POINTS_PER_ENGINE = 32
_MAX_WALK = 32
# The load bound, relative to the mean. The slack keeps sessions in place under light load.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 4


class Session(Policy):
    def __init__(self) -> None:
        self._rings: dict[TargetSet, list[tuple[int, int]]] = {}

    def choose(self, candidates: Candidates) -> Target:
        if candidates.demand.facts.session:
            running = candidates.targets.counts(Target.running).total(candidates.eligible)
            bound = _LOAD_FACTOR * running / candidates.eligible.bit_count() + _LOAD_SLACK
            for target in islice(self._walk(candidates), _MAX_WALK):
                if target.bit & candidates.free and target.running() < bound:
                    return target
        return candidates.least_tokens(candidates.free)

    def scores(self, candidates: Candidates, targets: Iterable[Target]) -> list[float]:
        """Each target's position on the ring, counted from the session's hash."""
        if not candidates.demand.facts.session:
            return super().scores(candidates, targets)
        places = {target: at for at, target in enumerate(dict.fromkeys(self._walk(candidates)))}
        return [places[target] for target in targets]

    def fleet_changed(self) -> None:
        self._rings.clear()

    def _walk(self, candidates: Candidates) -> Iterator[Target]:
        if (ring := self._rings.get(candidates.eligible)) is None:
            ring = self._rings[candidates.eligible] = sorted(
                (xxh3_64_intdigest(target.engine.name.encode(), point), target.number)
                for target in candidates.targets.listed(candidates.eligible)
                for point in _points_of(target)
            )
        start = bisect(ring, (xxh3_64_intdigest(candidates.demand.facts.session.encode()), 0))
        for at in range(start, start + len(ring)):
            yield candidates.targets.by_number[ring[at % len(ring)][1]]


def _points_of(target: Target) -> range:
    first = (target.rank or 0) * _POINTS_PER_ENGINE
    return range(first, first + _POINTS_PER_ENGINE)
