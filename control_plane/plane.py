"""The control plane: its parts, joined. It does no I/O, and takes time and chance from outside."""

import logging
from collections.abc import Sequence
from random import Random

from control_plane.admission import Admission
from control_plane.breaker import RetryBudget
from control_plane.engine import Engine
from control_plane.job import Job
from control_plane.link import Link
from control_plane.lobby import Lobby
from control_plane.observer import Observer, Totals
from control_plane.registry import Pool, Registry
from control_plane.routing.demand import Demand
from control_plane.routing.scheduler import Scheduler
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from data_plane.transport.access import ANONYMOUS, Caller
from data_plane.transport.clock import Clock
from data_plane.transport.failure import Failure
from data_plane.transport.seam import Sink
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachRequest
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.inference_pb2 import GetStatusResponse
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Role
from tokenplane.v1.request_pb2 import Request

log = logging.getLogger("tokenplane.control")


class ControlPlane:
    def __init__(
        self,
        settings: ControlSettings,
        routing: RoutingSettings,
        clock: Clock,
        rng: Random,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.settings = settings
        self.clock = clock
        self.rng = rng
        self.observers = list(observers)
        self.started_at = clock.now()
        self.stopping = False
        #: The admitted requests, oldest first.
        self.jobs: dict[Job, None] = {}
        self.totals = Totals()
        self.registry = Registry()
        self.scheduler = Scheduler(routing, self.registry, clock, rng)
        self.lobby = Lobby(self)
        self.retry_budget = RetryBudget(self.started_at)
        self._admission = Admission()
        self._plan_sweep()

    # Requests

    def start(self, request: Request, sink: Sink, caller: Caller = ANONYMOUS) -> Job:
        job = Job(self, request, caller, sink)
        for observer in self.observers:
            observer.admitted(job)
        job.guard(job.admit)
        return job

    def refused(self, reason: Reason.ValueType) -> None:
        self.totals.requests += 1
        self.totals.failures += 1
        for observer in self.observers:
            observer.refused(reason)

    def enter(self, job: Job) -> None:
        """Count a job in, or raise Failure."""
        if self.stopping:
            raise _shut_down()
        self._admission.enter(job.caller, self.settings, job.arrived_at)
        self.jobs[job] = None
        self.retry_budget.deposit()

    def demand_of(self, request: Request, pool: Pool, caller: Caller, now: float) -> Demand:
        demand = Demand(request, pool, caller, now)
        if request.HasField("relay") and request.relay.state_key:
            demand.engine_name = self.registry.holder(request.relay.state_key)
        return demand

    def leave(self, job: Job, failure: Failure | None) -> None:
        if job in self.jobs:
            del self.jobs[job]
            self._admission.leave(job.caller)
            if failure is not None:
                self.lobby.leave(job)
                self.scheduler.withdraw(job)
        totals = self.totals
        totals.requests += 1
        totals.failures += failure is not None and failure.reason != error.REASON_CANCELLED
        if job.first_token_at is not None:
            totals.first_tokens += 1
            totals.first_token_seconds += job.first_token_at - job.arrived_at
        for observer in self.observers:
            observer.ended(job, failure)

    def waiting(self) -> list[Job]:
        """The requests that no engine works on: in the lobby, in the queue, or backing off."""
        return [job for job in self.jobs if job.running is None]

    def status(self) -> GetStatusResponse:
        def healthy(role: Role.ValueType) -> int:
            engines = self.registry.engines.values()
            return sum(each.role == role and not each.condition.trouble for each in engines)

        return GetStatusResponse(
            ready=not self.stopping
            and any(map(self.scheduler.ready, self.registry.pools.values())),
            mixed=healthy(ROLE_MIXED),
            prefill=healthy(ROLE_PREFILL),
            decode=healthy(ROLE_DECODE),
            requests=len(self.jobs),
        )

    # Engines

    def attach(self, first: AttachRequest) -> Link:
        """Open a link with an engine's first frame, or raise Failure."""
        link = Link(self, first.hello)
        engine = link.engine
        engine.set_condition(first.heartbeat.condition)
        if holder := self.registry.engines.get(engine.name):
            holder.link.replaced = True
            holder.link.close(Failure(error.REASON_CANCELLED, "another engine took its name"))
        self.registry.add(engine)
        self.scheduler.engine_joined(engine)
        log.info("engine %r attached with %s", engine.name, ", ".join(engine.models) or "no model")
        try:
            link.handle(AttachRequest(heartbeat=first.heartbeat))
        except Failure as failure:
            link.close(failure)
            raise
        self.engine_changed(engine)
        return link

    def engine_changed(self, engine: Engine) -> None:
        self.scheduler.engine_changed(engine)
        self.lobby.look_again()

    def engine_left(self, engine: Engine) -> None:
        self.registry.remove(engine)
        self.scheduler.engine_left(engine)

    # Time

    def end_requests(self) -> None:
        self.stopping = True
        # The waiting ones go first, or they would be started on the room that the others leave.
        for job in self.waiting() + list(self.jobs):
            job.fail(_shut_down())

    def close(self) -> None:
        """End every request and link."""
        self.end_requests()
        self._sweep_timer.cancel()
        for engine in list(self.registry.engines.values()):
            engine.link.close(_shut_down())

    def _plan_sweep(self) -> None:
        settings = self.settings
        shortest = min(
            settings.request_timeout_secs,
            settings.first_token_timeout,
            settings.idle_timeout,
            settings.pause_timeout,
            settings.heartbeat_timeout,
        )
        period = min(max(shortest / 8, 0.01), 1.0)
        self._sweep_timer = self.clock.call_later(period, lambda: self._sweep(period))

    def _sweep(self, period: float) -> None:
        self._plan_sweep()
        now = self.clock.now()
        for engine in list(self.registry.engines.values()):
            engine.link.check(period)
        for job in list(self.jobs):
            if not job.done:
                job.guard(job.check, now)


def _shut_down() -> Failure:
    return Failure(error.REASON_SHUTTING_DOWN, "the control plane is shutting down")
