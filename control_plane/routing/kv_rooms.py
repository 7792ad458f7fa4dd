"""Which targets can take a prompt without evicting a live conversation.

A target can if the prompt is a warm turn there, if what it adds is small, or if that fits into its
room. One whose memory's size is unknown always can.
"""

import math
from collections import defaultdict
from weakref import WeakValueDictionary

from control_plane.routing.demand import Demand
from control_plane.routing.kv.memory import MARK_TOKENS, Memory
from control_plane.routing.kv.pauses import Pauses
from control_plane.routing.ledger import Account
from control_plane.routing.members import Members, in_turn
from control_plane.routing.targets import Targets
from data_plane.contract.other_attempts import BLOCKS_PER_MARK

# A prompt that adds less than this share of a memory is not worth a wait.
_SMALL_SHARE = 0.005
_LOOKS_PER_REFILL = 100
_SHORTEST_LOOK, _LONGEST_LOOK = 0.02, 1.0
# Of the targets that hold the prompt's longest prefix, so many are looked at one by one.
_SAMPLE = 4
_ENDLESS = 2**20 - 1


class Rooms:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        #: By base model, since its adapters share its memory.
        self._pauses: WeakValueDictionary[str, Pauses] = WeakValueDictionary()
        #: The targets whose memory has a known size, and whose conversations are worth keeping.
        self.guarded: Members = 0
        #: The seconds between two looks at all memories.
        self.period = _LONGEST_LOOK
        self._next_look = -math.inf

    def fit(self, account: Account) -> None:
        """Give a target a memory of the size that its engine reports."""
        engine, before = account.engine, account.memory
        size = engine.profile.kv_memory_tokens
        base = next((model.name for model in engine.profile.models if not model.parent), "")
        pauses = self._pauses.setdefault(base, Pauses())
        if before is None or (before.engine_tokens, before.pauses) != (size, pauses):
            account.memory = Memory(size, pauses) if size else None
            self._next_look = -math.inf

    def advance(self, now: float) -> None:
        """Now and then, learn the pauses anew and let idle turns go stale."""
        if now < self._next_look:
            return
        by_model: defaultdict[Pauses, list[tuple[Account, Memory]]] = defaultdict(list)
        for account in self._targets.by_number.values():
            if (memory := account.memory) is not None:
                by_model[memory.pauses].append((account, memory))
        self.guarded, period = 0, _LONGEST_LOOK
        for pauses, members in by_model.items():
            size = sum(memory.size for _, memory in members)
            speeds = [each.backlog.speed for each, _ in members if each.backlog.measured]
            speeds = speeds or [members[0][0].backlog.speed]
            refill_seconds = size / len(members) * len(speeds) / sum(speeds)
            pauses.reckon(size, refill_seconds, now)
            period = min(period, refill_seconds / _LOOKS_PER_REFILL)
            for account, memory in members:
                memory.age(now)
                self.guarded |= account.bit if pauses.usual else 0
        self._targets.recount(_room_in_marks)
        # A look reads every target, so a large fleet is looked at less often.
        self.period = max(period, _SHORTEST_LOOK, len(self._targets.by_number) / 1000)
        self._next_look = now + self.period

    def open_to(self, demand: Demand, members: Members, may_take_room: bool) -> Members:
        """Those among `members` that can take the request. Room may be promised to others."""
        if not (guarded := members & self.guarded) or not demand.prefix_hashes:
            return members
        targets, tokens = self._targets, demand.prompt_tokens
        size = _memory_of(targets.by_number[guarded.bit_length() - 1]).size
        # One that is too long for the model is to hear so at once.
        if not _SMALL_SHARE * size <= tokens <= (max(demand.pool.context_limits) or size):
            return members
        found = members ^ guarded
        if may_take_room:
            found |= targets.tally(_room_in_marks).at_least(guarded, -(-tokens // MARK_TOKENS))
        if rest := members ^ found:
            _, holders = targets.index.longest(demand.prefix_hashes, rest)
            for number in in_turn(holders, -1, _SAMPLE):
                account = targets.by_number[number]
                if _can_take(account, demand, may_take_room):
                    found |= account.bit
        return found


def _can_take(account: Account, demand: Demand, may_take_room: bool) -> bool:
    memory, marks = _memory_of(account), demand.marks
    if account.cache.exact:
        found = account.cache.match(demand.prefix_hashes) // BLOCKS_PER_MARK
    else:
        found = memory.found(marks)
    added = demand.prompt_tokens - found * MARK_TOKENS
    if added < _SMALL_SHARE * memory.size or memory.is_continued_by(marks, found):
        return True
    return may_take_room and added <= memory.room


def _memory_of(account: Account) -> Memory:
    assert account.memory is not None
    return account.memory


def _room_in_marks(account: Account) -> int:
    room = account.memory.room if account.memory else 0
    return int(min(max(room / MARK_TOKENS, 0), _ENDLESS))
