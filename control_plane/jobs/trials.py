"""Finding the request that crashes engines, among all that ran on one when it crashed.

Each of them is a suspect until it has come further than it had. A suspect's next attempt is a
trial if no other suspect runs on that engine. If the engine crashes then too, the request is
poison. So the likeliest suspects wait for an engine of their own, for a bounded time: streams
with a token at most, then the youngest unary requests, and all if they are few. The others go on at
once, and get their trial if they meet another crash.

Two engines that die together prove nothing, so a trial begins a moment after the crash. And while
engines are dying that the request has never been on, it takes as many failed trials as chance
cannot explain.
"""

import logging
import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import cast

from control_plane.fleet.engine import Engine
from control_plane.jobs.poison import Poison, hash_of
from control_plane.jobs.records import AttemptRecord, JobRecord, Suspicion
from control_plane.routing.scheduler import Scheduler
from data_plane.contract.requests import resume_of
from data_plane.runtime.clock import Clock, Timer
from tokenplane.v1.profile_pb2 import ROLE_PREFILL

log = logging.getLogger("tokenplane.control")

_DELAY_SECONDS = 0.1
_LOOK_SECONDS = 0.025
_FEW, _UNARY_TRIALS_PER_ENGINE = 8, 4
# The longest that a suspect waits for an engine of its own: in mid-answer, and otherwise. After
# more than so many crashes it waits as long as any request may.
_LONGEST_PAUSE, _LONGEST_WAIT, _PATIENT_CRASHES = 1.0, 10.0, 2
# The last tokens before a crash may not have left the engine. So a suspect must go so many tokens
# further, or one, which its engine then outlives by so long.
_MARGIN_DELTAS, _OUTLIVED_SECONDS = 2, 0.2
# An engine that says nothing before the end is given this much more than the last one lived.
_MARGIN_SHARE, _MARGIN_SECONDS = 1.25, 1.0
# An engine's attempts end within this time of each other when it crashes.
_SAME_CRASH_SECONDS = 1.0
# The rate of unrelated crashes is that of the last minute, or of the replica's life so far.
_WINDOW_SECONDS, _LEAST_WINDOW_SECONDS = 60.0, 10.0
_STORM_CRASHES = 3
_BEYOND_CHANCE = 1e-3
_MOST_SUSPICIONS, _SUSPICION_SECONDS = 50_000, 600.0


@dataclass(eq=False, slots=True)
class _Crash:
    engine: Engine
    at: float
    #: How many open suspects ran on the engine.
    suspects: int
    #: The ids of the attempts whose requests are to wait for a trial. The attempts are not kept.
    likely: set[int]
    is_explained: bool = False


@dataclass(slots=True)
class _Run:
    """An attempt of a suspect."""

    suspicion: Suspicion
    is_trial: bool
    #: Whether it begins at the answer's beginning, and so must come all the way again.
    is_afresh: bool
    #: Whether it keeps trials off its engine.
    counts: bool
    #: When it was first seen to be further than at the crash.
    further_at: float = math.inf


class Trials:
    def __init__(self, poison: Poison, scheduler: Scheduler, clock: Clock) -> None:
        self._poison, self._scheduler, self._clock = poison, scheduler, clock
        self._suspicions: OrderedDict[str, Suspicion] = OrderedDict()
        self._runs: dict[AttemptRecord, _Run] = {}
        self._crashes: deque[_Crash] = deque()
        self._next_look: Timer | None = None
        self._started_at = clock.now()

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspicions)

    def recognise(self, job: JobRecord, hash: str) -> None:
        """A request that is sent again is as suspect as it was."""
        job.suspicion = self._suspicions.get(hash)
        job.demand.awaits_trial = job.suspicion is not None

    def delay_of(self, job: JobRecord) -> float:
        """How long a job that awaits its trial is to wait before it asks again. 0: it may go."""
        if (suspicion := job.suspicion) is None or not suspicion.is_open:
            job.suspicion, job.demand.awaits_trial = None, False
            return 0
        # Answers that clients are watching get the engines first.
        due = suspicion.crashes[-1][1] + _DELAY_SECONDS + (0 if job.demand.resumes else 0.05)
        if (left := due - self._clock.now()) > 0:
            return max(left, 0.001)
        if suspicion.defendant not in (None, job):
            return _LOOK_SECONDS
        suspicion.defendant = job
        return 0

    def patience_of(self, job: JobRecord) -> float:
        """For how much longer a job may be kept waiting for its trial."""
        if job.suspicion is None or len(job.suspicion.crashes) > _PATIENT_CRASHES:
            return math.inf
        longest = _LONGEST_PAUSE if job.demand.resumes else _LONGEST_WAIT
        return job.demand.waiting_since + longest - self._clock.now()

    def began(self, attempt: AttemptRecord) -> float:
        """An attempt of a suspect. Gives `Start.trial_seconds`."""
        suspicion, engine = attempt.job.suspicion, attempt.engine
        if suspicion is None or not suspicion.is_open:
            return 0
        is_late_enough = attempt.began_at >= suspicion.crashes[-1][1] + _DELAY_SECONDS
        is_trial = is_late_enough and not engine.suspects
        counts = is_trial or not attempt.is_silent
        is_afresh = resume_of(attempt.job.request) is None
        self._runs[attempt] = _Run(suspicion, is_trial, is_afresh, counts)
        if counts:
            engine.suspects += 1
            self._scheduler.mark_suspects(engine)
        if self._next_look is None:
            self._next_look = self._clock.call_later(_LOOK_SECONDS, self._look)
        return _seconds_to_pass(suspicion) if is_trial else 0

    def ended(self, attempt: AttemptRecord, ended_well: bool) -> None:
        """Without a crash."""
        if (run := self._forget(attempt)) is None or attempt.lease.role == ROLE_PREFILL:
            return
        if ended_well or self._has_passed(attempt, run):
            self._close(run.suspicion)

    def crashed(self, attempt: AttemptRecord) -> None:
        """Its engine has gone down under it, and still lists it."""
        job, now = attempt.job, self._clock.now()
        crash = self._crash_of(attempt.engine, now)
        run = self._forget(attempt)
        if run is not None and self._has_passed(attempt, run):
            self._close(run.suspicion)
        hash = hash_of(job.demand)
        suspicion = job.suspicion = self._suspicions.setdefault(hash, Suspicion(hash))
        self._suspicions.move_to_end(hash)
        is_alone = run and run.suspicion is suspicion and run.is_trial and crash.suspects == 1
        has_failed = run and is_alone and self._is_like_the_last(attempt, run)
        is_second = any(crash.at - at >= _DELAY_SECONDS for _, at in suspicion.crashes)
        if (place := (attempt.engine.name, crash.at)) not in suspicion.crashes:
            suspicion.crashes.append(place)
        suspicion.deltas, suspicion.seconds = attempt.deltas, now - attempt.began_at
        suspicion.defendant = None
        job.demand.awaits_trial = id(attempt) in crash.likely or is_second
        if has_failed:
            window = min(max(now - self._started_at, _LEAST_WINDOW_SECONDS), _WINDOW_SECONDS)
            engines = len(job.demand.pool.engines) + len(suspicion.crashes)
            rate = self._unrelated_crashes(suspicion) / window / engines
            suspicion.chance *= min(rate * suspicion.seconds, 1)
        if suspicion.chance < _BEYOND_CHANCE:
            self._convict(suspicion, job.model)

    def is_stormy(self, suspicion: Suspicion | None) -> bool:
        """Whether engines are dying that the request has not been on."""
        return self._unrelated_crashes(suspicion) >= _STORM_CRASHES

    def _unrelated_crashes(self, suspicion: Suspicion | None) -> int:
        return sum(not (x.is_explained or _is_related(x, suspicion)) for x in self._crashes)

    def expire(self, now: float) -> None:
        while self._crashes and now - self._crashes[0].at > _WINDOW_SECONDS:
            self._crashes.popleft()
        while self._suspicions:
            oldest = next(iter(self._suspicions.values()))
            is_recent = now - oldest.crashes[-1][1] < _SUSPICION_SECONDS
            if is_recent and len(self._suspicions) <= _MOST_SUSPICIONS:
                return
            self._close(oldest)

    def _crash_of(self, engine: Engine, now: float) -> _Crash:
        for crash in reversed(self._crashes):
            if now - crash.at > _SAME_CRASH_SECONDS:
                break
            if crash.engine is engine:
                return crash
        attempts = cast("list[AttemptRecord]", list(engine.link.attempts.values()))
        runs = [(each, self._runs[each]) for each in attempts if each in self._runs]
        suspects = sum(run.counts and not self._has_passed(each, run) for each, run in runs)
        self._crashes.append(_Crash(engine, now, suspects, set(map(id, _likeliest(attempts)))))
        return self._crashes[-1]

    def _has_passed(self, attempt: AttemptRecord, run: _Run) -> bool:
        suspicion = run.suspicion
        if not suspicion.is_open:
            return True
        if attempt.is_silent:
            return self._clock.now() - attempt.began_at > _seconds_to_pass(suspicion)
        now = self._clock.now()
        if attempt.deltas > (suspicion.deltas if run.is_afresh else 0):
            run.further_at = min(run.further_at, now)
        far = suspicion.deltas if run.is_afresh else min(suspicion.deltas, _MARGIN_DELTAS)
        return attempt.deltas >= far + _MARGIN_DELTAS or now - run.further_at > _OUTLIVED_SECONDS

    def _is_like_the_last(self, attempt: AttemptRecord, run: _Run) -> bool:
        """A request that begins again crashes its engine at about the same place."""
        if attempt.is_silent:
            seconds = self._clock.now() - attempt.began_at
            return seconds >= run.suspicion.seconds / 2 - _MARGIN_SECONDS
        return not run.is_afresh or attempt.deltas >= run.suspicion.deltas / 2 - _MARGIN_DELTAS

    def _look(self) -> None:
        """Tokens are only counted, so nothing else sees that a suspect has passed."""
        for attempt, run in list(self._runs.items()):
            if attempt in self._runs and self._has_passed(attempt, run):
                self._close(run.suspicion)
                self._forget(attempt)
                self._scheduler.standing_changed(attempt.engine)
        self._next_look = self._clock.call_later(_LOOK_SECONDS, self._look) if self._runs else None

    def _forget(self, attempt: AttemptRecord) -> _Run | None:
        if (run := self._runs.pop(attempt, None)) is not None:
            attempt.engine.suspects -= run.counts
        return run

    def _close(self, suspicion: Suspicion) -> None:
        if suspicion.is_open:
            suspicion.is_open, suspicion.defendant = False, None
            del self._suspicions[suspicion.hash]

    def _convict(self, suspicion: Suspicion, model: str) -> None:
        engines = [name for name, _ in suspicion.crashes]
        log.warning("the request %s is poison: it has crashed %r", suspicion.hash, engines)
        for crash in self._crashes:
            crash.is_explained |= _is_related(crash, suspicion)
        self._close(suspicion)
        self._poison.add(suspicion.hash, model, engines)


def _is_related(crash: _Crash, suspicion: Suspicion | None) -> bool:
    """Also by time, since a request may crash the other engine of its pair as well."""
    own = suspicion.crashes if suspicion else ()
    return any(abs(crash.at - at) < _SAME_CRASH_SECONDS / 2 for _, at in own)


def _likeliest(attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    others = max(sum(not each.halted for each in attempts[0].job.demand.pool.engines), 1)
    if len(attempts) + attempts[0].engine.attempts_elsewhere <= max(others, _FEW):
        return attempts
    silent = [each for each in attempts if each.is_silent]
    early = [each for each in attempts if not each.is_silent and each.deltas <= 1]
    return early + silent[-_UNARY_TRIALS_PER_ENGINE * others :]


def _seconds_to_pass(suspicion: Suspicion) -> float:
    return suspicion.seconds * _MARGIN_SHARE + _MARGIN_SECONDS
