"""`ControlPlane`: builds the packages of the control plane, and passes events between them.

It admits each request and hands it to a `Job`, forwards engine events to routing, health and the
queue, and runs the periodic sweep that enforces time limits. It does no I/O. Its clock and its
random numbers are passed in, so that a simulation can run it.
"""

import time
from collections.abc import Callable, Sequence
from random import Random

from control_plane.admission.checks import check_form, check_state
from control_plane.admission.concurrency import ConcurrencyLimit
from control_plane.admission.facts import facts_of
from control_plane.fleet.engine import Engine
from control_plane.fleet.link import Link
from control_plane.fleet.membership import Membership
from control_plane.fleet.processes import Processes
from control_plane.fleet.registry import Pool, Registry
from control_plane.health.monitor import HealthMonitor
from control_plane.jobs.background import BackgroundJob
from control_plane.jobs.catalog import Catalog
from control_plane.jobs.charges import Charges
from control_plane.jobs.context import JobContext
from control_plane.jobs.job import Job
from control_plane.jobs.observer import Observer, Totals
from control_plane.jobs.records import State
from control_plane.jobs.retry_budget import RetryBudget
from control_plane.jobs.scaling import Scaling
from control_plane.queue.scheduler import Scheduler
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.state import FleetState
from control_plane.settings import ControlSettings, RouteSettings
from control_plane.teams.quotas import Quotas
from control_plane.teams.usage import UsageBook
from data_plane.access.callers import ANONYMOUS, Caller
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.runtime.clock import Clock
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.admin_pb2 import ExplainRouteResponse
from tokenplane.v1.engine_pb2 import AttachRequest, CacheChanges, OtherAttempt
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.inference_pb2 import GetStatusResponse
from tokenplane.v1.poison_pb2 import PoisonRequest
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Role
from tokenplane.v1.request_pb2 import Request

# After a start, the engines of an unknown model may just be slower to reconnect than the others.
_SETTLING_SECONDS = 2.0
_MIN_BACKGROUND_MARGIN = 16


class ControlPlane:
    def __init__(
        self,
        settings: ControlSettings,
        routing: RoutingSettings,
        clock: Clock,
        rng: Random,
        observers: Sequence[Observer] = (),
        wall: Callable[[], float] = time.time,
    ) -> None:
        """`wall` returns the time of day, which daily quotas and the history need."""
        self.clock = clock
        self.observers = list(observers)
        self.started_at = clock.now()
        self.stopping = False
        #: The admitted requests, oldest first.
        self.jobs: dict[Job, None] = {}
        #: The admitted requests that have a `Request.response_id`, by that id.
        self.responses: dict[str, Job] = {}
        self.totals = Totals()
        self.usage = UsageBook(wall)
        self.quotas = Quotas(clock, self.usage)
        self.registry = Registry()
        self.processes = Processes()
        self.routing = FleetState(routing, self.registry, clock, rng)
        self.health = HealthMonitor(
            self.registry,
            self.routing,
            clock,
            settings=lambda: self._context.settings,
            dispatch=lambda: self.scheduler.dispatch(),
            on_poison=self._refuse_poison,
        )
        self.poison = self.health.poison
        self.scheduler: Scheduler = Scheduler(
            self.routing, self.health.trials, self.quotas, clock, rng
        )
        self.catalog = Catalog(self.registry, self.routing, settings)
        self._context: JobContext = JobContext(
            settings,
            clock,
            rng,
            self.catalog,
            self.routing,
            self.scheduler,
            self.health,
            RetryBudget(self.started_at),
            Charges(self.quotas),
            self.totals,
            self.observers,
        )
        self._membership = Membership(self.registry, self.processes, settings, self)
        #: By `is_background`: waiting background requests must not keep others out.
        self._concurrency = ConcurrencyLimit(), ConcurrencyLimit()
        self._scaling = Scaling(self.registry)
        self._will_reconsider = False
        self.routing.on_eligibility_change.append(self._reconsider_soon)
        clock.call_later(_SETTLING_SECONDS, self._settle)
        self._plan_sweep()

    @property
    def settings(self) -> ControlSettings:
        return self._context.settings

    @settings.setter
    def settings(self, settings: ControlSettings) -> None:
        self._context.settings = settings
        self.catalog.configure(settings)
        self.scheduler.model_wait.models_changed()

    # Requests

    def start(
        self,
        request: Request,
        sink: ClientSink,
        caller: Caller = ANONYMOUS,
        was_admitted: bool = False,
    ) -> Job:
        kind = BackgroundJob if request.priority < 0 or caller.priority < 0 else Job
        job = kind(self._context, request, caller, sink, was_admitted, self._leave)
        for observer in self.observers:
            observer.admitted(job)
        job.guard(self._admit, job)
        return job

    def explain(self, request: Request) -> ExplainRouteResponse:
        """Where a request would go now. Raises Failure if it is invalid, or has no model."""
        check_form(request, self.settings)
        facts = facts_of(request, ANONYMOUS)
        if isinstance(pool := self.catalog.find(facts.model, ANONYMOUS), RouteSettings):
            pool = self.catalog.choose(pool, request, facts, Random()).first(skip_down=True)
        if pool is None:
            why = f"no engine serves the model {facts.model!r} yet"
            raise Failure(error.REASON_UNAVAILABLE, why)
        return self.scheduler.explain(
            self.routing.demand_of(request, facts, pool, self.clock.now())
        )

    def refused(self, reason: Reason.ValueType) -> None:
        """Count a request that was refused before it became a job."""
        self.totals.requests += 1
        self.totals.failures += 1
        for observer in self.observers:
            observer.refused(reason)

    def _admit(self, job: Job) -> None:
        settings, request, caller = self._context.settings, job.request, job.caller
        model = job.facts.model
        try:
            check_form(request, settings)
            if job.facts.state_key:
                model = check_state(request, caller, self.registry)
            if self.stopping:
                raise _shut_down()
            quotas = self.quotas.of(caller) if caller.limits else ()
            limit_wait, may_wait = self.scheduler.limit_wait, 0.0
            if quotas and not job.was_admitted:
                may_wait = limit_wait.check(caller, quotas, job.facts)
            concurrency = self._concurrency[job.facts.is_background]
            is_full = concurrency.is_full(settings) and not job.facts.is_background
            if is_full and not (limit_wait.evict() or may_wait):
                self.scheduler.evict_for(job.facts.tenant, may_start=False)
            concurrency.enter(settings)
        except Failure as failure:
            job.fail(failure)
            return
        self.jobs[job] = None
        if request.response_id:
            self.responses[request.response_id] = job
        job.begin(model, quotas, may_wait)

    def _leave(self, job: Job, failure: Failure | None) -> None:
        if job in self.jobs:
            del self.jobs[job]
            if self.responses and self.responses.get(job.request.response_id) is job:
                del self.responses[job.request.response_id]
            seconds = None if failure else self.clock.now() - job.arrived_at
            self._concurrency[job.facts.is_background].leave(seconds)
            if job.wanted_model or (failure and job.waits.has_lacked_engines and not job.tries):
                self._scaling.note_missed(job, self.clock.now())
        totals = self.totals
        totals.requests += 1
        totals.failures += failure is not None and failure.reason != error.REASON_CANCELLED
        if job.first_token_at is not None:
            totals.first_tokens += 1
            totals.first_token_seconds += job.first_token_at - job.arrived_at
        for observer in self.observers:
            observer.ended(job, failure)

    def _refuse_poison(self, entries: Sequence[PoisonRequest]) -> None:
        for entry in entries:
            for observer in self.observers:
                observer.poison_found(entry)
        for job in self.waiting():
            if job.model and (refusal := self.health.refusal(job.health, job.demand)):
                job.fail(refusal)

    def waiting(self) -> list[Job]:
        """The admitted requests that are not running on an engine."""
        return [job for job in self.jobs if job.state is not State.RUNNING]

    def status(self) -> GetStatusResponse:
        def healthy(role: Role.ValueType) -> int:
            engines = self.registry.engines.values()
            return sum(each.role == role and not each.condition.trouble for each in engines)

        return GetStatusResponse(
            ready=not self.stopping
            and any(map(self.routing.is_ready, self.registry.pools.values())),
            mixed=healthy(ROLE_MIXED),
            prefill=healthy(ROLE_PREFILL),
            decode=healthy(ROLE_DECODE),
            requests=len(self.jobs),
        )

    def background_window(self, model: str) -> int:
        """How many requests a batch for the model should keep in flight to fill the spare slots."""
        try:
            found = self.catalog.find(model, ANONYMOUS)
        except Failure:
            found = None
        engines = found.engines if isinstance(found, Pool) else self.registry.engines.values()
        running = sum(each.leases for each in engines)
        return running + max(running // 2, _MIN_BACKGROUND_MARGIN)

    def demands(self) -> dict[str, float]:
        """For each model, how many engines this replica's requests would keep busy."""
        return self._scaling.demands(self.jobs, self.catalog.expected(), self.clock.now())

    # Engines

    def attach(self, first: AttachRequest) -> Link:
        """Open a link with an engine's first frame, or raise Failure."""
        return self._membership.attach(first, self.clock.now())

    # `Membership` calls the methods below. Routing and health apply each event before the scheduler
    # dispatches, so that a placement never sees half of an update.

    def engine_joined(self, engine: Engine, has_work: bool) -> None:
        self.routing.engine_joined(engine)
        self.health.engine_joined(engine, has_work)

    def work_reported(self, engine: Engine) -> None:
        self.health.work_reported(engine)

    def engine_changed(self, engine: Engine) -> None:
        self.routing.engine_changed(engine)
        self.health.engine_changed(engine)
        self.scheduler.engine_changed(engine)
        for observer in self.observers:
            observer.engine_changed(engine)

    def engine_left(self, engine: Engine) -> None:
        self.health.engine_left(engine)
        self.routing.engine_left(engine)
        self.scheduler.engine_left(engine)
        for observer in self.observers:
            observer.engine_left(engine)

    def cache_changed(self, engine: Engine, changes: CacheChanges) -> None:
        self.routing.cache_changed(engine, changes)

    def load_changed(self, engine: Engine) -> None:
        self.health.load_changed(engine)
        self.routing.load_changed(engine)
        self.scheduler.load_changed(engine)

    def other_attempts_changed(self, engine: Engine, events: Sequence[OtherAttempt]) -> None:
        self.health.other_attempts_changed(engine, events)
        self.routing.other_attempts_changed(engine, events)
        self.scheduler.dispatch()

    def kv_stranded(self, count: int) -> None:
        self.totals.stranded += count

    def poison_reported(self, entries: Sequence[PoisonRequest]) -> None:
        self.poison.merge(entries)

    # Models and routes

    def _settle(self) -> None:
        self.catalog.is_settled = True
        self.scheduler.model_wait.models_changed()

    def _reconsider_soon(self, _: Engine) -> None:
        """A model may have come up or gone down, which can move the waiting requests of a route."""
        if self.catalog.routes and not self._will_reconsider:
            self._will_reconsider = True
            self.clock.call_later(0, self._reconsider)

    def _reconsider(self) -> None:
        self._will_reconsider = False
        for job in self.waiting():
            job.guard(job.reconsider_model)

    # Shutdown and the sweep

    def end_requests(self) -> None:
        self.stopping = True
        # Waiting requests end first, or they would start in the slots that the running ones free.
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
            settings.stall_timeout,
        )
        period = min(max(shortest / 8, 0.01), 1.0)
        self._sweep_timer = self.clock.call_later(period, lambda: self._sweep(period))

    def _sweep(self, period: float) -> None:
        self._plan_sweep()
        now = self.clock.now()
        for engine in list(self.registry.engines.values()):
            engine.link.check(period)
        for job in list(self.jobs):
            if job.state is not State.ENDED:
                job.guard(job.check, now)
        self.health.sweep(period)
        for observer in self.observers:
            observer.swept()


def _shut_down() -> Failure:
    return Failure(error.REASON_SHUTTING_DOWN, "the control plane is shutting down")
