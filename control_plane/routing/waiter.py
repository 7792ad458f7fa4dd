"""A request as the scheduler sees it, and its lane in a queue."""

from collections.abc import Hashable
from typing import Protocol

from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import need_of
from control_plane.routing.lease import Leases
from control_plane.routing.queue import Lane
from data_plane.contract.failure import Failure


class Waiter(Protocol):
    """A submitted request. It is launched or refused, unless it is withdrawn first."""

    demand: Demand
    kv_wait_seconds: float

    def launch(self, route: Leases) -> None: ...

    def refuse(self, failure: Failure) -> None: ...

    def queued(self, is_queued: bool) -> None:
        """It has begun to wait for an engine, or for KV memory in place of that."""


def lane_of(waiter: Waiter) -> Lane:
    priority, team = waiter.demand.share
    return Lane(priority + 3 * waiter.demand.broke_here, team, fit_of(waiter))


def fit_of(waiter: Waiter) -> Hashable:
    demand = waiter.demand
    avoided = frozenset(demand.avoided - demand.found_full)
    return need_of(demand), frozenset(demand.barred), avoided, demand.crowded, demand.awaits_trial
