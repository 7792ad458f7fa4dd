"""Picks a target at random."""

from collections.abc import Iterable

from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.target import Target


class AtRandom(Policy):
    def choose(self, candidates: Candidates) -> Target:
        return candidates.any_of(candidates.free)

    def scores(self, candidates: Candidates, targets: Iterable[Target]) -> list[float]:
        return [0 for _ in targets]
