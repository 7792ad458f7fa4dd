"""The base classes of wait lists. A wait list holds the requests that wait for one reason."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Protocol

from control_plane.queue.fair_queue import FairQueue, Lane
from control_plane.queue.timers import Deadline, Timers
from control_plane.queue.waiter import Waiter
from control_plane.routing.eligibility import requirements_of
from control_plane.routing.placement import Wait
from control_plane.routing.state import FleetState
from tokenplane.v1.request_pb2 import PRIORITY_HIGH


class WaitList:
    """Keeps the deadlines and the accounting. `name` is the `reason` label of the wait metrics."""

    def __init__(self, name: str, timers: Timers) -> None:
        self.name = name
        #: Each waiter's deadline. A request is in at most one list at a time.
        self.waiters: dict[Waiter, Deadline] = {}
        self._timers = timers

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        self.waiters.pop(waiter).cancel()
        state = waiter.waits
        state.current = ""
        state.seconds[self.name] += self._timers.now() - state.entered_at

    def _set_deadline(self, waiter: Waiter, seconds: float, then: Callable[[], None]) -> None:
        """Enter the request into the list, or move its deadline if it is there."""
        if waiter in self.waiters:
            self.waiters[waiter].cancel()
        else:
            state = waiter.waits
            state.current, state.entered_at = self.name, self._timers.now()
            state.seconds.setdefault(self.name, 0.0)
        self.waiters[waiter] = self._timers.call_later(seconds, lambda: waiter.guard(then))


class Delay(WaitList):
    """A wait for a time that is known in advance."""

    def add(self, waiter: Waiter, seconds: float, then: Callable[[], None]) -> None:
        def expire() -> None:
            self.remove(waiter)
            then()

        self._set_deadline(waiter, seconds, expire)


class Dispatcher(Protocol):
    """The scheduler, as its wait lists use it."""

    def submit(self, waiter: Waiter) -> None: ...

    def enter(self, waiter: Waiter) -> None: ...

    def offer(self, waiter: Waiter, may_hold: bool = True) -> bool: ...

    def withdraw(self, waiter: Waiter) -> None: ...


class PlacementWait(WaitList, ABC):
    """A wait that `place` has decided. Its requests count against --max-queue."""

    def __init__(self, name: str, timers: Timers, routing: FleetState, scheduler: Dispatcher):
        super().__init__(name, timers)
        self.queue: FairQueue[Waiter] = FairQueue()
        self._routing, self._scheduler = routing, scheduler

    @abstractmethod
    def add(self, waiter: Waiter, wait: Wait) -> None:
        """Queue the request, and `offer` it to the scheduler whenever it may be placeable."""

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        super().remove(waiter)
        self.queue.remove(waiter)


def lane_of(waiter: Waiter) -> Lane:
    """A request's place in the fair queue. An answer interrupted here outranks every priority."""
    priority, team = waiter.demand.facts.tenant
    return Lane(priority + PRIORITY_HIGH * waiter.demand.interrupted_here, team, shape_of(waiter))


def shape_of(waiter: Waiter) -> Hashable:
    """A key that is equal for requests that the same targets could take."""
    demand, crowded, needs_trial = waiter.demand, waiter.waits.crowded, waiter.health.needs_trial
    return requirements_of(demand), demand.barred, demand.avoided, crowded, needs_trial


def cost_of(waiter: Waiter, prompt_tokens: int) -> float:
    """What a request uses of its team's fair share."""
    facts = waiter.demand.facts
    return (prompt_tokens + facts.output_tokens) / facts.weight
