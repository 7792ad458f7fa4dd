"""Picks the target with the fewest active tokens: prompts plus expected output."""

from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.target import Target


class LeastTokens(Policy):
    def choose(self, candidates: Candidates) -> Target:
        return candidates.least_tokens(candidates.free)
