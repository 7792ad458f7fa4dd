"""Turns engine state changes into fleet events, and tracks recently lost engines."""

from collections.abc import Callable

from control_plane.fleet.engine import Engine
from control_plane.observe.events import EventLog
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.overview_pb2 import LostEngine

_LOST_SECONDS, _MAX_LOST = 900, 1000


class EngineEvents:
    def __init__(self, log: EventLog, wall: Callable[[], float]) -> None:
        self._log, self._wall = log, wall
        #: Engines that disconnected unexpectedly and have not returned, oldest first.
        self.lost: dict[str, LostEngine] = {}
        #: Each engine's most recent request error, quoted if its circuit breaker trips.
        self.errors: dict[Engine, str] = {}
        #: Each engine's state and weights version at the last update.
        self._seen: dict[Engine, tuple[str, str]] = {}

    def update(self, engine: Engine) -> None:
        """Log an event if the engine's state or weights version changed since the last call."""
        before, now = self._seen.get(engine), (engine.state, engine.weights_version)
        if before == now or engine.link.ending is not None:
            return
        self._seen[engine] = now
        if before is None:
            was_lost = self.lost.pop(engine.name, None)
            self._add(pb.EVENT_KIND_ENGINE_JOINED, engine, "it is back" if was_lost else "")
            before = "ready", engine.weights_version
        if before[0] == "weights out" != now[0] or (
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
        if engine.link.replaced:
            self._add(pb.EVENT_KIND_ENGINE_LEFT, engine, cause)
        elif engine.condition.stopping and not engine.leases:
            self._add(pb.EVENT_KIND_ENGINE_LEFT, engine, "it was stopped")
        else:
            event = self._add(pb.EVENT_KIND_ENGINE_LOST, engine, cause, engine.leases)
            lost = LostEngine(
                name=engine.name, models=engine.models, time=event.time, cause=event.cause
            )
            self.lost[engine.name] = lost

    def expire(self) -> None:
        oldest = self._wall() - _LOST_SECONDS
        for name, lost in list(self.lost.items()):
            if lost.time.seconds < oldest or len(self.lost) > _MAX_LOST:
                del self.lost[name]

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

    def _add(
        self, kind: pb.EventKind.ValueType, engine: Engine, cause: str, count: int = 0
    ) -> pb.FleetEvent:
        return self._log.add(kind, cause, engine.name, next(iter(engine.models), ""), count)
