"""All routing targets, and the bitsets of those that are full, backlogged or unhealthy.

The sets are maintained incrementally, so that a placement only reads them. `refresh` must follow
every change to a target, and `advance` applies the changes that the passage of time causes.
"""

import heapq
import math
from collections.abc import Callable, Iterable

from control_plane.fleet.engine import Engine
from control_plane.routing.bitset import BitSlicedCounts, TargetSet, numbers_after
from control_plane.routing.demand import Demand
from control_plane.routing.prefix_index import PrefixIndex
from control_plane.routing.target import Target

# How often the queue polls while an engine is busy or unhealthy, since either can simply expire.
_POLL_SECONDS = 0.025


class Targets:
    def __init__(self) -> None:
        self.index = PrefixIndex()
        #: Each engine's targets, one per rank.
        self.by_engine: dict[Engine, list[Target]] = {}
        self.by_number: dict[int, Target] = {}
        #: The position of each engine name in the operator's list of upstreams.
        self.listed_names: dict[str, int] = {}
        self._bits: dict[Engine, TargetSet] = {}
        self._all: TargetSet = 0
        self._counts: dict[Callable[[Target], int], BitSlicedCounts] = {}
        #: A heap of the times at which backlogs should have drained, with the targets' numbers.
        self._checks: list[tuple[float, int]] = []
        #: The targets that may be busy or unhealthy. `advance` evaluates only these.
        self._watched: TargetSet = 0
        self._full_engines: TargetSet = 0
        self._full_ranks: TargetSet = 0

        #: At the engine's capacity, or at a rank's share of it.
        self.full: TargetSet = 0
        #: With enough prompts to prefill for now.
        self.backlogged: TargetSet = 0
        #: With a known prefill speed. A request is held for a backlog only on these.
        self.measured: TargetSet = 0
        #: Answered "busy" a moment ago.
        self.busy: TargetSet = 0
        #: Degraded, or with a tripped circuit breaker and no probe due.
        self.unhealthy: TargetSet = 0
        #: Queueing requests inside the engine.
        self.saturated: TargetSet = 0
        #: Running a request that is suspected of crashing engines.
        self.with_suspects: TargetSet = 0

    def add(self, engine: Engine) -> None:
        """Create a target for each of the engine's ranks, with the lowest free number."""
        targets = self.by_engine[engine] = []
        for rank in range(engine.ranks) if engine.ranks > 1 else [None]:
            number = (~self._all & self._all + 1).bit_length() - 1
            target = self.by_number[number] = Target(engine, rank, number, self.index)
            targets.append(target)
            self._all |= target.bit
        self._bits[engine] = sum(target.bit for target in targets)

    def remove(self, engine: Engine) -> None:
        for target in self.by_engine.pop(engine):
            del self.by_number[target.number]
            target.attached = False
            target.cache.clear()
        self._all ^= self._bits.pop(engine)
        self._watched &= self._all
        self._full_engines &= self._all
        self._full_ranks &= self._all
        self.backlogged &= self._all
        self.full &= self._all
        self.saturated &= self._all
        self.with_suspects &= self._all
        for counts in self._counts.values():
            counts.stale &= self._all

    def divide_index(self, blocks: int) -> None:
        """Give each target an equal part of the prefix index's size limit."""
        for target in self.by_number.values():
            target.cache.resize(blocks // len(self.by_number))

    def refresh(self, target: Target, now: float) -> None:
        """Recompute the target's membership of each set."""
        engine, backlog, bit = target.engine, target.backlog, target.bit
        health = engine.health
        # A lease can outlast its target when the engine's number of ranks changes.
        whole_engine = self._bits.get(engine, 0)
        if engine.full != bool(self._full_engines & whole_engine):
            self._full_engines ^= whole_engine
            self.full = self._full_engines | self._full_ranks
        if health.saturated_at or self.saturated:
            self.saturated = _with(self.saturated, whole_engine, engine.is_saturated)
        if health.suspects or self.with_suspects:
            self.with_suspects = _with(self.with_suspects, whole_engine, health.suspects > 0)
        if not target.attached:
            return
        if target.rank is not None and target.rank_is_full != bool(self._full_ranks & bit):
            self._full_ranks ^= bit
            self.full = self._full_engines | self._full_ranks
        if (backlog.measured and backlog.known_until > now) != bool(self.measured & bit):
            self.measured ^= bit
        if backlog.tokens and (ready_at := backlog.ready_at) > now:
            self.backlogged |= bit
            self._check_at(ready_at, target)
        elif self.backlogged & bit:
            self.backlogged ^= bit
        if health.busy_until > now or health.tripped or health.degraded:
            self._watched |= whole_engine
        for counts in self._counts.values():
            counts.stale |= bit

    def advance(self, now: float) -> None:
        """Update the sets for backlogs that have drained and cooldowns that have expired."""
        checks = self._checks
        while checks and checks[0][0] <= now:
            due, number = heapq.heappop(checks)
            if (target := self.by_number.get(number)) is None or target.next_check != due:
                continue
            target.next_check = math.inf
            if (ready_at := target.backlog.ready_at) <= now:
                self.backlogged &= ~target.bit
            else:
                self._check_at(ready_at, target)
        self.busy = self.unhealthy = 0
        for target in self.listed(self._watched) if self._watched else ():
            health = target.engine.health
            if health.degraded or (health.tripped and now < health.probe_at):
                self.unhealthy |= target.bit
            if health.busy_until > now:
                self.busy |= target.bit
            elif not (health.tripped or health.degraded):
                self._watched ^= target.bit

    def _check_at(self, when: float, target: Target) -> None:
        # An earlier check schedules the next one, so most requests add nothing to the heap.
        if when < target.next_check:
            target.next_check = when
            heapq.heappush(self._checks, (when, target.number))

    def next_change(self, now: float) -> float:
        """The earliest time at which `advance` may change a set."""
        check = self._checks[0][0] if self._checks else math.inf
        return min(check, now + _POLL_SECONDS) if self._watched else check

    def counts(self, count_of: Callable[[Target], int]) -> BitSlicedCounts:
        """`count_of` for all targets. It is maintained only once a policy has asked for it."""
        if count_of not in self._counts:
            by_number = self.by_number
            self._counts[count_of] = BitSlicedCounts(lambda n: count_of(by_number[n]), self._all)
        return self._counts[count_of]

    def invalidate(self, count_of: Callable[[Target], int]) -> None:
        """Mark a count as stale on all targets, for one that changes as time passes."""
        if count_of in self._counts:
            self._counts[count_of].stale = self._all

    def least_uncached(self, demand: Demand, members: TargetSet) -> int:
        """The tokens to prefill on the member that has the longest prefix of the prompt."""
        _, holders = self.index.longest(demand.prompt.hashes, members)
        if not holders:
            return demand.uncached_tokens(0)
        return self.by_number[holders.bit_length() - 1].uncached_tokens(demand)

    def members(self, engines: Iterable[Engine], rank: int | None = None) -> TargetSet:
        """The engines' targets. With `rank`, only that rank of an engine that has several."""
        if rank is None:
            return sum(self._bits.get(engine, 0) for engine in engines)
        targets = (target for engine in engines for target in self.by_engine.get(engine, ()))
        return sum(target.bit for target in targets if target.rank in (None, rank))

    def listed(self, members: TargetSet) -> list[Target]:
        return [self.by_number[n] for n in numbers_after(members, -1, members.bit_count())]


def _with(members: TargetSet, bits: TargetSet, included: bool) -> TargetSet:
    return members | bits if included else members & ~bits
