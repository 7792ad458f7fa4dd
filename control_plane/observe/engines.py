"""Turns engine state changes into fleet events, and tracks recently lost engines.

A link is not an engine. Links also begin when a replica starts, and end while it is stalled, and
neither is an event of the engine. The state that an engine has when it attaches is not a change.
"""

from collections.abc import Callable
from functools import partial

from control_plane.fleet.engine import Engine
from control_plane.observe.events import EventLog
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.overview_pb2 import LostEngine

_LOST_SECONDS, _MAX_LOST = 900, 1000
# An engine that does not say whether it is new, and attaches this soon after the replica started,
# is assumed to have been there before.
_STARTUP_SECONDS = 15.0


class EngineEvents:
    def __init__(
        self, log: EventLog, wall: Callable[[], float], lateness: Callable[[], float]
    ) -> None:
        """`lateness` is `ReplicaEvents.lateness`."""
        self._log, self._wall, self._lateness = log, wall, lateness
        self._started_at = wall()
        #: Engines that disconnected unexpectedly and have not returned, oldest first.
        self.lost: dict[str, LostEngine] = {}
        #: Each engine's most recent request error, quoted if its circuit breaker trips.
        self.errors: dict[Engine, str] = {}
        #: Each engine's state and weights version at the last update.
        self._seen: dict[Engine, tuple[str, str]] = {}
        #: By name, the losses that this replica's stall may have caused, as calls that log them.
        self._unconfirmed: dict[str, Callable[[], None]] = {}

    def update(self, engine: Engine) -> None:
        """Log an event if the engine's state or weights version changed since the last call."""
        before, now = self._seen.get(engine), (engine.state, engine.weights_version)
        if before == now or engine.link.ending is not None:
            return
        self._seen[engine] = now
        if before is None:
            self._log_attachment(engine)
        elif before[0] == "weights out" != now[0] or (
            before[1] != now[1] and now[0] != "weights out"
        ):
            self._add(
                pb.EVENT_KIND_ENGINE_RELOADED, engine, now[1] and f"it has the weights {now[1]}"
            )
        elif before[0] != now[0]:
            self._log_state(engine, before[0])

    def left(self, engine: Engine) -> None:
        self._seen.pop(engine, None)
        self.errors.pop(engine, None)
        cause = engine.link.ending.message if engine.link.ending else ""
        late = self._lateness()
        if engine.link.replaced:
            # After a stall, the engine's new link can arrive before the end of its old one.
            if not late:
                self._add(pb.EVENT_KIND_ENGINE_LEFT, engine, cause)
        elif engine.condition.stopping and not engine.leases:
            self._add(pb.EVENT_KIND_ENGINE_LEFT, engine, "it was stopped")
        else:
            log = partial(self._log_loss, engine, cause, engine.leases, self._wall(), late)
            if late:
                self._unconfirmed[engine.name] = log
            else:
                log()

    def sweep(self) -> None:
        while self._unconfirmed and not self._lateness():
            self._unconfirmed.pop(next(iter(self._unconfirmed)))()
        oldest = self._wall() - _LOST_SECONDS
        for name, lost in list(self.lost.items()):
            if lost.time.seconds < oldest or len(self.lost) > _MAX_LOST:
                del self.lost[name]

    def _log_attachment(self, engine: Engine) -> None:
        is_new = engine.has_attached is False
        if log_loss := self._unconfirmed.pop(engine.name, None):
            if not is_new:
                return
            log_loss()
        was_lost = self.lost.pop(engine.name, None) is not None
        if engine.has_attached:
            if was_lost:
                self._add(pb.EVENT_KIND_ENGINE_RECONNECTED, engine, "it had kept running")
        elif is_new or was_lost or self._wall() - self._started_at > _STARTUP_SECONDS:
            notes = ["back"] * was_lost + [engine.state] * (engine.state != "ready")
            cause = f"it is {', and '.join(notes)}" if notes else ""
            self._add(pb.EVENT_KIND_ENGINE_JOINED, engine, cause)

    def _log_loss(self, engine: Engine, cause: str, running: int, at: float, late: float) -> None:
        name, kind = engine.name, pb.EVENT_KIND_ENGINE_LOST
        model, ago = next(iter(engine.models), ""), self._wall() - at
        event = self._log.add(kind, cause, name, model, running, seconds_ago=ago, late_seconds=late)
        self.lost[name] = LostEngine(
            name=name, models=engine.models, time=event.time, cause=event.cause
        )

    def _log_state(self, engine: Engine, before: str) -> None:
        match engine.state:
            case "ready":
                self._add(pb.EVENT_KIND_ENGINE_READY, engine, f"it was {before}")
            case "tripped":
                last = self.errors.get(engine, "")
                cause = f"it failed too many requests in a row{last and ', the last with: '}{last}"
                self._add(pb.EVENT_KIND_ENGINE_TRIPPED, engine, cause)
            case "unhealthy":
                self._add(pb.EVENT_KIND_ENGINE_UNHEALTHY, engine, engine.condition.trouble)
            case "stalled":
                cause = "it produces no tokens, and has failed a health check"
                self._add(pb.EVENT_KIND_ENGINE_UNHEALTHY, engine, cause)
            case "drained":
                self._add(pb.EVENT_KIND_ENGINE_DRAINED, engine, engine.condition.drain_reason)
            case "paused":
                self._add(pb.EVENT_KIND_ENGINE_PAUSED, engine, "an operator paused its model")
            case "weights out":
                self._add(pb.EVENT_KIND_ENGINE_PAUSED, engine, "its weights are out")

    def _add(self, kind: pb.EventKind.ValueType, engine: Engine, cause: str) -> None:
        model = next(iter(engine.models), "")
        self._log.add(kind, cause, engine.name, model, late_seconds=self._lateness())
