"""A routing target: an engine, or one of its data-parallel ranks, with its cache and its load."""

import math

from control_plane.fleet.engine import Engine
from control_plane.routing.backlog import Backlog
from control_plane.routing.demand import Demand
from control_plane.routing.kv.hit_timing import HitTiming
from control_plane.routing.kv.memory import KvMemory
from control_plane.routing.prefix_index import PrefixCache, PrefixIndex
from tokenplane.v1.engine_pb2 import Elsewhere


class Target:
    def __init__(self, engine: Engine, rank: int | None, number: int, index: PrefixIndex) -> None:
        self.engine = engine
        #: None if the engine has only one rank.
        self.rank = rank
        self.number = number
        self.bit = 1 << number
        #: False once it has been removed. Its leases may end later than that.
        self.attached = True
        self.cache = PrefixCache(index, self.bit)
        self.cache.has_reports = engine.abilities.reports_cache
        self.backlog = Backlog()
        #: None if the engine does not report the size of its KV memory.
        self.memory: KvMemory | None = None
        #: When `Targets` will next check whether the backlog has drained.
        self.next_check = math.inf
        #: Whether the engine has ever reported a cache hit in its usage.
        self.reports_cached_tokens = False
        self.hit_timing = HitTiming()
        # This replica's load, which leases maintain, and that of the other replicas. Background
        # work that can be preempted is counted apart.
        self.leases = self.leased_tokens = self.prompt_tokens = 0
        self.attempts_elsewhere = self.tokens_elsewhere = self.prefill_tokens_elsewhere = 0
        self.background_elsewhere = self.background_tokens_elsewhere = 0
        self.most_background_elsewhere = 0
        # The engine's state at the last `sync`.
        self._profile, self._halted = engine.profile, engine.halted

    def sync(self) -> bool:
        """Copy what the engine has reported. Returns whether its eligibility may have changed."""
        engine, before = self.engine, self._profile
        elsewhere = engine.elsewhere
        if self.rank is not None:
            ranks = elsewhere.ranks
            elsewhere = ranks[self.rank] if self.rank < len(ranks) else Elsewhere()
        background = elsewhere.background
        self.background_elsewhere = background.attempts
        self.background_tokens_elsewhere = background.tokens
        self.most_background_elsewhere = background.most_attempts
        self.attempts_elsewhere = max(elsewhere.attempts - background.attempts, 0)
        self.tokens_elsewhere = elsewhere.active_tokens
        self.prefill_tokens_elsewhere = elsewhere.prefill_tokens
        if engine.profile is before and engine.halted == self._halted:
            return False
        self._profile, self._halted = engine.profile, engine.halted
        self.cache.has_reports = engine.abilities.reports_cache
        if engine.weights_version != before.weights_version and not self.cache.exact:
            self.forget_cache()
        return True

    def forget_cache(self) -> None:
        self.cache.clear()
        if self.memory is not None:
            self.memory.clear()

    @property
    def rank_is_full(self) -> bool:
        """Whether this rank has reached its equal share of the engine's capacity."""
        return 0 < self.engine.capacity <= self.running() * self.engine.ranks

    def running(self) -> int:
        """The interactive attempts of all replicas."""
        return self.leases + self.attempts_elsewhere

    def active_tokens(self) -> int:
        """The prompt tokens and expected output tokens of the attempts of all replicas."""
        return self.leased_tokens + self.tokens_elsewhere

    def uncached_tokens(self, demand: Demand) -> int:
        return demand.uncached_tokens(self.cache.match(demand.prompt.hashes))
