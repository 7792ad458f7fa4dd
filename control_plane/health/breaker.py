"""A circuit breaker for each engine.

A breaker trips after --breaker-failures consecutive faults. The engine then gets one request as a
probe after each cooldown, which doubles, until one succeeds. Client errors and "busy" replies
neither trip nor reset it.

An HTTP 500 is ambiguous. SGLang and llama.cpp answer 500 to some invalid requests, such as a broken
regular expression, and the reply looks like any fault of their own. So the request is retried as
usual, and the 500 counts against the engine only once another engine has answered the request.
"""

from collections.abc import Callable

from control_plane.fleet.engine import Engine
from control_plane.health.events import WatchedAttempt
from control_plane.health.verdicts import Verdicts
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Clock
from tokenplane.v1.profile_pb2 import ROLE_PREFILL

_FIRST_COOLDOWN, _MAX_COOLDOWN = 1.0, 30.0


class Breakers:
    def __init__(
        self, verdicts: Verdicts, clock: Clock, settings: Callable[[], ControlSettings]
    ) -> None:
        self._verdicts, self._clock, self._settings = verdicts, clock, settings
        #: Each engine's consecutive faults, and the current cooldown of those that have tripped.
        self._faults: dict[Engine, int] = {}
        self._cooldowns: dict[Engine, float] = {}

    def engine_left(self, engine: Engine) -> None:
        self._faults.pop(engine, None)
        self._cooldowns.pop(engine, None)

    def probe_started(self, attempt: WatchedAttempt) -> None:
        """Start the next cooldown, now that a tripped engine has been given an attempt."""
        engine, now = attempt.engine, attempt.began_at
        if now >= engine.health.probe_at:
            cooldown = self._cooldowns[engine] = min(self._cooldowns[engine] * 2, _MAX_COOLDOWN)
            self._verdicts.update(engine, probe_at=now + cooldown)

    def succeeded(self, attempt: WatchedAttempt, is_complete: bool) -> None:
        """A first token closes a tripped breaker, but only a whole answer resets a fault count."""
        engine, undecided = attempt.engine, attempt.health.undecided_faults
        if engine.health.tripped:
            self._verdicts.update(engine, tripped=False)
            self._faults.pop(engine, None)
        elif is_complete and self._faults:
            self._faults.pop(engine, None)
        # The request has proved to be valid, so the earlier 500s were their engines' faults.
        while undecided and attempt.lease.role != ROLE_PREFILL:
            if (other := undecided.pop()) is not engine:
                self._count_fault(other)

    def failed(self, attempt: WatchedAttempt, failure: Failure) -> None:
        # Without retries no other engine is ever asked, and a broken one would never trip.
        can_decide_later = self._settings().max_retries > 1 and not attempt.deltas
        if can_decide_later and _is_ambiguous(failure):
            attempt.health.undecided_faults.append(attempt.engine)
        else:
            self._count_fault(attempt.engine)

    def _count_fault(self, engine: Engine) -> None:
        if engine.link.ending is not None:  # It has left, and returns as a new `Engine`.
            return
        faults = self._faults[engine] = self._faults.get(engine, 0) + 1
        if not engine.health.tripped and faults >= self._settings().breaker_failures:
            self._cooldowns[engine] = _FIRST_COOLDOWN
            probe_at = self._clock.now() + _FIRST_COOLDOWN
            self._verdicts.update(engine, tripped=True, probe_at=probe_at)


def _is_ambiguous(failure: Failure) -> bool:
    """Whether the engine answered 500 with an error body. A crash leaves no body."""
    return failure.http is not None and failure.http.status == 500 and bool(failure.http.body)
