"""A group of engines for short prompts and one for long ones, which spill into each other.

The rule and its constants are those of vllm-ascend's dynamic bucket balancer.
"""

import math
from collections.abc import Iterable

from control_plane.routing.eligibility import context_limit
from control_plane.routing.ledger import Account
from control_plane.routing.members import Members
from control_plane.routing.policies.policy import Offer, Policy
from control_plane.routing.settings import RoutingSettings

SHORT, LONG = 0, 1
_AFFINITY_STRENGTH = 0.1
_SPILL_ABOVE = 0.12


class Bucket(Policy):
    def __init__(self, settings: RoutingSettings) -> None:
        self._threshold = settings.server_group_threshold
        self._widths = self._threshold, settings.max_request_tokens - self._threshold
        self._groups: dict[tuple[str, int], tuple[Members, Members]] = {}

    def spill_score(self, tokens: int, loads: tuple[int, int]) -> float:
        """How much a prompt is drawn away from its own group, from 0 to 1."""
        home = self._home(tokens)
        if loads[1 - home] >= loads[home]:
            return 0.0
        distance = abs(tokens - self._threshold) / (self._widths[1 - home] / 2)
        return (1 - loads[1 - home] / loads[home]) * math.exp(-_AFFINITY_STRENGTH * distance)

    def group_for(self, tokens: int, loads: tuple[int, int]) -> int:
        home = self._home(tokens)
        return 1 - home if self.spill_score(tokens, loads) > _SPILL_ABOVE else home

    def choose(self, offer: Offer) -> Account:
        return offer.least_tokens(self._group(offer) & offer.free or offer.free)

    def scores(self, offer: Offer, accounts: Iterable[Account]) -> list[float]:
        """Active tokens. Those of the other group count on top of all in the chosen one."""
        group = self._group(offer)
        detour = offer.targets.tally(Account.active_tokens).total(group) + 1
        return [each.active_tokens() + (0 if each.bit & group else detour) for each in accounts]

    def fleet_changed(self) -> None:
        self._groups.clear()

    def _home(self, tokens: int) -> int:
        return SHORT if tokens < self._threshold else LONG

    def _group(self, offer: Offer) -> Members:
        role = offer.next_of(offer.free).engine.role
        key = offer.demand.pool.name, role
        if key not in self._groups:
            pool, listed = offer.demand.pool, offer.targets.listed_names
            engines = sorted(
                (engine for engine in pool.by_role[role] if not engine.halted),
                key=lambda e: (context_limit(e, pool), listed.get(e.name, len(listed)), e.name),
            )
            half, members = (len(engines) + 1) // 2, offer.targets.members
            self._groups[key] = members(engines[:half]), members(engines[half:])
        short, long = groups = self._groups[key]
        load = offer.targets.tally(_prompt_tokens).total
        return groups[self.group_for(offer.demand.prompt_tokens, (load(short), load(long)))]


def _prompt_tokens(account: Account) -> int:
    return account.prompt_tokens + account.tokens_elsewhere
