"""A lease: the load that one attempt puts on its target, from placement to the attempt's end.

Creating a lease adds the attempt to the target's counters, prefill backlog, prefix cache and KV
memory, so the next placement already sees it. Ending the lease, exactly once, removes the load and
corrects the estimates with the usage that the engine reported.
"""

from typing import NamedTuple

from control_plane.admission.prompt import BLOCK_TOKENS
from control_plane.routing.demand import Demand
from control_plane.routing.kv.memory import KvMemory, Turn
from control_plane.routing.target import Target
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Role

# TTFT distinguishes a cache hit from a miss only if they differ by at least this many tokens.
_MIN_TIMED_TOKENS = 2048


class Lease:
    """`role` is ROLE_MIXED for a whole request, or else the leg of a prefill/decode pair."""

    __slots__ = (
        "_capacity_test",
        "_computed",
        "_matched",
        "_turn",
        "active_tokens",
        "demand",
        "engine",
        "prefill_tokens",
        "role",
        "target",
    )

    def __init__(self, target: Target, demand: Demand, role: Role.ValueType, now: float) -> None:
        self.target = target
        self.engine = engine = target.engine
        self.demand = demand
        self.role = role
        self._computed = False
        self._matched, self._capacity_test = 0, None
        if hashes := demand.prompt.hashes:
            self._matched = target.cache.match(hashes)
            self._capacity_test = target.cache.expect(hashes, self._matched)
        self.prefill_tokens = 0
        self._turn: tuple[KvMemory, Turn] | None = None
        if role == ROLE_DECODE:
            self._capacity_test = None  # A decode engine reports the prefill engine's cache hits.
        else:
            self.prefill_tokens = demand.uncached_tokens(self._matched)
            target.backlog.add(self, self.prefill_tokens, now)
            memory, samples = target.memory, demand.prompt.samples
            if memory is not None and (samples or memory.idle_ttl.seconds):
                self._turn = memory, memory.begin(samples, demand.prompt.tokens, demand.arrived_at)
        output = 0 if role == ROLE_PREFILL else demand.facts.output_tokens
        self.active_tokens = demand.prompt.tokens + output
        engine.leases += 1
        engine.active_tokens += self.active_tokens
        target.leases += 1
        target.leased_tokens += self.active_tokens
        target.prompt_tokens += demand.prompt.tokens

    @property
    def cached_tokens(self) -> int:
        """The cache hit that was expected at placement."""
        return min(self._matched * BLOCK_TOKENS, self.demand.prompt.tokens)

    def prefilled(self, now: float) -> None:
        """Record the end of prefill.

        If the engine does not report cached tokens, the prefill time decides the capacity test.
        """
        self._computed = True
        target, backlog, test = self.target, self.target.backlog, self._capacity_test
        speed, measured = backlog.speed, backlog.measured
        seconds = backlog.finish(self, now)
        if test is None or seconds is None or not measured or target.reports_cached_tokens:
            return
        on_hit = self.demand.uncached_tokens(test.end)
        on_miss = self.demand.uncached_tokens(test.begin)
        if on_miss - on_hit >= max(_MIN_TIMED_TOKENS, on_hit):
            excess = seconds * speed - (on_hit + on_miss) / 2
            # The prompts behind it may have shared its last step, which makes a hit look slow.
            if not 0 <= excess <= backlog.tokens:
                target.cache.learn(test, hit=excess < 0)

    def end(self, usage: Usage | None, now: float) -> None:
        """Remove the load. `usage` is None if the attempt failed."""
        target, demand = self.target, self.demand
        self.engine.leases -= 1
        self.engine.active_tokens -= self.active_tokens
        target.leases -= 1
        target.leased_tokens -= self.active_tokens
        target.prompt_tokens -= demand.prompt.tokens
        if not self._computed:
            target.backlog.drop(self, now)
        computed = self._computed or usage is not None
        if self._turn is not None:
            memory, turn = self._turn
            memory.end(turn, computed, usage.completion_tokens if usage else 0, now)
            if usage is not None and usage.prompt_tokens and demand.prompt.samples:
                memory.calibrate(demand.prompt.tokens, usage.prompt_tokens)
        if demand.prompt.hashes:
            target.cache.settle(demand.prompt.hashes[self._matched :], computed, now)
            if usage is not None and self.role != ROLE_DECODE:
                self._learn_from(usage)

    def _learn_from(self, usage: Usage) -> None:
        target, test = self.target, self._capacity_test
        # Some engines omit the field on a miss and some always report 0, so only a hit is proof.
        target.reports_cached_tokens |= usage.cached_tokens > 0
        if test and target.reports_cached_tokens and usage.prompt_tokens:
            hit_ratio = usage.cached_tokens / usage.prompt_tokens
            blocks = hit_ratio * self.demand.prompt.tokens / BLOCK_TOKENS
            target.cache.learn(test, hit=blocks > (test.begin + test.end) / 2)


class Leases(NamedTuple):
    """The leases of one placement."""

    #: On the engine that generates the answer.
    lease: Lease
    #: Set for a prefill/decode pair, with the KV transfer method that both engines support.
    prefill: Lease | None = None
    method: str = ""
