"""The engines' accounts, and the sets of those that are full, behind or resting."""

import heapq
import math
from collections.abc import Callable, Iterable

from control_plane.fleet.engine import Engine
from control_plane.routing.index import PrefixIndex
from control_plane.routing.ledger import Account
from control_plane.routing.members import Members, Tally, in_turn

_LOOK_AGAIN_SECONDS = 0.025


class Targets:
    """Each change of an account ends in `refresh`, so that a decision only reads the sets."""

    def __init__(self) -> None:
        self.index = PrefixIndex()
        #: Each engine's accounts, one for each of its ranks.
        self.by_engine: dict[Engine, list[Account]] = {}
        self.by_number: dict[int, Account] = {}
        #: The place of each engine that the operator listed, by name.
        self.listed_names: dict[str, int] = {}
        self._bits: dict[Engine, Members] = {}
        self._everyone: Members = 0
        self._tallies: dict[Callable[[Account], int], Tally] = {}
        self._openings: list[tuple[float, int]] = []
        self._troubled: Members = 0
        self._full_engines: Members = 0
        self._full_ranks: Members = 0

        #: At the engine's capacity, or at a rank's share of it.
        self.full: Members = 0
        #: With enough prompts to compute for now.
        self.behind: Members = 0
        #: With a known speed. Only for these can a request be held.
        self.measured: Members = 0
        #: Said "busy" a moment ago.
        self.busy: Members = 0
        #: With a tripped breaker and no probe due, or doubted for its silence.
        self.resting: Members = 0
        #: With a queue inside the engine.
        self.saturated: Members = 0
        #: Running a request that is suspected of crashing engines.
        self.with_suspects: Members = 0

    def add(self, engine: Engine) -> None:
        """Each of its ranks gets the lowest number that is free."""
        accounts = self.by_engine[engine] = []
        for rank in range(engine.ranks) if engine.ranks > 1 else [None]:
            number = (~self._everyone & self._everyone + 1).bit_length() - 1
            account = self.by_number[number] = Account(engine, rank, number, self.index)
            accounts.append(account)
            self._everyone |= account.bit
        self._bits[engine] = sum(account.bit for account in accounts)

    def remove(self, engine: Engine) -> None:
        for account in self.by_engine.pop(engine):
            del self.by_number[account.number]
            account.attached = False
            account.cache.clear()
        self._everyone ^= self._bits.pop(engine)
        self._troubled &= self._everyone
        self._full_engines &= self._everyone
        self._full_ranks &= self._everyone
        self.behind &= self._everyone
        self.full &= self._everyone
        self.saturated &= self._everyone
        self.with_suspects &= self._everyone
        for tally in self._tallies.values():
            tally.stale &= self._everyone

    def share_index(self, blocks: int) -> None:
        """Give each account an equal part of the index."""
        for account in self.by_number.values():
            account.cache.resize(blocks // len(self.by_number))

    def refresh(self, account: Account, now: float) -> None:
        engine, backlog, bit = account.engine, account.backlog, account.bit
        # A lease can outlast its account when the engine's number of ranks changes.
        whole_engine = self._bits.get(engine, 0)
        if engine.full != bool(self._full_engines & whole_engine):
            self._full_engines ^= whole_engine
            self.full = self._full_engines | self._full_ranks
        if engine.saturated_at or self.saturated:
            self.saturated = _with(self.saturated, whole_engine, engine.is_saturated)
        if engine.suspects or self.with_suspects:
            self.with_suspects = _with(self.with_suspects, whole_engine, engine.suspects > 0)
        if not account.attached:
            return
        if account.rank is not None and account.has_its_share != bool(self._full_ranks & bit):
            self._full_ranks ^= bit
            self.full = self._full_engines | self._full_ranks
        if (backlog.measured and backlog.known_until > now) != bool(self.measured & bit):
            self.measured ^= bit
        if backlog.tokens and (opens_at := backlog.opens_at) > now:
            self.behind |= bit
            self._look_again_at(opens_at, account)
        elif self.behind & bit:
            self.behind ^= bit
        if engine.busy_until > now or engine.breaker.tripped or engine.is_doubted:
            self._troubled |= whole_engine
        for tally in self._tallies.values():
            tally.stale |= bit

    def advance(self, now: float) -> None:
        """Apply what time alone has changed."""
        openings = self._openings
        while openings and openings[0][0] <= now:
            due, number = heapq.heappop(openings)
            if (account := self.by_number.get(number)) is None or account.next_look != due:
                continue
            account.next_look = math.inf
            if (opens_at := account.backlog.opens_at) <= now:
                self.behind &= ~account.bit
            else:
                self._look_again_at(opens_at, account)
        self.busy = self.resting = 0
        for account in self.listed(self._troubled) if self._troubled else ():
            engine = account.engine
            if engine.is_doubted or not engine.breaker.admits(now):
                self.resting |= account.bit
            if engine.busy_until > now:
                self.busy |= account.bit
            elif not (engine.breaker.tripped or engine.is_doubted):
                self._troubled ^= account.bit

    def _look_again_at(self, moment: float, account: Account) -> None:
        """An earlier look will plan the next one, so most requests add nothing to the heap."""
        if moment < account.next_look:
            account.next_look = moment
            heapq.heappush(self._openings, (moment, account.number))

    def next_change(self, now: float) -> float:
        """When `advance` may next change a set."""
        opening = self._openings[0][0] if self._openings else math.inf
        return min(opening, now + _LOOK_AGAIN_SECONDS) if self._troubled else opening

    def tally(self, count_of: Callable[[Account], int]) -> Tally:
        """Kept up from its first use on, so that a policy pays only for what it reads."""
        if count_of not in self._tallies:
            self._tallies[count_of] = Tally(lambda n: count_of(self.by_number[n]), self._everyone)
        return self._tallies[count_of]

    def recount(self, count_of: Callable[[Account], int]) -> None:
        """Time alone has changed this count."""
        if count_of in self._tallies:
            self._tallies[count_of].stale = self._everyone

    def members(self, engines: Iterable[Engine], rank: int | None = None) -> Members:
        """All their ranks, or only this one of those that have several."""
        if rank is None:
            return sum(self._bits.get(engine, 0) for engine in engines)
        accounts = (account for engine in engines for account in self.by_engine.get(engine, ()))
        return sum(account.bit for account in accounts if account.rank in (None, rank))

    def listed(self, members: Members) -> list[Account]:
        return [self.by_number[number] for number in in_turn(members, -1, members.bit_count())]


def _with(members: Members, bits: Members, belong: bool) -> Members:
    return members | bits if belong else members & ~bits
