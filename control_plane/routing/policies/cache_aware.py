"""The engine where a request costs the fleet least, in seconds.

    load  = its prefill backlog + the request's own prefill + what it does to running answers
    price = 8 x the time to compute again what another engine has cached, less the prefix's regret

Computing a prefix again also delays every later request and pushes another prefix out of the
cache, hence the high price. But a copy of a hot prefix pays off many times. So the load that
requests put up with to reach a prefix is noted as its regret, and once that covers the price, the
next one makes a copy (the rent-or-buy rule).
"""

from collections import OrderedDict
from collections.abc import Iterable

from control_plane.routing.backlog import DEFAULT_SPEED
from control_plane.routing.ledger import Account
from control_plane.routing.members import in_turn
from control_plane.routing.policies.policy import Offer, Policy

_PRICE = 8.0
# A request's regret also stands for the requests that will come after it.
_REGRET_WEIGHT = 4.0
# A prefill stalls the running answers: on an engine with the mean number, this share is added.
_STALL = 0.3
# Each running request weighs as much as this many tokens of backlog.
_RUNNING_TOKENS = 50
# Of an entry beyond a cache's horizon, this share counts as cached.
_DOUBTFUL = 0.1
# Speeds that differ by less than this share, or this time for the request, count as equal.
_NOISE, _NOISE_SECONDS = 0.1, 0.01
# Taken from each kind of candidate, whatever the size of the fleet.
_SAMPLE = 4
_MOST_REGRETS = 10_000


class CacheAware(Policy):
    holds = True

    def __init__(self) -> None:
        #: Seconds, by the hash at which requests leave the cached prefix.
        self._regrets: OrderedDict[int, float] = OrderedDict()

    def choose(self, offer: Offer) -> Account:
        targets, hashes, free = offer.targets, offer.demand.prefix_hashes, offer.free
        ready = free & ~(targets.behind | targets.saturated)
        candidates = ready or free
        numbers = in_turn(candidates, offer.last, _SAMPLE if ready else 2 * _SAMPLE)
        blocks, holders = targets.index.longest(hashes, free)
        if blocks:
            if ready_holders := holders & ready or targets.index.longest(hashes, ready)[1]:
                numbers += in_turn(ready_holders, offer.last, _SAMPLE)
            numbers += in_turn(holders & ~ready, offer.last, _SAMPLE)
        accounts = [targets.by_number[number] for number in dict.fromkeys(numbers)]
        loads, repeats = self._costs(offer, accounts, blocks)
        if not any(repeats):
            return accounts[loads.index(min(loads))]
        prefix = hashes[blocks - 1]
        scores = self._scores(loads, repeats, prefix)
        best = scores.index(min(scores))
        if offer.binding:
            regret = self._regrets.pop(prefix, 0.0) + loads[best] - min(loads)
            if regret and not repeats[best]:
                self._regrets[prefix] = regret
                if len(self._regrets) > _MOST_REGRETS:
                    self._regrets.popitem(last=False)
        return accounts[best]

    def scores(self, offer: Offer, accounts: Iterable[Account]) -> list[float]:
        hashes = offer.demand.prefix_hashes
        blocks, _ = offer.targets.index.longest(hashes, offer.free)
        loads, repeats = self._costs(offer, list(accounts), blocks)
        return self._scores(loads, repeats, hashes[blocks - 1]) if blocks else loads

    def _scores(self, loads: list[float], repeats: list[float], prefix: int) -> list[float]:
        credit = _REGRET_WEIGHT * self._regrets.get(prefix, 0.0)
        return [
            load + max(_PRICE * repeat - credit, 0)
            for load, repeat in zip(loads, repeats, strict=True)
        ]

    def _costs(
        self, offer: Offer, accounts: list[Account], blocks: int
    ) -> tuple[list[float], list[float]]:
        """For each engine its load, and the seconds that it computes more than the best cache."""
        now, demand = offer.now, offer.demand
        tokens: float = demand.uncached_tokens(0)
        uncached = [_uncached(each, offer) for each in accounts] if blocks else ()
        if uncached:
            tokens = min(uncached)
        known = [each.backlog.speed for each in accounts if each.backlog.known_until > now]
        typical = sum(known) / len(known) if known else DEFAULT_SPEED
        counts = [each.running() for each in accounts]
        stall = _STALL / (sum(counts) / len(counts) + 1)
        usual = tokens / typical
        loads = []
        for account, running in zip(accounts, counts, strict=True):
            backlog = account.backlog
            own = tokens / backlog.speed
            if backlog.known_until <= now or abs(own - usual) < _NOISE * usual + _NOISE_SECONDS:
                own = usual
            others = account.prefill_tokens_elsewhere + _RUNNING_TOKENS * running
            wait = backlog.clear_at - now if backlog.clear_at > now else 0
            loads.append(wait + others / typical + own * (1 + stall * (running + 1)))
        return loads, [(each - tokens) / typical for each in uncached]


def _uncached(account: Account, offer: Offer) -> float:
    demand, cache = offer.demand, account.cache
    sure = account.uncached_tokens(demand)
    if not cache.has_horizon:
        return sure
    return sure - _DOUBTFUL * (sure - demand.uncached_tokens(cache.known(demand.prefix_hashes)))
