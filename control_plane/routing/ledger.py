"""The ledger: an account for each rank of each engine, and a lease for each attempt on it."""

import math
from typing import NamedTuple

from control_plane.fleet.engine import Engine
from control_plane.routing.backlog import Backlog
from control_plane.routing.demand import Demand
from control_plane.routing.index import Cache, PrefixIndex
from control_plane.routing.kv.memory import Memory, Turn
from control_plane.routing.prompt import BLOCK_TOKENS
from tokenplane.v1.engine_pb2 import Elsewhere
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Role

# A first token's time shows a hit or a miss only if this many tokens are at stake.
_LEAST_TIMED_TOKENS = 2048


class Account:
    """All that routing knows of one target: an engine, or one of its data-parallel ranks.

    Each rank has its own cache and load. Its loads include the work for other replicas.
    """

    def __init__(self, engine: Engine, rank: int | None, number: int, index: PrefixIndex) -> None:
        self.engine = engine
        #: None if the engine has only one.
        self.rank = rank
        self.number = number
        self.bit = 1 << number
        self.cache = Cache(index, self.bit)
        self.backlog = Backlog()
        #: None if the engine does not say how large its KV memory is.
        self.memory: Memory | None = None
        #: When `Targets` will next see whether the backlog has run down.
        self.next_look = math.inf
        self.leases = self.leased_tokens = self.prompt_tokens = 0
        self.attempts_elsewhere = self.tokens_elsewhere = self.prefill_tokens_elsewhere = 0
        self.gives_cached_tokens = False
        self.attached = True
        self.cache.exact = engine.abilities.reports_cache
        self._profile, self._halted = engine.profile, engine.halted
        self.was_paused = engine.condition.paused

    def catch_up(self) -> bool:
        """Take in what the engine has reported, and say whether it bears on who is eligible."""
        engine, before = self.engine, self._profile
        elsewhere, self.was_paused = engine.elsewhere, engine.condition.paused
        if self.rank is not None:
            ranks = elsewhere.ranks
            elsewhere = ranks[self.rank] if self.rank < len(ranks) else Elsewhere()
        self.attempts_elsewhere = elsewhere.attempts
        self.tokens_elsewhere = elsewhere.active_tokens
        self.prefill_tokens_elsewhere = elsewhere.prefill_tokens
        if engine.profile is before and engine.halted == self._halted:
            return False
        self._profile, self._halted = engine.profile, engine.halted
        self.cache.exact = engine.abilities.reports_cache
        if engine.weights_version != before.weights_version and not self.cache.exact:
            self.forget_cache()
        return True

    def forget_cache(self) -> None:
        self.cache.clear()
        if self.memory is not None:
            self.memory.clear()

    @property
    def has_its_share(self) -> bool:
        """Whether a rank runs as much as its part of the engine's capacity."""
        return 0 < self.engine.capacity <= self.running() * self.engine.ranks

    def running(self) -> int:
        return self.leases + self.attempts_elsewhere

    def active_tokens(self) -> int:
        return self.leased_tokens + self.tokens_elsewhere

    def uncached_tokens(self, demand: Demand) -> int:
        return demand.uncached_tokens(self.cache.match(demand.prefix_hashes))


class Lease:
    """Counts from the moment of the choice. `role` is the leg: mixed if it is the whole request."""

    __slots__ = (
        "_claim",
        "_computed",
        "_matched",
        "_turn",
        "account",
        "active_tokens",
        "demand",
        "engine",
        "prefill_tokens",
        "role",
    )

    def __init__(self, account: Account, demand: Demand, role: Role.ValueType, now: float) -> None:
        self.account = account
        self.engine = engine = account.engine
        self.demand = demand
        self.role = role
        self._computed = False
        self._matched, self._claim = 0, None
        if hashes := demand.prefix_hashes:
            self._matched = account.cache.match(hashes)
            self._claim = account.cache.expect(hashes, self._matched)
        self.prefill_tokens = 0
        self._turn: tuple[Memory, Turn] | None = None
        if role == ROLE_DECODE:
            self._claim = None  # Its cached tokens are the prefill engine's.
        else:
            self.prefill_tokens = demand.uncached_tokens(self._matched)
            account.backlog.add(self, self.prefill_tokens, now)
            if (memory := account.memory) is not None and (demand.marks or memory.pauses.usual):
                self._turn = (
                    memory,
                    memory.begin(demand.marks, demand.prompt_tokens, demand.arrived_at),
                )
        output = 0 if role == ROLE_PREFILL else demand.output_tokens
        self.active_tokens = demand.prompt_tokens + output
        engine.leases += 1
        engine.active_tokens += self.active_tokens
        account.leases += 1
        account.leased_tokens += self.active_tokens
        account.prompt_tokens += demand.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """As expected when it was made."""
        return min(self._matched * BLOCK_TOKENS, self.demand.prompt_tokens)

    def prefilled(self, now: float) -> None:
        """The prompt is computed. If the engine gives no cached_tokens, its time tells of them."""
        self._computed = True
        account, backlog, claim = self.account, self.account.backlog, self._claim
        speed, measured = backlog.speed, backlog.measured
        seconds = backlog.finish(self, now)
        if claim is None or seconds is None or not measured or account.gives_cached_tokens:
            return
        on_hit = self.demand.uncached_tokens(claim.end)
        on_miss = self.demand.uncached_tokens(claim.begin)
        if on_miss - on_hit >= max(_LEAST_TIMED_TOKENS, on_hit):
            excess = seconds * speed - (on_hit + on_miss) / 2
            # The prompts behind it may have shared its last step, and so made it look slow.
            if not 0 <= excess <= backlog.tokens:
                account.cache.learn(claim, hit=excess < 0)

    def end(self, usage: Usage | None, now: float) -> None:
        """`usage` is None if the attempt failed."""
        account, demand = self.account, self.demand
        self.engine.leases -= 1
        self.engine.active_tokens -= self.active_tokens
        account.leases -= 1
        account.leased_tokens -= self.active_tokens
        account.prompt_tokens -= demand.prompt_tokens
        if not self._computed:
            account.backlog.drop(self, now)
        computed = self._computed or usage is not None
        if self._turn is not None:
            memory, turn = self._turn
            memory.end(turn, computed, usage.completion_tokens if usage else 0, now)
            if usage is not None and usage.prompt_tokens and demand.marks:
                memory.calibrate(demand.prompt_tokens, usage.prompt_tokens)
        if demand.prefix_hashes:
            account.cache.settle(demand.prefix_hashes[self._matched :], computed, now)
            if usage is not None and self.role != ROLE_DECODE:
                self._learn_from(usage)

    def _learn_from(self, usage: Usage) -> None:
        account, claim = self.account, self._claim
        # Some engines leave the field out on a miss, and some always say 0.
        account.gives_cached_tokens |= usage.cached_tokens > 0
        if claim and account.gives_cached_tokens and usage.prompt_tokens:
            share = usage.cached_tokens / usage.prompt_tokens
            blocks = share * self.demand.prompt_tokens / BLOCK_TOKENS
            account.cache.learn(claim, hit=blocks > (claim.begin + claim.end) / 2)


class Route(NamedTuple):
    """The lease of the engine that answers, and for a split request that of the prefill engine."""

    lease: Lease
    prefill: Lease | None = None
    method: str = ""
