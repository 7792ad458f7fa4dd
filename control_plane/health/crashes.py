"""Decides whether an attempt failed because its engine crashed.

Only a crash is evidence against a request: the engine was in service when it received the request,
and then went down without warning. These are not crashes:

- A hang, a timeout or missed heartbeats. The engine may just be computing, or be cut off.
- The loss of a sidecar's link, which says nothing about the engine behind the sidecar.
- A graceful shutdown. An SDK engine announces it. An HTTP engine stops accepting connections or
  fails its health check while it drains, so it is out of service well before its requests break.
"""

from control_plane.fleet.engine import Engine
from control_plane.health.events import Outage, WatchedAttempt
from control_plane.health.verdicts import Verdicts
from data_plane.runtime.clock import Clock
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST

#: When an engine crashes, it becomes unhealthy and all its attempts fail within this time.
SAME_CRASH_SECONDS = 1.0


class Outages:
    def __init__(self, verdicts: Verdicts, clock: Clock) -> None:
        self._verdicts, self._clock = verdicts, clock
        #: When each engine that is out of service left it.
        self._halted_at: dict[Engine, float] = {}
        self._unhealthy: set[Engine] = set()

    def engine_changed(self, engine: Engine) -> None:
        now, condition = self._clock.now(), engine.condition
        # A freeze is no warning: a crashing server may stop responding while it writes a dump.
        if engine.halted and not (condition.frozen and engine.halted == "unhealthy"):
            self._halted_at.setdefault(engine, now)
        else:
            self._halted_at.pop(engine, None)
        if condition.trouble:
            self._unhealthy.add(engine)
        elif engine in self._unhealthy:
            self._unhealthy.remove(engine)
            self._verdicts.update(engine, recovered_at=now)

    def engine_left(self, engine: Engine) -> None:
        self._halted_at.pop(engine, None)
        self._unhealthy.discard(engine)

    def classify(self, attempt: WatchedAttempt) -> Outage | None:
        """For an attempt that its engine has failed: how the engine went down, if it did."""
        engine, ending, link = attempt.engine, attempt.ending, attempt.engine.link
        if link.ending is not None:
            has_exited = link.ending.reason == REASON_ENGINE_LOST and not engine.is_sidecar
            is_crash = has_exited and not (engine.condition.stopping or engine.condition.drained)
        elif ending is not None and engine.condition.trouble and not engine.condition.frozen:
            warning = self._clock.now() - self._halted_at[engine]
            is_crash = warning <= SAME_CRASH_SECONDS and not ending.unsent
        else:
            return None
        return Outage.CRASH if is_crash and attempt.was_delivered else Outage.OTHER
