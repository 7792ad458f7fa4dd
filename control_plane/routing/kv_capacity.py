"""Decides which targets can take a prompt without evicting a live conversation's KV cache.

A target can take the prompt if any of these holds:

- The prompt is the next turn of a conversation that the target still has cached.
- The uncached part of the prompt is small.
- The uncached part fits into the target's free KV capacity.
- Prefill is not the target's bottleneck: it is idle, its evictions have not been seen to cause
  recomputation, or it could recompute all its recent prompts with time to spare.
- The size of the target's KV memory is unknown.

With LRU eviction, a prompt that does not fit makes every live conversation in turn recompute as
many tokens as the prompt adds. That time, which a hold avoids, bounds the hold.
"""

import math
from collections import defaultdict
from weakref import WeakValueDictionary

from control_plane.routing.bitset import TargetSet, numbers_after
from control_plane.routing.demand import Demand
from control_plane.routing.kv.idle_ttl import IdleTtl
from control_plane.routing.kv.memory import KvMemory
from control_plane.routing.kv.size_estimate import SAMPLE_TOKENS
from control_plane.routing.target import Target
from control_plane.routing.targets import Targets
from data_plane.contract.other_attempts import BLOCKS_PER_SAMPLE

# A prompt is small if it adds less than this fraction of a KV memory, or of a typical turn.
_SMALL_OF_MEMORY, _SMALL_OF_TURN = 0.005, 0.125
# A hold lasts at most this many times the recomputation that it avoids.
_HOLD_RECOMPUTATIONS = 3
_UPDATES_PER_REFILL = 100
_MIN_PERIOD, _MAX_PERIOD = 0.02, 1.0
# Of the targets that have the prompt's longest prefix, this many are checked individually.
_MAX_CHECKED = 4
_UNLIMITED_SAMPLES = 2**20 - 1


class KvCapacity:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        #: By base model, because LoRA adapters share their base model's KV memory.
        self._idle_ttls: WeakValueDictionary[str, IdleTtl] = WeakValueDictionary()
        #: The targets with a KV memory that is worth protecting.
        self.protected: TargetSet = 0
        #: The seconds between two updates of all memories.
        self.period = _MAX_PERIOD
        self._next_update = -math.inf

    def configure(self, target: Target) -> None:
        """Give a target a KV memory model of the size that its engine reports."""
        engine, before = target.engine, target.memory
        size, device = engine.profile.kv_memory_tokens, engine.profile.kv_device_tokens
        base = next((model.name for model in engine.profile.models if not model.parent), "")
        idle_ttl = self._idle_ttls.setdefault(base, IdleTtl())
        current = before and (before.engine_tokens, before.device_tokens, before.idle_ttl)
        if current != (size, device, idle_ttl):
            target.memory = KvMemory(size, idle_ttl, device) if size else None
            self._next_update = -math.inf

    def advance(self, now: float) -> None:
        """Once per `period`, recompute the idle TTLs and expire idle turns."""
        if now < self._next_update:
            return
        by_model: defaultdict[IdleTtl, list[tuple[Target, KvMemory]]] = defaultdict(list)
        for target in self._targets.by_number.values():
            if (memory := target.memory) is not None:
                by_model[memory.idle_ttl].append((target, memory))
        self.protected, period = 0, _MAX_PERIOD
        for idle_ttl, members in by_model.items():
            size = sum(memory.size for _, memory in members)
            speeds = [each.backlog.speed for each, _ in members if each.backlog.measured]
            speeds = speeds or [members[0][0].backlog.speed]
            refill_seconds = size / len(members) * len(speeds) / sum(speeds)
            idle_ttl.update(size, refill_seconds, now)
            period = min(period, refill_seconds / _UPDATES_PER_REFILL)
            for target, memory in members:
                memory.advance(now)
                self.protected |= target.bit if memory.is_protected else 0
        self._targets.invalidate(_free_samples)
        # An update reads every target, so a large fleet is updated less often.
        self.period = max(period, _MIN_PERIOD, len(self._targets.by_number) / 1000)
        self._next_update = now + self.period

    def able_to_take(self, demand: Demand, members: TargetSet, may_use_free: bool) -> TargetSet:
        """The members that can take the request.

        `may_use_free` is False while the free capacity is reserved for requests that wait for it.
        """
        if not (protected := members & self.protected) or not demand.prompt.hashes:
            return members
        targets, tokens = self._targets, demand.prompt.tokens
        memory = _memory_of(targets.by_number[protected.bit_length() - 1])
        # A prompt that is too long for the model must reach an engine, to get its error at once.
        if not _small(memory) <= tokens <= (max(demand.pool.context_limits) or memory.size):
            return members
        able = members ^ protected
        if may_use_free:
            able |= targets.counts(_free_samples).at_least(protected, -(-tokens // SAMPLE_TOKENS))
        if rest := members ^ able:
            _, holders = targets.index.longest(demand.prompt.hashes, rest)
            for number in numbers_after(holders, -1, _MAX_CHECKED):
                target = targets.by_number[number]
                if _can_take(target, demand, may_use_free):
                    able |= target.bit
        return able

    def longest_hold(self, demand: Demand, crowded: TargetSet) -> float:
        """The seconds for which it is worth keeping a request from the `crowded` targets."""
        _, holders = self._targets.index.longest(demand.prompt.hashes, crowded)
        target = self._targets.by_number[(holders or crowded).bit_length() - 1]
        idle_ttl = _memory_of(target).idle_ttl
        added = max(demand.prompt.tokens - _cached_samples(target, demand) * SAMPLE_TOKENS, 1)
        recomputed = added / max(idle_ttl.typical_tokens, added)  # As a fraction of the memory.
        return _HOLD_RECOMPUTATIONS * recomputed * idle_ttl.refill_seconds


def _small(memory: KvMemory) -> float:
    return max(_SMALL_OF_MEMORY * memory.size, _SMALL_OF_TURN * memory.idle_ttl.typical_tokens)


def _can_take(target: Target, demand: Demand, may_use_free: bool) -> bool:
    memory, samples = _memory_of(target), demand.prompt.samples
    matched = _cached_samples(target, demand)
    added = demand.prompt.tokens - matched * SAMPLE_TOKENS
    if added < _small(memory) or memory.is_continued_by(samples, matched):
        return True
    return may_use_free and added <= _free_tokens(target)


def _cached_samples(target: Target, demand: Demand) -> int:
    if target.cache.exact:
        return target.cache.match(demand.prompt.hashes) // BLOCKS_PER_SAMPLE
    return _memory_of(target).match(demand.prompt.samples)


def _memory_of(target: Target) -> KvMemory:
    assert target.memory is not None
    return target.memory


def _free_tokens(target: Target) -> float:
    """The capacity for an uncached prompt. An idle target accepts a prompt of any size."""
    if (memory := target.memory) is None or not target.running():
        return math.inf
    return memory.usable - memory.live_tokens


def _free_samples(target: Target) -> int:
    """The target's free KV capacity, in units of `SAMPLE_TOKENS`."""
    return int(min(max(_free_tokens(target) / SAMPLE_TOKENS, 0), _UNLIMITED_SAMPLES))
