"""A request as the scheduler sees it, and its lane in a queue."""

from collections.abc import Hashable
from typing import Protocol

from control_plane.routing.demand import Demand
from control_plane.routing.eligibility import need_of
from control_plane.routing.ledger import Route
from control_plane.routing.queue import Lane
from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import PRIORITY_HIGH, PRIORITY_LOW


class Waiter(Protocol):
    """A submitted request. It is launched or failed, unless it is withdrawn first."""

    demand: Demand
    kv_wait_seconds: float

    def launch(self, route: Route) -> None: ...

    def fail(self, failure: Failure) -> None: ...

    def held(self) -> None:
        """It has begun to wait for KV memory."""


def lane_of(waiter: Waiter) -> Lane:
    demand = waiter.demand
    priority = min(max(demand.priority, PRIORITY_LOW), PRIORITY_HIGH) + 3 * demand.resumes
    return Lane(priority, demand.caller.name, fit_of(waiter))


def fit_of(waiter: Waiter) -> Hashable:
    demand = waiter.demand
    avoided = frozenset(demand.avoided - demand.found_full)
    return need_of(demand), frozenset(demand.barred), avoided, demand.crowded
