"""Picks each target in turn."""

from collections.abc import Iterable

from control_plane.routing.bitset import numbers_after
from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.target import Target


class RoundRobin(Policy):
    def choose(self, candidates: Candidates) -> Target:
        return candidates.next_of(candidates.free)

    def scores(self, candidates: Candidates, targets: Iterable[Target]) -> list[float]:
        """Each target's position in the rotation."""
        order = numbers_after(candidates.eligible, candidates.last, candidates.eligible.bit_count())
        turns = {number: turn for turn, number in enumerate(order)}
        return [turns[target.number] for target in targets]
