"""Preempts background attempts: for an interactive request, or when a limit has shrunk.

The victim is the attempt that is cheapest to continue. An attempt that refuses, because its client
has part of an answer that could not be continued, is *pinned*: it then counts as ordinary load.
"""

from typing import Protocol

from control_plane.routing.background.capacity import SpareCapacity
from control_plane.routing.background.lease import BackgroundLease
from control_plane.routing.background.spare import Spare
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease
from control_plane.routing.selection import Placement

#: Whether the answer would have to restart, and the tokens that would be computed again.
Cost = tuple[bool, int]


class Preemptible(Protocol):
    """The job of a background attempt."""

    def cost_of_preemption(self, at_most: Cost | None) -> Cost | None:
        """None if it must not be preempted. A cost above `at_most` may be underestimated."""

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
                if lease in spare.leases and self.holders[lease].cost_of_preemption(None):
                    self.holders[lease].preempt()
            if not self.shed(spare, now, arrival):
                return False
        return True

    def shed(self, spare: Spare, now: float, arrival: Demand | None = None) -> bool:
        """Preempt until the target is within its limits. Returns False if it pinned an attempt."""
        while spare.leases and (spare.lacks_slot(now, arrival) or spare.lacks_kv(arrival)):
            if (victim := self._cheapest(spare)) is None:
                for lease in list(spare.leases):
                    self._capacity.pin(lease, now)
                return False
            victim.preempt()
            spare.preempted()
        return True

    def _cheapest(self, spare: Spare) -> Preemptible | None:
        best, lowest = None, None
        for lease in sorted(spare.leases, key=_progress):
            cost = self.holders[lease].cost_of_preemption(lowest)
            if cost is not None and (lowest is None or cost < lowest):
                best, lowest = self.holders[lease], cost
        return best


def _progress(lease: BackgroundLease) -> tuple[bool, int, float]:
    """An order in which the cheapest victim usually comes first, and the newest among equals."""
    return lease.has_started, lease.prefill_tokens + lease.deltas, -lease.began_at
