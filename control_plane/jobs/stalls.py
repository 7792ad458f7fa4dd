"""Finding the engines that hang while their health route says that all is well.

Silence alone proves nothing: a long prompt, a unary answer and a slow fleet are silent too. So an
engine that owes tokens, and has given none for longer than its prompts and its peers' pace explain,
is asked to generate one. Its silence adds up over requests whose clients give up.

- While that check is overdue the engine is doubted: it gets work only if no other engine can take
  it. It is doubted at once when a client gives up on its silence, so that the next try goes
  elsewhere. A sound engine passes the check in a moment.
- It is stalled, and its requests move, if a peer has meanwhile shown that it is far quicker, and if
  the check cannot be just waiting for a slot.

Any token, and any answer to the check, ends both. Time is counted in sweeps, so a control plane
that was frozen blames no engine.
"""

import logging
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import median

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Registry
from control_plane.jobs.records import AttemptRecord, JobRecord
from control_plane.routing.scheduler import Scheduler
from control_plane.settings import ControlSettings
from data_plane.answers.transcript import Transcript
from data_plane.contract.failure import Failure
from data_plane.contract.names import OUTSIDE
from data_plane.contract.reach import NO_REACH
from tokenplane.v1.engine_pb2 import Check, Command
from tokenplane.v1.error_pb2 import REASON_TIMEOUT

log = logging.getLogger("tokenplane.control")

# Shares of --stall-timeout: the silence on which a client's leaving counts, the silence before a
# check, and the time for which a check is unanswered before the doubt and before the verdict.
_GIVE_UP, _CHECK, _DOUBT, _VERDICT = 0.1, 0.3, 0.2, 0.5
# A check may be lost. The next follows after so many times --stall-timeout, which doubles.
_CHECK_AGAIN = 3
_SLOWER = 4
_PACE_HALF_LIFE = 300.0
# Prompt tokens a second, of an engine that has not been measured. It may run on a CPU.
_SLOWEST_PREFILL = 25.0
_MOST_PEERS = 8


@dataclass(slots=True)
class _Vitals:
    #: For how long it has owed a token or a check, and for how long it has not been heard at all.
    silence: float = 0.0
    unheard: float = float("inf")
    #: Its longest recent silence that ended well.
    pace: float = 0.0
    #: Whether more than unary answers were owed in this silence, which take as long as they like.
    shows_pace: bool = False
    #: For how long a check has been unanswered, and at which age it is sent again.
    check_age: float | None = None
    check_again_at: float = 0.0
    #: Whether the engine had no other work when it got the check.
    was_idle: bool = False
    #: The attempts that had no new token in this sweep.
    owed: list[AttemptRecord] = field(default_factory=list)


class StallWatch:
    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self._registry, self._scheduler = registry, scheduler
        self._vitals: dict[Engine, _Vitals] = {}

    def engine_joined(self, engine: Engine) -> None:
        self._vitals[engine] = _Vitals()

    def engine_left(self, engine: Engine) -> None:
        del self._vitals[engine]

    def note_silent(self, attempt: AttemptRecord) -> None:
        if not attempt.engine.made_progress:
            self._vitals[attempt.engine].owed.append(attempt)

    def abandoned(self, engine: Engine, limit: float) -> None:
        """A client has left, and its attempt has ended."""
        vitals = self._vitals.get(engine)
        if vitals is None or vitals.silence < _GIVE_UP * limit or engine.made_progress:
            return
        if (_is_idle(engine) or _has_room(engine)) and not engine.halted and self._peers(engine):
            self._check(engine, vitals, limit)
            self._set(engine, is_doubted=True, is_stalled=engine.is_stalled)

    def could_move(
        self, job: JobRecord, transcript: Transcript | None, settings: ControlSettings
    ) -> bool:
        """Whether a job can leave an engine that hangs. If not, it had best wait for that one."""
        demand = copy(job.demand)
        demand.barred = demand.barred | {each for each in demand.pool.engines if each.hangs}
        demand.reach = NO_REACH
        if transcript:
            demand.weights_version = transcript.weights_version
            if transcript.begun and not (settings.resume and transcript.is_resumable):
                return False
        return self._scheduler.can_serve(demand, even_halted=False)

    def sweep(self, period: float, limit: float) -> None:
        """Call it after the jobs have been checked."""
        silent, decay = [], 0.5 ** (period / _PACE_HALF_LIFE)
        for engine, vitals in list(self._vitals.items()):
            owed, vitals.owed = vitals.owed, []
            vitals.unheard += period
            vitals.pace *= decay
            if engine.made_progress:
                engine.made_progress = False
                self._heard(engine, vitals)
            elif engine.halted and not owed:
                vitals.silence = 0
            elif owed or vitals.check_age is not None:
                vitals.silence += period
                vitals.shows_pace = not (owed and all(each.is_silent for each in owed))
                if vitals.check_age is not None:
                    vitals.check_age += period
                if vitals.silence >= _CHECK * limit:
                    silent.append((engine, vitals, owed))
        for engine, vitals, owed in silent:
            self._judge(engine, vitals, owed, limit)

    def _judge(
        self, engine: Engine, vitals: _Vitals, owed: list[AttemptRecord], limit: float
    ) -> None:
        peers = {each: self._vitals[each] for each in self._peers(engine)}
        working = {peer: its for peer, its in peers.items() if its.silence < vitals.silence / 2}
        pace = max(vitals.pace, median([each.pace for each in peers.values()] or [0]))
        excess = vitals.silence - 2 * pace - self._prefill_seconds(engine, [*peers], 0)
        if vitals.check_age is None:
            # A check that had to wait for a slot would prove nothing, and could evict a cache.
            is_due = excess >= limit and _has_room(engine)
            if working and (excess >= _CHECK * limit if vitals.shows_pace else is_due):
                self._check(engine, vitals, limit)
            return
        if vitals.check_age >= vitals.check_again_at:
            self._check(engine, vitals, limit)
        if engine.is_stalled or not working or vitals.check_age < _DOUBT * limit + pace:
            return
        self._set(engine, is_doubted=True, is_stalled=False)
        if not (vitals.was_idle or _has_room(engine) or any(map(_was_flowing, owed))):
            return
        # The engine may not have had the cached prefix that routing counted on.
        whole = max((each.job.demand.prompt_tokens for each in owed if not each.deltas), default=0)
        excess = vitals.silence - self._prefill_seconds(engine, [*peers], whole)
        if excess < limit * (1 - _CHECK):
            return
        heard = [each for each in working.values() if each.unheard < _VERDICT * limit]
        if not heard:
            peer = next(iter(working))
            self._check(peer, working[peer], limit)
        elif excess >= max(limit, _SLOWER * pace) and vitals.check_age >= _VERDICT * limit:
            log.warning("engine %r has stalled: no token for %.0f s", engine.name, vitals.silence)
            self._set(engine, is_doubted=True, is_stalled=True)

    def _peers(self, engine: Engine) -> list[Engine]:
        if (
            engine.profile.kind == OUTSIDE
        ):  # Without peers it gets no check, which would cost money.
            return []
        pools = (self._registry.pools[name] for name in engine.models)
        peers = (each for pool in pools for each in pool.by_role[engine.role])
        sound = (each for each in peers if not (each is engine or each.halted or each.is_doubted))
        return list(islice(sound, _MOST_PEERS))

    def _prefill_seconds(self, engine: Engine, peers: list[Engine], least_tokens: int) -> float:
        """The most that the engine may need for the longest of its prompts."""
        own = [account.backlog for account in self._scheduler.accounts(engine)]
        others = [account.backlog for peer in peers for account in self._scheduler.accounts(peer)]
        speeds = [x.speed for x in own if x.measured] or [x.speed for x in others if x.measured]
        speed = min(speeds) / _SLOWER if speeds else _SLOWEST_PREFILL
        return max(least_tokens, *(backlog.longest for backlog in own)) / speed

    def _check(self, engine: Engine, vitals: _Vitals, limit: float) -> None:
        if vitals.check_age is None:
            vitals.check_age, vitals.check_again_at, vitals.was_idle = 0, 0, _is_idle(engine)
        if vitals.check_age >= vitals.check_again_at:
            vitals.check_again_at = max(2 * vitals.check_age, _CHECK_AGAIN * limit)
            engine.link.command(Command(check=Check()), partial(self._checked, engine))

    def _checked(self, engine: Engine, failure: Failure | None) -> None:
        """An engine that answers with an error does not hang. Its breaker sees to it."""
        vitals = self._vitals.get(engine)
        if vitals is None or vitals.check_age is None:
            return
        if failure is None or failure.reason != REASON_TIMEOUT:
            vitals.silence = vitals.check_age  # Only the check's own time shows its pace.
            self._heard(engine, vitals)

    def _heard(self, engine: Engine, vitals: _Vitals) -> None:
        if engine.is_stalled:
            log.info("engine %r works again", engine.name)
        elif vitals.shows_pace:
            vitals.pace = max(vitals.pace, vitals.silence)
        vitals.silence, vitals.unheard, vitals.check_age = 0, 0, None
        self._set(engine, is_doubted=False, is_stalled=False)

    def _set(self, engine: Engine, is_doubted: bool, is_stalled: bool) -> None:
        engine.is_stalled = is_stalled
        if engine.is_doubted != is_doubted:
            engine.is_doubted = is_doubted
            self._scheduler.standing_changed(engine)


def _is_idle(engine: Engine) -> bool:
    return not (engine.leases or engine.attempts_elsewhere)


def _has_room(engine: Engine) -> bool:
    """Whether it is known to begin one more request at once."""
    if engine.load.waiting or engine.full:
        return False
    return engine.capacity > 0 or engine.load.HasField("waiting")


def _was_flowing(attempt: AttemptRecord) -> bool:
    return attempt.deltas > 0 and not attempt.may_hold_text_back
