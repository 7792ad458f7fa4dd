"""The requests that wait for an engine: their order, their time limit, and their refusal."""

import math
from collections.abc import Callable
from typing import Protocol

from control_plane.fleet.registry import Pool
from control_plane.routing.demand import Demand
from control_plane.routing.overload import Line
from control_plane.routing.queue import Queue
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.waiter import Waiter, lane_of
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Clock, Timer
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT, REASON_UNAVAILABLE

_LONGEST_PATIENCE = 10.0
# A request lets shorter ones pass for this many times its own prefill.
_HANDICAP = 3.0
_LOOK_SECONDS = 0.25
# A client has given up because of the queue if it waited so long, and for this share of its time.
_LONG_WAIT, _LONG_SHARE = 1.0, 1 / 3
# The ranks within a lane.
_IN_TURN, _NEWEST_FIRST, _LEFT_BEHIND = range(3)

_LineKey = tuple[Pool, int, str]


class Placer(Protocol):
    settings: RoutingSettings

    def place(self, waiter: Waiter, may_hold: bool = True) -> bool:
        """Send a request if it can be, and then remove it here."""

    def ready(self, pool: Pool) -> bool: ...

    def is_up(self, pool: Pool) -> bool: ...


class EngineWait:
    def __init__(self, placer: Placer, clock: Clock) -> None:
        self._placer, self._clock = placer, clock
        self.queue: Queue[Waiter] = Queue()
        #: Those that wait, each with the end of its time.
        self.waiters: dict[Waiter, Timer] = {}
        self._lines: dict[_LineKey, Line] = {}
        self._line_of: dict[Waiter, Line] = {}
        self._next_look: Timer | None = None

    def add(self, waiter: Waiter, tokens: float, prefill_seconds: float) -> None:
        """In an overload this refuses another request of its team."""
        demand, now = waiter.demand, self._clock.now()
        since = demand.waiting_since
        due = _IN_TURN, since + min(_HANDICAP * prefill_seconds, 2 * self._patience())
        line = self._join_line(waiter, now)
        if line is not None and line.is_overloaded:
            # A low class gets its turns by the time for which its whole line has had none.
            due, since = (_NEWEST_FIRST, -since), line.served_at
        self.queue.add(waiter, lane_of(waiter), due, since, tokens)
        self._set_timer(waiter)
        waiter.queued(True)
        for other in line.pushed_out(now) if line is not None else ():
            self._shed(other)

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        """Safe to call for a request that does not wait here."""
        if timer := self.waiters.pop(waiter, None):
            timer.cancel()
            self.queue.remove(waiter)
            demand, now = waiter.demand, self._clock.now()
            demand.queued_seconds = now - demand.waiting_since
            if (line := self._line_of.pop(waiter, None)) is not None:
                line.remove(waiter, has_started, now)
                self._drop_if_done(_key_of(demand), line)

    def serve(self) -> None:
        self.queue.serve(self._clock.now(), self._patience(), self._placer.place)

    def full(self, demand: Demand) -> Failure:
        """The refusal for a request that has no place in the queue."""
        why = "the queue is full (--max-queue, or --max-concurrency)"
        return Failure(REASON_OVER_LIMIT, why, retry_after=self._retry_after(demand))

    def expected_seconds(self, demand: Demand) -> float:
        """How long the last in its line will wait, or 0 if that is not known yet."""
        line = self._lines.get(_key_of(demand))
        return 0 if line is None or line.highest_rate(0) == math.inf else len(line) / line.rate

    def gave_up(self, demand: Demand) -> None:
        """A client has left, or its deadline has passed."""
        life = self._clock.now() - demand.arrived_at
        if demand.queued_seconds >= max(_LONG_WAIT, _LONG_SHARE * life):
            self._note_trouble(demand)

    def bounced(self, demand: Demand) -> None:
        if demand.queued_seconds and (line := self._lines.get(_key_of(demand))) is not None:
            line.bounced()

    def engines_changed(self, serves: Callable[[Pool], bool]) -> None:
        for (pool, _, _), line in self._lines.items():
            if serves(pool):
                line.measure_anew()

    # The time limit

    def _patience(self) -> float:
        longest = self._placer.settings.max_waiting_time
        return _LONGEST_PATIENCE if longest < 0 else min(longest / 3, _LONGEST_PATIENCE)

    def _set_timer(self, waiter: Waiter) -> None:
        longest = self._placer.settings.max_waiting_time
        left = waiter.demand.waiting_since + longest - self._clock.now()
        delay = max(left, 0) if longest >= 0 else _LONGEST_PATIENCE
        self.waiters[waiter] = self._clock.call_later(delay, lambda: self._expire(waiter))

    def _expire(self, waiter: Waiter) -> None:
        """One that is only held for a backlog is sent, and waits on inside an engine."""
        demand, longest = waiter.demand, self._placer.settings.max_waiting_time
        if longest >= 0 and self._placer.place(waiter, may_hold=False):
            return
        if longest < 0 or demand.pool.is_paused:
            self.waiters[waiter] = self._clock.call_later(1, lambda: self._expire(waiter))
        else:
            name = repr(demand.pool.name)
            why = f"all engines of {name} are busy: none was free"
            if not self._placer.is_up(demand.pool):
                why = f"no engine of {name} is up: none came"
            self._refuse(waiter, f"{why} within {longest:g} s")

    def restart_waits(self, serves: Callable[[Pool], bool]) -> None:
        """A pause has ended, and its time does not count."""
        for waiter, timer in self.waiters.items():
            if serves(waiter.demand.pool):
                timer.cancel()
                waiter.demand.waiting_since = self._clock.now()
                self._set_timer(waiter)

    # Overload

    def _join_line(self, waiter: Waiter, now: float) -> Line | None:
        if waiter.demand.is_owed or not self._sheds():
            return None
        if (line := self._lines.get(key := _key_of(waiter.demand))) is None:
            line = self._lines[key] = Line(now)
        line.add(waiter, now)
        self._line_of[waiter] = line
        if self._next_look is None:
            self._next_look = self._clock.call_later(_LOOK_SECONDS, self._look)
        line.is_overloaded = line.is_overloaded and self._is_at_work(waiter.demand.pool)
        return line

    def _sheds(self) -> bool:
        settings = self._placer.settings
        return settings.shed_overload and settings.max_waiting_time >= 0

    def _is_at_work(self, pool: Pool) -> bool:
        """To wait for a model that is paused, or has no engine just now, is not overload."""
        return self._placer.ready(pool) and not pool.is_paused

    def _look(self) -> None:
        now, by_pool = self._clock.now(), dict[Pool, list[Line]]()
        for key, line in list(self._lines.items()):
            line.advance(now)
            self._drop_if_done(key, line)
            by_pool.setdefault(key[0], []).append(line)
        self._next_look = self._clock.call_later(_LOOK_SECONDS, self._look) if self._lines else None
        for pool, lines in by_pool.items():
            if self._sheds() and self._is_at_work(pool):
                self._shed_the_late(lines, sum(engine.leases for engine in pool.engines), now)

    def _shed_the_late(self, lines: list[Line], running: int, now: float) -> None:
        rates = [line.highest_rate(running) for line in lines]
        service = running / sum(rates)  # Little's law.
        longest = self._placer.settings.max_waiting_time
        for line, rate in zip(lines, rates, strict=True):
            for waiter in line.too_late(rate, longest, service, now) if rate < math.inf else ():
                self._shed(waiter)

    def _shed(self, waiter: Waiter) -> None:
        if waiter in self.waiters:
            name = waiter.demand.pool.name
            self._refuse(waiter, f"all engines of {name!r} are busy: the model is overloaded")

    def _refuse(self, waiter: Waiter, why: str) -> None:
        demand = waiter.demand
        is_overload = self._note_trouble(demand)
        retry_after = self._retry_after(demand) if is_overload else 0
        self.remove(waiter)
        waiter.refuse(Failure(REASON_UNAVAILABLE, why, retry_after=retry_after))

    def _note_trouble(self, demand: Demand) -> bool:
        line = self._lines.get(_key_of(demand))
        if line is None or not self._is_at_work(demand.pool):
            return False
        for waiter in line.note_trouble(self._clock.now()):
            self.queue.move(waiter, (_LEFT_BEHIND, waiter.demand.waiting_since))
        return True

    def _retry_after(self, demand: Demand) -> float:
        line = self._lines.get(_key_of(demand))
        longest = self._placer.settings.max_waiting_time
        return 0 if line is None else line.retry_after(longest, self._clock.now())

    def _drop_if_done(self, key: _LineKey, line: Line) -> None:
        """So each burst is judged by its own requests."""
        if not (len(line) or line.is_overloaded):
            del self._lines[key]


def _key_of(demand: Demand) -> _LineKey:
    return demand.pool, *demand.share
