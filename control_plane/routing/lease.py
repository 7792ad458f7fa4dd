"""A lease: the load that one attempt puts on its target, from placement to the attempt's end.

Creating a lease adds the attempt to the target's counters, prefill backlog, prefix cache and KV
memory, so the next placement already sees it. Ending the lease, exactly once, removes the load and
corrects the estimates with the usage that the engine reported.
"""

from typing import NamedTuple

from control_plane.admission.prompt import BLOCK_TOKENS
from control_plane.routing.demand import Demand
from control_plane.routing.kv.memory import KvMemory, Turn
from control_plane.routing.kv.size_estimate import SAMPLE_TOKENS
from control_plane.routing.target import Target
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Role

# TTFT distinguishes a cache hit from a miss only if they differ by at least this many tokens.
_MIN_TIMED_TOKENS = 2048
# The error of a cache hit that is inferred from the prefill time, as a fraction of the prompt.
_TIMING_ERROR = 0.125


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
        self.engine = target.engine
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
            self._begin_prefill(now)
        output = 0 if role == ROLE_PREFILL else demand.facts.output_tokens
        self.active_tokens = demand.prompt.tokens + output
        self._add_load(1)

    def _begin_prefill(self, now: float) -> None:
        target, demand = self.target, self.demand
        memory, samples = target.memory, demand.prompt.samples
        if memory is not None and (samples or memory.idle_ttl.seconds):
            self._turn = memory, memory.begin(samples, demand.prompt.tokens, demand.arrived_at)
        self.prefill_tokens = demand.uncached_tokens(self._expected_hit_blocks())
        target.backlog.add(self, self.prefill_tokens, now)

    def _add_load(self, sign: int) -> None:
        engine, target, tokens = self.engine, self.target, sign * self.active_tokens
        engine.leases += sign
        engine.active_tokens += tokens
        target.leases += sign
        target.leased_tokens += tokens
        target.prompt_tokens += sign * self.demand.prompt.tokens

    def _add_background_load(self, sign: int) -> None:
        engine = self.engine
        engine.leases += sign
        engine.background += sign

    @property
    def cached_tokens(self) -> int:
        """The cache hit that was expected at placement."""
        return min(self._matched * BLOCK_TOKENS, self.demand.prompt.tokens)

    def _expected_hit_blocks(self) -> int:
        """An estimated index lags behind evictions, which the KV memory model may know of."""
        if self._turn is not None and not self.target.cache.exact:
            memory, turn = self._turn
            if memory.estimate.evictions_miss:
                return min(self._matched, (turn.predicted.cached + SAMPLE_TOKENS) // BLOCK_TOKENS)
        return self._matched

    def prefilled(self, now: float) -> None:
        """Record the end of prefill.

        If the engine does not report cached tokens, the prefill time stands in for them.
        """
        self._computed = True
        target, backlog, test = self.target, self.target.backlog, self._capacity_test
        speed, measured = backlog.speed, backlog.measured
        seconds = backlog.finish(self, now)
        if seconds is None or target.reports_cached_tokens:
            return
        # The prompts behind it may have shared its last step, which makes a hit look slow.
        self._check_memory_by_time(seconds, shared_tokens=backlog.tokens)
        if test is None or not measured:
            return
        on_hit = self.demand.uncached_tokens(test.end)
        on_miss = self.demand.uncached_tokens(test.begin)
        if on_miss - on_hit >= max(_MIN_TIMED_TOKENS, on_hit):
            excess = seconds * speed - (on_hit + on_miss) / 2
            if not 0 <= excess <= backlog.tokens:
                target.cache.learn(test, hit=excess < 0)

    def end(self, usage: Usage | None, now: float) -> None:
        """Remove the load. `usage` is None if the attempt failed."""
        target, demand = self.target, self.demand
        self._add_load(-1)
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
        if target.reports_cached_tokens and usage.prompt_tokens:
            cached = usage.cached_tokens / usage.prompt_tokens * self.demand.prompt.tokens
            self._check_memory(cached)
            if test:
                target.cache.learn(test, hit=cached / BLOCK_TOKENS > (test.begin + test.end) / 2)

    def _check_memory_by_time(self, seconds: float, shared_tokens: int) -> None:
        if self._turn is not None:
            tokens, test = self.demand.uncached_tokens(0), self._capacity_test
            seen = max(sum(self._turn[1].predicted), self.cached_tokens)
            new_tokens = tokens - max(seen, test.end * BLOCK_TOKENS if test else 0)
            prefilled = self.target.hit_timing.prefilled_tokens(tokens, new_tokens, seconds)
            if prefilled is not None:
                self._check_memory(tokens - prefilled, shared_tokens + _TIMING_ERROR * tokens)

    def _check_memory(self, cached_tokens: float, error: float = 0) -> None:
        """Compare the real cache hit with what the KV memory model and the index predicted."""
        if self._turn is not None:
            memory, turn = self._turn
            if memory.learn(turn, cached_tokens, error):
                halfway = turn.predicted.cached + turn.predicted.evicted / 2
                self.target.cache.note_tier_hit(was_indexed=self.cached_tokens > halfway)


class Leases(NamedTuple):
    """The leases of one placement."""

    #: On the engine that generates the answer.
    lease: Lease
    #: Set for a prefill/decode pair, with the KV transfer method that both engines support.
    prefill: Lease | None = None
    method: str = ""
