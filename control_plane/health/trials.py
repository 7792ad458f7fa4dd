"""Finds the request that crashes engines, among all that were running on one when it crashed.

Each of those requests is a *suspect* until it gets further than it had at the crash. A suspect's
next attempt is a *trial* if no other suspect runs on the same engine. The request is convicted as
poison once an engine has crashed during its trial, and it has been in enough crashes: two if both
came as soon as the engine had the request, and otherwise three. Two crashes prove little against a
long request, which is exposed to every unrelated one.

The likeliest suspects wait, for a bounded time, for an engine on which they can have a trial: the
streams with at most one token, the youngest unary requests, or all suspects if there are few. The
others are retried at once, and get their trial if they meet another crash.

Two engines that die together prove nothing, so a trial starts a moment after the crash. And while
engines are crashing that never ran the request, a conviction takes as many failed trials as chance
cannot explain.
"""

import logging
import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import cast

from control_plane.admission.fingerprint import fingerprint_of
from control_plane.fleet.engine import Engine
from control_plane.health.crashes import SAME_CRASH_SECONDS
from control_plane.health.events import RequestHealth, Suspicion, WatchedAttempt
from control_plane.health.poison import PoisonList
from control_plane.health.verdicts import Verdicts
from data_plane.contract.requests import resume_of
from data_plane.runtime.clock import Clock, Timer
from tokenplane.v1.profile_pb2 import ROLE_PREFILL

log = logging.getLogger("tokenplane.control")

# The time from a crash to the earliest trial. Resumed answers, whose clients are watching, get the
# engines first, so the others wait a little longer.
_DELAY_SECONDS, _EXTRA_DELAY_SECONDS = 0.1, 0.05
_POLL_SECONDS = 0.025
_FEW_SUSPECTS, _UNARY_TRIALS_PER_ENGINE = 8, 4
# How long a suspect waits for a trial, in mid-answer and otherwise. After more than
# _CRASHES_WITH_BOUNDED_WAIT crashes it waits as long as any request may.
_MAX_WAIT_MID_ANSWER, _MAX_WAIT = 1.0, 10.0
_CRASHES_WITH_BOUNDED_WAIT = 2
# The last tokens before a crash may not have left the engine. So to be cleared, a suspect must get
# this many deltas further, or one delta further with the engine surviving it for this long.
_MARGIN_DELTAS, _SURVIVAL_SECONDS = 2, 0.2
# A unary attempt shows no progress, so it must outlast the crashed attempt by this margin.
_MARGIN_FACTOR, _MARGIN_SECONDS = 1.25, 1.0
# A crash is immediate if the engine survived the request for no longer than this.
_IMMEDIATE_SECONDS = 1.0
_STRIKES_IF_IMMEDIATE, _STRIKES = 2, 3
# The rate of unrelated crashes is measured over the last minute, or the replica's uptime if less.
_WINDOW_SECONDS, _MIN_WINDOW_SECONDS = 60.0, 10.0
_UNSTABLE_CRASHES = 3
_CONVICTION_CHANCE = 1e-3
_MAX_SUSPICIONS, _SUSPICION_SECONDS = 50_000, 600.0


@dataclass(eq=False, slots=True)
class _Crash:
    engine: Engine
    at: float
    #: How many uncleared suspects were running on the engine.
    suspects: int
    #: The `id` of each attempt whose request should wait for a trial, so as not to keep it alive.
    likeliest: set[int]
    #: Whether a request has been convicted of it.
    is_explained: bool = False


@dataclass(slots=True)
class _Run:
    """An attempt of a suspect."""

    suspicion: Suspicion
    is_trial: bool
    #: Whether it generates the answer from the start, and so must repeat all the earlier progress.
    regenerates: bool
    #: Whether it keeps other suspects' trials off its engine.
    occupies_engine: bool
    #: When it was first seen to be further than at the crash.
    further_at: float = math.inf


class Trials:
    def __init__(self, poison: PoisonList, verdicts: Verdicts, clock: Clock) -> None:
        self._poison, self._verdicts, self._clock = poison, verdicts, clock
        #: The open suspicions by fingerprint, in the order of their latest crashes.
        self.suspicions: OrderedDict[str, Suspicion] = OrderedDict()
        self._runs: dict[WatchedAttempt, _Run] = {}
        self._crashes: deque[_Crash] = deque()
        self._poll_timer: Timer | None = None
        self._started_at = clock.now()

    # Before a trial. The queue does the waiting.

    def recognise(self, request: RequestHealth, fingerprint: str) -> None:
        """Attach the existing suspicion, if any, to a request that a client has sent again."""
        request.suspicion = self.suspicions.get(fingerprint)
        request.needs_trial = request.suspicion is not None

    def take_turn(self, request: RequestHealth, mid_answer: bool) -> float:
        """Returns 0 if the request may be placed now, or else the seconds until it should retry."""
        if (suspicion := request.suspicion) is None or not suspicion.is_open:
            request.suspicion, request.needs_trial = None, False
            return 0
        due = (
            suspicion.crashes[-1][1] + _DELAY_SECONDS + (0 if mid_answer else _EXTRA_DELAY_SECONDS)
        )
        if (left := due - self._clock.now()) > 0:
            return max(left, 0.001)
        if suspicion.on_trial not in (None, request):
            return _POLL_SECONDS
        suspicion.on_trial = request
        return 0

    def max_wait(self, request: RequestHealth, mid_answer: bool) -> float:
        """How long the request may wait for its trial, in total."""
        if request.suspicion is None or len(request.suspicion.crashes) > _CRASHES_WITH_BOUNDED_WAIT:
            return math.inf
        return _MAX_WAIT_MID_ANSWER if mid_answer else _MAX_WAIT

    def waive(self, request: RequestHealth) -> None:
        """Let the next attempt run beside other suspects. The request remains a suspect."""
        request.needs_trial = False

    def request_ended(self, request: RequestHealth) -> None:
        if request.suspicion is not None and request.suspicion.on_trial is request:
            request.suspicion.on_trial = None

    # Attempts

    def started(self, attempt: WatchedAttempt) -> float:
        """Record a suspect's attempt. Returns its `Start.trial_seconds`, or 0 if it is no trial."""
        suspicion, engine = attempt.health.suspicion, attempt.engine
        if suspicion is None or not suspicion.is_open:
            return 0
        is_late_enough = attempt.began_at >= suspicion.crashes[-1][1] + _DELAY_SECONDS
        is_trial = is_late_enough and not engine.health.suspects
        occupies_engine = is_trial or not attempt.is_silent
        regenerates = resume_of(attempt.health.request) is None
        self._runs[attempt] = _Run(suspicion, is_trial, regenerates, occupies_engine)
        if occupies_engine:
            self._verdicts.update(engine, suspects=engine.health.suspects + 1)
        if self._poll_timer is None:
            self._poll_timer = self._clock.call_later(_POLL_SECONDS, self._poll)
        return _seconds_to_pass(suspicion) if is_trial else 0

    def ended(self, attempt: WatchedAttempt, succeeded: bool) -> None:
        """Record that a suspect's attempt has ended without a crash."""
        if (run := self._remove_run(attempt)) is None or attempt.lease.role == ROLE_PREFILL:
            return
        if succeeded or self._has_passed(attempt, run):
            self._close(run.suspicion)

    def crashed(self, attempt: WatchedAttempt) -> None:
        """Record that an attempt's engine has crashed. The link must still list the attempt."""
        request, demand, now = attempt.health, attempt.lease.demand, self._clock.now()
        crash = self._crash_of(attempt.engine, now)
        run = self._remove_run(attempt)
        if run is not None and self._has_passed(attempt, run):
            self._close(run.suspicion)
        key = fingerprint_of(request.request, demand.public_name, demand.prompt)
        suspicion = request.suspicion = self.suspicions.setdefault(key, Suspicion(key))
        self.suspicions.move_to_end(key)
        recurred = run and run.suspicion is suspicion and self._crashed_at_same_point(attempt, run)
        failed_trial = run and recurred and run.is_trial and crash.suspects == 1
        is_repeat = any(crash.at - at >= _DELAY_SECONDS for _, at in suspicion.crashes)
        if not suspicion.crashes or crash.at - suspicion.crashes[-1][1] >= _DELAY_SECONDS:
            suspicion.strikes += 1
        suspicion.is_immediate &= _survived_seconds(attempt, now) <= _IMMEDIATE_SECONDS
        if (entry := (attempt.engine.name, crash.at)) not in suspicion.crashes:
            suspicion.crashes.append(entry)
        suspicion.deltas, suspicion.seconds = attempt.deltas, now - attempt.began_at
        suspicion.on_trial = None
        request.needs_trial = id(attempt) in crash.likeliest or is_repeat
        if failed_trial:
            window = min(max(now - self._started_at, _MIN_WINDOW_SECONDS), _WINDOW_SECONDS)
            engines = len(demand.pool.engines) + len(suspicion.crashes)
            rate = self._unrelated_crashes(suspicion) / window / engines
            suspicion.chance *= min(rate * suspicion.seconds, 1)
        needed = _STRIKES_IF_IMMEDIATE if suspicion.is_immediate else _STRIKES
        if recurred and suspicion.strikes >= needed and suspicion.chance < _CONVICTION_CHANCE:
            self._convict(suspicion, demand.pool.name)

    def is_fleet_unstable(self, request: RequestHealth) -> bool:
        """Whether engines are crashing that never ran this request."""
        return self._unrelated_crashes(request.suspicion) >= _UNSTABLE_CRASHES

    def expire(self, now: float) -> None:
        while self._crashes and now - self._crashes[0].at > _WINDOW_SECONDS:
            self._crashes.popleft()
        while self.suspicions:
            oldest = next(iter(self.suspicions.values()))
            is_recent = now - oldest.crashes[-1][1] < _SUSPICION_SECONDS
            if is_recent and len(self.suspicions) <= _MAX_SUSPICIONS:
                return
            self._close(oldest)

    def _unrelated_crashes(self, suspicion: Suspicion | None) -> int:
        return sum(not (x.is_explained or _is_related(x, suspicion)) for x in self._crashes)

    def _crash_of(self, engine: Engine, now: float) -> _Crash:
        """The record of this crash, which the first of its attempts to fail creates."""
        for crash in reversed(self._crashes):
            if now - crash.at > SAME_CRASH_SECONDS:
                break
            if crash.engine is engine:
                return crash
        attempts = cast("list[WatchedAttempt]", list(engine.link.attempts.values()))
        runs = [(each, self._runs[each]) for each in attempts if each in self._runs]
        suspects = sum(run.occupies_engine and not self._has_passed(x, run) for x, run in runs)
        self._crashes.append(_Crash(engine, now, suspects, set(map(id, _likeliest(attempts)))))
        return self._crashes[-1]

    def _has_passed(self, attempt: WatchedAttempt, run: _Run) -> bool:
        """Whether the attempt is safely beyond the point of the latest crash."""
        suspicion, now = run.suspicion, self._clock.now()
        if not suspicion.is_open:
            return True
        if attempt.is_silent:
            return now - attempt.began_at > _seconds_to_pass(suspicion)
        if attempt.deltas > (suspicion.deltas if run.regenerates else 0):
            run.further_at = min(run.further_at, now)
        far = suspicion.deltas if run.regenerates else min(suspicion.deltas, _MARGIN_DELTAS)
        return attempt.deltas >= far + _MARGIN_DELTAS or now - run.further_at > _SURVIVAL_SECONDS

    def _crashed_at_same_point(self, attempt: WatchedAttempt, run: _Run) -> bool:
        """A poison request that starts over should get at least half as far as the last time."""
        if attempt.is_silent:
            seconds = self._clock.now() - attempt.began_at
            return seconds >= run.suspicion.seconds / 2 - _MARGIN_SECONDS
        return not run.regenerates or attempt.deltas >= run.suspicion.deltas / 2 - _MARGIN_DELTAS

    def _poll(self) -> None:
        """Clear the suspects that have passed. This polls because tokens raise no events."""
        for attempt, run in list(self._runs.items()):
            if attempt in self._runs and self._has_passed(attempt, run):
                self._close(run.suspicion)
                self._remove_run(attempt)
                self._verdicts.dispatch()
        self._poll_timer = self._clock.call_later(_POLL_SECONDS, self._poll) if self._runs else None

    def _remove_run(self, attempt: WatchedAttempt) -> _Run | None:
        if (run := self._runs.pop(attempt, None)) is not None and run.occupies_engine:
            self._verdicts.update(attempt.engine, suspects=attempt.engine.health.suspects - 1)
        return run

    def _close(self, suspicion: Suspicion) -> None:
        if suspicion.is_open:
            suspicion.is_open, suspicion.on_trial = False, None
            del self.suspicions[suspicion.fingerprint]

    def _convict(self, suspicion: Suspicion, model: str) -> None:
        engines = [name for name, _ in suspicion.crashes]
        log.warning("the request %s is poison: it has crashed %r", suspicion.fingerprint, engines)
        for crash in self._crashes:
            crash.is_explained |= _is_related(crash, suspicion)
        self._close(suspicion)
        self._poison.add(suspicion.fingerprint, model, engines)


def _is_related(crash: _Crash, suspicion: Suspicion | None) -> bool:
    """Crashes are matched by time, since a request may also crash the other engine of its pair."""
    own = suspicion.crashes if suspicion else ()
    return any(abs(crash.at - at) < SAME_CRASH_SECONDS / 2 for _, at in own)


def _likeliest(attempts: list[WatchedAttempt]) -> list[WatchedAttempt]:
    """The attempts on a crashed engine whose requests should wait for a trial."""
    survivors = max(sum(not each.halted for each in attempts[0].lease.demand.pool.engines), 1)
    if len(attempts) + attempts[0].engine.attempts_elsewhere <= max(survivors, _FEW_SUSPECTS):
        return attempts
    silent = [each for each in attempts if each.is_silent]
    early = [each for each in attempts if not each.is_silent and each.deltas <= 1]
    return early + silent[-_UNARY_TRIALS_PER_ENGINE * survivors :]


def _survived_seconds(attempt: WatchedAttempt, now: float) -> float:
    """For how long a crashed engine worked after it got the attempt.

    An HTTP server can outlive its crashed scheduler by seconds, so a sidecar reports this itself.
    """
    if attempt.ending is not None and attempt.ending.HasField("survived_seconds"):
        return attempt.ending.survived_seconds
    return now - attempt.began_at


def _seconds_to_pass(suspicion: Suspicion) -> float:
    return suspicion.seconds * _MARGIN_FACTOR + _MARGIN_SECONDS
