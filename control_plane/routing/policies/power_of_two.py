"""Draws two targets at random, and picks the one with fewer active tokens."""

from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.target import Target


class PowerOfTwo(Policy):
    def choose(self, candidates: Candidates) -> Target:
        first = candidates.any_of(candidates.free)
        return min(first, candidates.any_of(candidates.free ^ first.bit), key=Target.active_tokens)
