"""Events about replicas: this one's start and stalls, and the departures of the others."""

import math
from collections.abc import Callable

from control_plane.observe.events import EventLog
from control_plane.observe.rates import KEPT_SECONDS
from data_plane.runtime.clock import Clock
from tokenplane.v1 import history_pb2 as pb

# Sweeps run every second, so a longer gap between two means that the process did not run.
_STALL_SECONDS = 5.0
# How long after a stall the engines' queued frames and reconnections are still expected.
_CATCH_UP_SECONDS = 10.0


class ReplicaEvents:
    def __init__(
        self, log: EventLog, clock: Clock, wall: Callable[[], float], name: Callable[[], str]
    ) -> None:
        self._log, self._clock, self._wall, self._name = log, clock, wall, name
        #: By replica id, the departures of the last hour. Their counts are missing from the rates.
        self._departures: dict[str, pb.FleetEvent] = {}
        self._ran_at = math.inf
        self._stalled_at = self._caught_up_at = -math.inf

    @property
    def last_departure(self) -> pb.FleetEvent | None:
        return next(reversed(self._departures.values()), None)

    def started(self) -> None:
        self._log.add(pb.EVENT_KIND_REPLICA_STARTED, "", replica=self._name())

    def peer_stopped(self, id: str, address: str) -> None:
        self._departures[id] = self._log.add(pb.EVENT_KIND_REPLICA_STOPPED, "", replica=address)

    def peer_lost(self, id: str, address: str, seconds_ago: float) -> None:
        if id not in self._departures:
            self._departures[id] = self._log.add(
                pb.EVENT_KIND_REPLICA_LOST, "", replica=address, seconds_ago=seconds_ago
            )

    def peer_answered(self, id: str) -> None:
        if departure := self._departures.pop(id, None):
            self._log.add(pb.EVENT_KIND_REPLICA_RECONNECTED, "", replica=departure.replica)

    def lateness(self) -> float:
        """How long ago something that is observed now may have happened. 0 except after a stall."""
        now = self._clock.now()
        if (gap := now - self._ran_at) > _STALL_SECONDS:
            if self._ran_at >= self._caught_up_at:
                self._stalled_at = self._ran_at
            self._ran_at, self._caught_up_at = now, now + _CATCH_UP_SECONDS
            kind = pb.EVENT_KIND_REPLICA_STALLED
            self._log.add(kind, "", count=round(gap), replica=self._name(), seconds_ago=gap)
        return now - self._stalled_at if now < self._caught_up_at else 0.0

    def sweep(self) -> None:
        self.lateness()
        self._ran_at = self._clock.now()
        oldest = self._wall() - KEPT_SECONDS
        self._departures = {id: x for id, x in self._departures.items() if x.time.seconds > oldest}
