"""Splits the engines into a group for short prompts and one for long prompts, with spillover.

The rule and its constants are those of vllm-ascend's dynamic bucket balancer.
"""

import math
from collections.abc import Iterable

from control_plane.routing.bitset import TargetSet
from control_plane.routing.eligibility import context_limit
from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.target import Target

SHORT, LONG = 0, 1
_AFFINITY_STRENGTH = 0.1
_SPILL_ABOVE = 0.12


class Bucket(Policy):
    def __init__(self, settings: RoutingSettings) -> None:
        self._threshold = settings.server_group_threshold
        self._widths = self._threshold, settings.max_request_tokens - self._threshold
        self._groups: dict[tuple[str, int], tuple[TargetSet, TargetSet]] = {}

    def spill_score(self, tokens: int, loads: tuple[int, int]) -> float:
        """How strongly the load imbalance pulls a prompt to the other group, from 0 to 1."""
        home = self._home(tokens)
        if loads[1 - home] >= loads[home]:
            return 0.0
        distance = abs(tokens - self._threshold) / (self._widths[1 - home] / 2)
        return (1 - loads[1 - home] / loads[home]) * math.exp(-_AFFINITY_STRENGTH * distance)

    def group_for(self, tokens: int, loads: tuple[int, int]) -> int:
        home = self._home(tokens)
        return 1 - home if self.spill_score(tokens, loads) > _SPILL_ABOVE else home

    def choose(self, candidates: Candidates) -> Target:
        return candidates.least_tokens(self._group(candidates) & candidates.free or candidates.free)

    def scores(self, candidates: Candidates, targets: Iterable[Target]) -> list[float]:
        """Active tokens, offset so that every target of the chosen group ranks first."""
        group = self._group(candidates)
        offset = candidates.targets.counts(Target.active_tokens).total(group) + 1
        return [each.active_tokens() + (0 if each.bit & group else offset) for each in targets]

    def fleet_changed(self) -> None:
        self._groups.clear()

    def _home(self, tokens: int) -> int:
        return SHORT if tokens < self._threshold else LONG

    def _group(self, candidates: Candidates) -> TargetSet:
        role = candidates.next_of(candidates.free).engine.role
        key = candidates.demand.pool.name, role
        if key not in self._groups:
            pool, listed = candidates.demand.pool, candidates.targets.listed_names
            engines = sorted(
                (engine for engine in pool.by_role[role] if not engine.halted),
                key=lambda e: (context_limit(e, pool), listed.get(e.name, len(listed)), e.name),
            )
            half, members = (len(engines) + 1) // 2, candidates.targets.members
            self._groups[key] = members(engines[:half]), members(engines[half:])
        short, long = groups = self._groups[key]
        load = candidates.targets.counts(_prompt_tokens).total
        return groups[self.group_for(candidates.demand.prompt.tokens, (load(short), load(long)))]


def _prompt_tokens(target: Target) -> int:
    return target.prompt_tokens + target.tokens_elsewhere
