"""The control plane: it joins the fleet, routing and jobs.

It does no I/O. Its clock and its random numbers are passed in, so that a simulation can run it.
"""

import time
from collections.abc import Callable, Sequence
from random import Random

from control_plane.fleet.engine import Engine
from control_plane.fleet.link import Link
from control_plane.fleet.membership import Membership
from control_plane.fleet.processes import Processes
from control_plane.fleet.registry import Registry
from control_plane.jobs.admission import Admission, check_form, check_state
from control_plane.jobs.catalog import Catalog
from control_plane.jobs.charges import Charges
from control_plane.jobs.context import JobContext
from control_plane.jobs.job import Job
from control_plane.jobs.model_wait import ModelWait
from control_plane.jobs.observer import Observer, Totals
from control_plane.jobs.poison import Poison, hash_of
from control_plane.jobs.records import State
from control_plane.jobs.retry_budget import RetryBudget
from control_plane.jobs.scaling import Scaling
from control_plane.jobs.stalls import StallWatch
from control_plane.jobs.trials import Trials
from control_plane.routing.demand import share_of
from control_plane.routing.scheduler import Scheduler
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.store.interface import Store
from control_plane.store.memory import MemoryStore
from control_plane.teams.quotas import Quotas
from control_plane.teams.usage import UsageBook
from data_plane.access.callers import ANONYMOUS, Caller
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.runtime.clock import Clock
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachRequest, CacheChanges, OtherAttempt
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.inference_pb2 import GetStatusResponse
from tokenplane.v1.poison_pb2 import PoisonRequest
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Role
from tokenplane.v1.request_pb2 import Request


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
        """`wall` gives the time of day, on which only limits for a day depend."""
        self.clock = clock
        self.observers = list(observers)
        self.started_at = clock.now()
        self.stopping = False
        #: The admitted requests, oldest first.
        self.jobs: dict[Job, None] = {}
        #: Those among them that have a `Request.response_id`, by that.
        self.responses: dict[str, Job] = {}
        self.store: Store = MemoryStore(clock, lambda: self.settings)
        self.totals = Totals()
        self.usage = UsageBook(wall)
        self.quotas = Quotas(clock, self.usage)
        self.registry = Registry()
        self.processes = Processes()
        self._scaling = Scaling(self.registry)
        self.scheduler = Scheduler(routing, self.registry, clock, rng)
        self.poison = Poison(self.registry, clock, lambda: self.settings, self._refuse_poison)
        self._trials = Trials(self.poison, self.scheduler, clock)
        self._stalls = StallWatch(self.registry, self.scheduler)
        self._context = JobContext(
            settings,
            clock,
            rng,
            self.registry,
            self.scheduler,
            RetryBudget(self.started_at),
            self.poison,
            self._trials,
            self._stalls,
            Charges(self.quotas),
            self.totals,
            self.observers,
        )
        self.catalog = Catalog(self._context)
        self.model_wait = ModelWait(self._context, self.catalog)
        self._membership = Membership(self.registry, self.processes, settings, self)
        self._will_reconsider = False
        self.scheduler.on_replan.append(self._reconsider_soon)
        self._admission = Admission()
        self._plan_sweep()

    @property
    def settings(self) -> ControlSettings:
        return self._context.settings

    @settings.setter
    def settings(self, settings: ControlSettings) -> None:
        self._context.settings = settings
        self.catalog.configure()
        self.model_wait.look_again()

    # Requests

    def start(
        self,
        request: Request,
        sink: ClientSink,
        caller: Caller = ANONYMOUS,
        was_admitted: bool = False,
    ) -> Job:
        job = Job(self._context, request, caller, sink, self._leave)
        job.was_admitted = was_admitted
        for observer in self.observers:
            observer.admitted(job)
        job.guard(self._admit, job)
        return job

    def refused(self, reason: Reason.ValueType) -> None:
        self.totals.requests += 1
        self.totals.failures += 1
        for observer in self.observers:
            observer.refused(reason)

    def _admit(self, job: Job) -> None:
        settings = self._context.settings
        try:
            job.asked_model = check_form(job.request, settings)
            if job.request.relay.state_key:
                job.asked_model = check_state(job.request, job.caller, self.registry)
            if self.stopping:
                raise _shut_down()
            quotas = self.quotas.of(job.caller) if job.caller.limits else None
            if quotas and not job.was_admitted:
                self.quotas.check(quotas, job.caller.team)
            if self._admission.is_full(settings):
                self.scheduler.make_room(share_of(job.request, job.caller), may_send=False)
            self._admission.enter(settings)
        except Failure as failure:
            job.fail(failure)
            return
        self.jobs[job] = None
        if quotas:
            job.quotas = quotas
            self.quotas.enter(quotas, is_new=not job.was_admitted)
        if response_id := job.request.response_id:
            self.responses[response_id] = job
        self._context.retry_budget.deposit()
        job.admitted()
        self.model_wait.enter(job)

    def _leave(self, job: Job, failure: Failure | None) -> None:
        if job in self.jobs:
            del self.jobs[job]
            if self.responses and self.responses.get(job.request.response_id) is job:
                del self.responses[job.request.response_id]
            self._admission.leave(None if failure else self.clock.now() - job.arrived_at)
            if job.wanted_model or (failure and job.past_waits and not job.tries):
                self._scaling.note_missed(job, self.clock.now())
            if failure is not None:
                self.model_wait.leave(job)
                self.scheduler.withdraw(job)
                if job.model and failure.reason in (error.REASON_CANCELLED, error.REASON_TIMEOUT):
                    self.scheduler.gave_up(job.demand)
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
            if job.model and (refusal := self.poison.refusal(hash_of(job.demand))):
                job.fail(refusal)

    def waiting(self) -> list[Job]:
        """The requests that wait for their model, are queued or back off."""
        return [job for job in self.jobs if job.state is not State.RUNNING]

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

    def demands(self) -> dict[str, float]:
        """For each model, how many engines this replica's requests would keep at work."""
        return self._scaling.demands(self.jobs, self.catalog.expected(), self.clock.now())

    # Engines

    def attach(self, first: AttachRequest) -> Link:
        """Open a link with an engine's first frame, or raise Failure."""
        return self._membership.attach(first, self.clock.now())

    def engine_joined(self, engine: Engine) -> None:
        self.scheduler.engine_joined(engine)
        self._stalls.engine_joined(engine)
        self.poison.engine_joined(engine)

    def engine_changed(self, engine: Engine) -> None:
        self.scheduler.engine_changed(engine)
        self.model_wait.look_again()
        for observer in self.observers:
            observer.engine_changed(engine)

    def engine_left(self, engine: Engine) -> None:
        self._stalls.engine_left(engine)
        self.scheduler.engine_left(engine)
        for observer in self.observers:
            observer.engine_left(engine)

    def _reconsider_soon(self) -> None:
        """A model has come up or gone down, which may send a route's waiting requests elsewhere."""
        if self.catalog.routes and not self._will_reconsider:
            self._will_reconsider = True
            self.clock.call_later(0, self._reconsider)

    def _reconsider(self) -> None:
        self._will_reconsider = False
        for job in self.waiting():
            job.guard(job.reconsider)

    def cache_changed(self, engine: Engine, changes: CacheChanges) -> None:
        self.scheduler.cache_changed(engine, changes)

    def load_changed(self, engine: Engine) -> None:
        self.scheduler.load_changed(engine)

    def others_changed(self, engine: Engine, moments: Sequence[OtherAttempt]) -> None:
        if not engine.made_progress:
            engine.made_progress = any(
                each.HasField("first_token") or each.ended.completion_tokens for each in moments
            )
        self.scheduler.others_changed(engine, moments)

    def kv_stranded(self, count: int) -> None:
        self.totals.stranded += count

    def poison_reported(self, entries: Sequence[PoisonRequest]) -> None:
        self.poison.take(entries)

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
        self._stalls.sweep(period, self.settings.stall_timeout)
        self._trials.expire(now)
        for observer in self.observers:
            observer.swept()


def _shut_down() -> Failure:
    return Failure(error.REASON_SHUTTING_DOWN, "the control plane is shutting down")
