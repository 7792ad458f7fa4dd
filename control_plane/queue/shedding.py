"""Load shedding for the requests that wait for an engine (--shed-overload).

`LoadShedder` keeps a `TenantQueue` for each model, priority class and team that has waiting
requests, feeds it events, and acts on its judgements. `overload.py` has the rules.
"""

import math
from collections.abc import Callable

from control_plane.admission.facts import Tenant
from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.queue.overload import TenantQueue
from control_plane.queue.timers import Deadline, Timers
from control_plane.queue.waiter import Waiter, WaitState
from control_plane.routing.demand import Demand
from control_plane.routing.state import FleetState

_POLL_SECONDS = 0.25
# A client is taken to have given up because of the queue if it waited this long, and for this
# fraction of the request's life.
_LONG_WAIT, _LONG_FRACTION = 1.0, 1 / 3

_Key = tuple[Pool, Tenant]


class LoadShedder:
    """`shed` refuses a waiting request. `reorder` is called when an overload begins or ends."""

    def __init__(
        self,
        timers: Timers,
        routing: FleetState,
        shed: Callable[[Waiter], None],
        reorder: Callable[[TenantQueue], None],
    ) -> None:
        self._timers, self._routing, self._shed, self._reorder = timers, routing, shed, reorder
        self._queues: dict[_Key, TenantQueue] = {}
        self._queue_of: dict[Waiter, TenantQueue] = {}
        self._poll_timer: Deadline | None = None

    # Events

    def add(self, waiter: Waiter) -> TenantQueue | None:
        """Track a request that begins to wait. Returns None if it is exempt from shedding."""
        demand, now = waiter.demand, self._timers.now()
        if waiter.waits.is_protected or demand.resumes or not self._is_enabled():
            return None
        if (queue := self._queues.get(key := _key_of(demand))) is None:
            queue = self._queues[key] = TenantQueue(now)
        queue.add(waiter, now)
        self._queue_of[waiter] = queue
        if self._poll_timer is None:
            self._poll_timer = self._timers.call_later(_POLL_SECONDS, self._poll)
        return queue

    def trim(self, queue: TenantQueue) -> None:
        """Shed the request that a newcomer has pushed out of an overloaded queue."""
        if (waiter := queue.pushed_out()) is not None and self._is_serving(waiter.demand.pool):
            self._shed(waiter)

    def remove(self, waiter: Waiter, has_started: bool) -> None:
        if (queue := self._queue_of.pop(waiter, None)) is not None:
            queue.remove(waiter, has_started, self._timers.now())
            self._drop_if_idle(_key_of(waiter.demand), queue)

    def refused(self, demand: Demand) -> float:
        """Record that a request was not served in time. Returns its Retry-After, or 0."""
        limit = self._routing.settings.queue_time_limit
        patience = min(limit, demand.deadline - demand.arrived_at)
        return self.retry_after(demand) if self._note_miss(demand, patience) else 0

    def gave_up(self, demand: Demand, waits: WaitState) -> None:
        """Record that a client has disconnected, or that its deadline has passed."""
        life = self._timers.now() - demand.arrived_at
        if waits.last_engine_wait >= max(_LONG_WAIT, _LONG_FRACTION * life):
            self._note_miss(demand, life)

    def rejected_as_busy(self, demand: Demand, waits: WaitState) -> None:
        """Record that an engine answered "busy" to a request that had waited for it."""
        if waits.last_engine_wait and (queue := self._queues.get(_key_of(demand))) is not None:
            queue.undo_start()

    def capacity_changed(self, engine: Engine) -> None:
        for (pool, _), queue in self._queues.items():
            if pool.name in engine.models:
                queue.reset_rate()

    # Queries

    def retry_after(self, demand: Demand) -> float:
        queue, limit = self._queues.get(_key_of(demand)), self._routing.settings.queue_time_limit
        return 0 if queue is None else queue.retry_after(limit, self._timers.now())

    def expected_wait(self, demand: Demand) -> float:
        """How long the tenant's last request will wait, or 0 if that is not known yet."""
        queue = self._queues.get(_key_of(demand))
        return 0 if queue is None or queue.max_rate(0) == math.inf else len(queue) / queue.rate

    def _is_enabled(self) -> bool:
        settings = self._routing.settings
        return settings.shed_overload and (settings.max_waiting_time or 0) >= 0

    def _is_serving(self, pool: Pool) -> bool:
        """Waiting for a model that is paused, or has no engine at the moment, is not overload."""
        return self._routing.is_ready(pool) and not pool.is_paused

    def _note_miss(self, demand: Demand, patience: float) -> bool:
        """Returns whether the miss counts towards an overload."""
        queue = self._queues.get(_key_of(demand))
        if queue is None or not self._is_serving(demand.pool):
            return False
        if queue.note_miss(patience, self._timers.now()):
            self._reorder(queue)
        return True

    def _poll(self) -> None:
        now, by_pool = self._timers.now(), dict[Pool, list[TenantQueue]]()
        for key, queue in list(self._queues.items()):
            queue.advance(now)
            if queue.recover(now):
                self._reorder(queue)
            self._drop_if_idle(key, queue)
            by_pool.setdefault(key[0], []).append(queue)
        self._poll_timer = None
        if self._queues:
            self._poll_timer = self._timers.call_later(_POLL_SECONDS, self._poll)
        for pool, queues in by_pool.items():
            if self._is_enabled() and self._is_serving(pool):
                running = sum(engine.leases - engine.background for engine in pool.engines)
                self._shed_late(queues, running, now)

    def _shed_late(self, queues: list[TenantQueue], running: int, now: float) -> None:
        rates = [queue.max_rate(running) for queue in queues]
        service_time = running / sum(rates)  # Little's law.
        limit = self._routing.settings.queue_time_limit
        for queue, rate in zip(queues, rates, strict=True):
            for waiter in queue.too_late(rate, limit, service_time, now) if rate < math.inf else ():
                self._shed(waiter)

    def _drop_if_idle(self, key: _Key, queue: TenantQueue) -> None:
        """Forget an empty queue, so that each burst is judged only by its own requests."""
        if not (len(queue) or queue.is_overloaded):
            del self._queues[key]


def _key_of(demand: Demand) -> _Key:
    return demand.pool, demand.facts.tenant
