"""Publishes the health rules' verdicts on engines."""

from collections.abc import Callable

from msgspec.structs import replace

from control_plane.fleet.engine import Engine
from control_plane.routing.state import FleetState


class Verdicts:
    """The only writer of `Engine.health`."""

    def __init__(self, routing: FleetState, dispatch: Callable[[], None]) -> None:
        self._routing = routing
        #: Re-evaluates the waiting requests. A rule calls it after a verdict that it reached by
        #: itself, on a timer or a probe's reply. It must not be called while an attempt starts or
        #: ends: the scheduler is not re-entrant, and dispatches after those events anyway.
        self.dispatch = dispatch

    def update(self, engine: Engine, **changes: float) -> None:
        """Change fields of `engine.health`. The next placement sees them."""
        engine.health = replace(engine.health, **changes)
        self._routing.refresh(engine)
