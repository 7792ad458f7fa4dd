"""Preempts background attempts: for an interactive request, or when a limit has shrunk.

The victim is the attempt that is cheapest to continue. An attempt that refuses, because its client
has part of an answer that could not be continued, is *pinned*: it then counts as ordinary load.
"""

from collections.abc import Iterator
from operator import itemgetter
from typing import Protocol

from control_plane.routing.background.capacity import SpareCapacity
from control_plane.routing.background.lease import BackgroundLease
from control_plane.routing.background.spare import Spare
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease
from control_plane.routing.selection import Placement


class Preemptible(Protocol):
    """The job of a background attempt."""

    def tokens_lost_by_preemption(self) -> int | None:
        """0 if the answer can be continued, and None if it must not be preempted."""

    def preempt(self) -> None:
        """End the attempt, and submit the request again on a later turn of the event loop."""


class Preemptor:
    def __init__(self, capacity: SpareCapacity) -> None:
        self._capacity = capacity
        #: The job of each background lease.
        self.holders: dict[Lease, Preemptible] = {}

    def make_room(self, placement: Placement, arrival: Demand, now: float) -> bool:
        """Clear the way for an interactive request.

        Returns False if attempts were pinned instead, so that the request must be placed again.
        """
        for target in filter(None, (placement.target, placement.prefill)):
            spare = self._capacity.of(target)
            for lease in [each for each in spare.leases if spare.delays_arrival(each)]:
                if lease in spare.leases and self.holders[lease].tokens_lost_by_preemption() == 0:
                    self.holders[lease].preempt()
            if not self.shed(spare, now, arrival):
                return False
        return True

    def shed(self, spare: Spare, now: float, arrival: Demand | None = None) -> bool:
        """Preempt until the target is within its limits. Returns False if it pinned an attempt."""
        victims = self._victims(spare)
        while spare.leases and (spare.lacks_slot(now, arrival) or spare.lacks_kv(arrival)):
            if (victim := next(victims, None)) is None:
                for lease in list(spare.leases):
                    self._capacity.pin(lease, now)
                return False
            victim.preempt()
            spare.preempted()
        return True

    def _victims(self, spare: Spare) -> Iterator[Preemptible]:
        """First the answers that lose no token, by what they must prefill again. Then the rest."""
        restarting: list[tuple[int, Preemptible]] = []
        for lease in sorted(spare.leases, key=_cost_to_continue):
            job = self.holders.get(lease)
            if job is not None and (lost := job.tokens_lost_by_preemption()) is not None:
                if lost:
                    restarting.append((lost, job))
                else:
                    yield job
        for _, job in sorted(restarting, key=itemgetter(0)):
            yield job


def _cost_to_continue(lease: BackgroundLease) -> tuple[bool, int, float]:
    """Another engine would prefill all of these tokens. Among equals, the newest goes first."""
    return lease.has_started, lease.prefill_tokens + lease.deltas, -lease.began_at
