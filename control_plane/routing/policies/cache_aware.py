"""Picks the target on which a request costs the fleet the least time.

    score = load + max(8 x recompute time - 4 x the prefix's regret, 0)
    load  = prefill backlog + the request's own prefill + the delay to running answers
            + the wait for GPU memory

A request that does not fit into the GPU's memory beside the running ones waits in the engine, and
blocks those behind it. That wait is estimated as the time to prefill the tokens that do not fit.

The recompute time is the time to prefill what another target already has cached. It is weighted
heavily, because recomputing also delays every later request and evicts another prefix. But a second
copy of a popular prefix pays off many times. So whenever a request accepts extra load to reach a
cached prefix, that load is added to the prefix's regret. Once the regret covers the penalty, the
next request creates a copy. This is the rent-or-buy (ski rental) rule.
"""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial

from control_plane.routing.backlog import DEFAULT_SPEED
from control_plane.routing.bitset import nth, numbers_after
from control_plane.routing.demand import Demand
from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.target import Target

_RECOMPUTE_WEIGHT = 8.0
# One request's regret also stands for the requests that will follow it.
_REGRET_WEIGHT = 4.0
# A prefill delays running answers. This fraction of its time is added at the average batch size.
_DECODE_DELAY = 0.3
# Each running request counts as this many tokens of backlog.
_RUNNING_TOKENS = 50
# The assumed chance that a block beyond a cache's estimated capacity is still cached.
_STALE_HIT_CHANCE = 0.1
# Prefill times that differ by less than this fraction plus these seconds count as equal.
_NOISE, _NOISE_SECONDS = 0.1, 0.01
# Only this many targets of each kind are scored, whatever the size of the fleet.
_SAMPLE = 4
_MAX_REGRETS = 10_000


class CacheAware(Policy):
    holds = True

    def __init__(self) -> None:
        #: In seconds, by the hash of the last cached block of the prefix.
        self._regrets: OrderedDict[int, float] = OrderedDict()
        self._turn = 0

    def choose(self, candidates: Candidates) -> Target:
        targets, free, last = candidates.targets, candidates.free, candidates.last
        if free.bit_count() > 2 * _SAMPLE:
            last = self._next_start(candidates)
        hashes = candidates.demand.prompt.hashes
        ready = free & ~(targets.backlogged | targets.saturated)
        numbers = numbers_after(ready or free, last, _SAMPLE if ready else 2 * _SAMPLE)
        blocks, holders = targets.index.longest(hashes, free)
        if blocks:
            if ready_holders := holders & ready or targets.index.longest(hashes, ready)[1]:
                numbers += numbers_after(ready_holders, last, _SAMPLE)
            numbers += numbers_after(holders & ~ready, last, _SAMPLE)
        sampled = [targets.by_number[number] for number in dict.fromkeys(numbers)]
        loads, recomputes = self._costs(candidates, sampled, blocks)
        if not any(recomputes):
            return sampled[loads.index(min(loads))]
        prefix = hashes[blocks - 1]
        scores = self._scores(loads, recomputes, prefix)
        best = scores.index(min(scores))
        # A request that recomputes the prefix has made the copy, which settles the regret.
        regret = self._regrets.get(prefix, 0.0) + loads[best] - min(loads)
        candidates.on_commit.append(
            partial(self._set_regret, prefix, 0.0 if recomputes[best] else regret)
        )
        return sampled[best]

    def scores(self, candidates: Candidates, targets: Iterable[Target]) -> list[float]:
        hashes = candidates.demand.prompt.hashes
        blocks, _ = candidates.targets.index.longest(hashes, candidates.free)
        loads, recomputes = self._costs(candidates, list(targets), blocks)
        return self._scores(loads, recomputes, hashes[blocks - 1]) if blocks else loads

    def _next_start(self, candidates: Candidates) -> int:
        """Where the sample of a large fleet starts. It moves on by one target for each request.

        The last pick would not do: cache hits keep it among the busy targets, so the sample would
        never reach the idle ones. The first start is random, so that replicas do not move together.
        """
        count = candidates.free.bit_count()
        turn = self._turn or candidates.rng.randrange(count)
        candidates.on_commit.append(partial(setattr, self, "_turn", turn + 1))
        return nth(candidates.free, turn % count)

    def _set_regret(self, prefix: int, seconds: float) -> None:
        self._regrets.pop(prefix, None)
        if seconds:
            self._regrets[prefix] = seconds
            if len(self._regrets) > _MAX_REGRETS:
                self._regrets.popitem(last=False)

    def _scores(self, loads: list[float], recomputes: list[float], prefix: int) -> list[float]:
        credit = _REGRET_WEIGHT * self._regrets.get(prefix, 0.0)
        return [
            load + max(_RECOMPUTE_WEIGHT * recompute - credit, 0)
            for load, recompute in zip(loads, recomputes, strict=True)
        ]

    def _costs(
        self, candidates: Candidates, targets: list[Target], blocks: int
    ) -> tuple[list[float], list[float]]:
        """Each target's load and recompute time, in seconds. `blocks` is the longest match."""
        now, demand = candidates.now, candidates.demand
        tokens: float = demand.uncached_tokens(0)
        uncached = [_expected_uncached(each, demand) for each in targets] if blocks else ()
        if uncached:
            tokens = min(uncached)
        speeds = [each.backlog.speed for each in targets if each.backlog.known_until > now]
        mean_speed = sum(speeds) / len(speeds) if speeds else DEFAULT_SPEED
        counts = [each.running() for each in targets]
        delay = _DECODE_DELAY / (sum(counts) / len(counts) + 1)
        usual = tokens / mean_speed
        loads = []
        for target, running in zip(targets, counts, strict=True):
            backlog = target.backlog
            own = tokens / backlog.speed
            if backlog.known_until <= now or abs(own - usual) < _NOISE * usual + _NOISE_SECONDS:
                own = usual
            others = target.prefill_tokens_elsewhere + _RUNNING_TOKENS * running
            wait = backlog.clear_at - now if backlog.clear_at > now else 0
            if target.memory is not None:
                others += target.memory.gpu_shortfall(target.active_tokens() + demand.prompt.tokens)
            loads.append(wait + others / mean_speed + own * (1 + delay * (running + 1)))
        return loads, [(each - tokens) / mean_speed for each in uncached]


def _expected_uncached(target: Target, demand: Demand) -> float:
    uncached = target.uncached_tokens(demand)
    if not target.cache.has_estimate:
        return uncached
    at_best = demand.uncached_tokens(target.cache.known(demand.prompt.hashes))
    return uncached - _STALE_HIT_CHANCE * (uncached - at_best)
