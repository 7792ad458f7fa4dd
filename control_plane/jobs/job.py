"""A job is one request inside the control plane, from admission to its end.

    ARRIVED -> [WAITING_FOR_MODEL] -> QUEUED -> RUNNING -> ENDED
                                        ^          |
                                        BACKING_OFF

The methods come in the order of that life:

1. The job looks its model up, and builds a `Demand` on it.
2. It submits itself to the scheduler, which answers with `launch` or `refuse`, at once or later.
3. `launch` starts an attempt. Tokens flow from the attempt to the client without passing the job.
4. If the attempt fails, `Retries` returns either a narrower demand or the final error. The job then
   backs off and returns to step 2. If its route has another model, it returns to step 1 instead of
   failing.
5. If the engine seems to hang, the job returns to step 2 while the attempt goes on: see `hedge.py`.
6. Every outcome passes through `_end`, once, from any state.

The job does no waiting itself, apart from the client's deadline. Its other time limits are checked
by the periodic sweep, so they cost no timer per request or token. `records.py` has its data.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVarTuple

from msgspec.structs import replace

from control_plane.admission.checks import check_truncation
from control_plane.admission.forms import drop_routing_prompt
from control_plane.fleet.registry import Pool
from control_plane.jobs.attempt import Attempt
from control_plane.jobs.context import JobContext
from control_plane.jobs.continuity import Continuity, check_resumption
from control_plane.jobs.hedge import Gate, Hedge
from control_plane.jobs.records import JobRecord, State
from control_plane.jobs.retries import NextAttempt, Retries, can_move, hung_engines
from control_plane.jobs.routes import RouteChoice
from control_plane.jobs.split_attempt import SplitAttempt
from control_plane.routing.lease import Leases
from control_plane.settings import RouteSettings
from control_plane.teams.quota import Quota
from data_plane.access.callers import Caller
from data_plane.answers.cache_hits import without_hidden_hits
from data_plane.answers.unary import UnaryCollector
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink, Sink
from data_plane.runtime.clock import Timer
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

Arguments = TypeVarTuple("Arguments")

log = logging.getLogger("tokenplane.control")

# In multiples of --stall-timeout: the pause after a hedge that no engine has answered, and the age
# at which a second attempt leaves an engine that has stalled too.
_HEDGE_AGAIN_AFTER, _REPLACE_HEDGE_AFTER = 3, 30


class Job(JobRecord):
    """Also the client's `RequestHandle`, and the scheduler's `Waiter`."""

    #: Set while the state is RUNNING.
    running: Attempt | SplitAttempt | None = None
    #: Set if the client has asked for a route.
    route: RouteChoice | None = None
    # Most jobs never need these four.
    _hedge: Hedge | None = None
    _retries: Retries | None = None
    _continuity: Continuity | None = None
    _deadline: Timer | None = None
    #: The last value reported through `ClientSink.queued`.
    _client_sees_queued = False
    _counted_tokens = 0
    _may_hedge_at = 0.0

    def __init__(
        self,
        context: JobContext,
        request: Request,
        caller: Caller,
        sink: ClientSink,
        was_admitted: bool,
        on_end: Callable[["Job", Failure | None], None],
    ) -> None:
        """`on_end` is called before the client gets the ending."""
        super().__init__(request, caller, sink, context.clock.now(), was_admitted)
        self._context, self._sink, self._on_end = context, sink, on_end

    @property
    def deltas(self) -> int:
        return self.past_deltas + sum(each.deltas for each in self._attempts() if each.open)

    def _attempts(self) -> tuple[Attempt | SplitAttempt, ...]:
        running = (self.running,) if self.running else ()
        return (self._hedge.first, *running) if self._hedge else running

    def is_open(self) -> bool:
        return self.state is not State.ENDED

    def guard(self, step: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Run a step of this job, so that a bug in it fails this job and no other."""
        try:
            step(*arguments)
        except Exception:
            log.exception("internal error in request %r", self.request.request_id)
            self.fail(Failure(error.REASON_INTERNAL, "the router failed; its log has the cause"))

    # 1. Find the model

    def begin(self, model: str, quotas: Sequence[Quota], may_wait: float) -> None:
        """Start the job, once admission has accepted it for a model name.

        Unless `may_wait` is 0, it first waits up to that many seconds for its quotas.
        """
        context = self._context
        self.asked_model = model
        context.retry_budget.deposit()
        if self.request.moved:  # A facade has moved it here from another replica.
            context.retry_budget.charge(self.arrived_at)
            self._count_retry(self.transcript is not None and self.transcript.begun)
        if self.facts.timeout is not None:
            seconds = self._time_limit()
            late = Failure(error.REASON_TIMEOUT, f"the deadline of {seconds:.3g} s has passed")
            self._deadline = context.clock.call_later(max(seconds, 0), lambda: self.fail(late))
        if may_wait:
            is_background, admit = self.facts.is_background, lambda: self._enter(quotas)
            context.scheduler.limit_wait.add(
                self, self.caller, quotas, is_background, may_wait, admit
            )
        else:
            self._enter(quotas)

    def _enter(self, quotas: Sequence[Quota]) -> None:
        if quotas:
            self.quotas = quotas
            self._context.charges.quotas.enter(
                quotas, self.facts.is_background, not self.was_admitted
            )
        self._find_model()

    def _time_limit(self) -> float:
        limit, own = self._context.settings.request_timeout_secs, self.facts.timeout
        return limit if own is None else min(own, limit)

    def _limited_seconds(self, now: float) -> float:
        """The time that counts against --request-timeout-secs."""
        return now - self.arrived_at

    def _find_model(self) -> None:
        context = self._context
        try:
            found = context.catalog.find_for(self)
        except Failure as failure:
            self.fail(failure)
            return
        if pool := self._first_of(found) if isinstance(found, RouteSettings) else found:
            if self.state is State.WAITING_FOR_MODEL:
                context.scheduler.withdraw(self)
            self._use_model(pool)
        elif self.state is State.ARRIVED:
            self.move_to(State.WAITING_FOR_MODEL)
            limit = context.scheduler.settings.outage_time_limit
            limit = min(limit, context.settings.request_timeout_secs)
            context.scheduler.model_wait.add(self, self.asked_model, limit, self._find_model)

    def _first_of(self, settings: RouteSettings) -> Pool | None:
        context = self._context
        if self.route is None or self.route.settings is not settings:
            self.route = context.catalog.choose(settings, self.request, self.facts, context.rng)
            self.has_fallback = self.route.has_several
        return self.route.first(
            skip_down=context.catalog.is_settled and not self.is_bound_to_weights
        )

    def _use_model(self, pool: Pool) -> None:
        context, request, facts, route = self._context, self.request, self.facts, self.route
        deadline = self.arrived_at + self._time_limit()
        admitted_at = self.arrived_at + self.waits.seconds.get("limit", 0)
        self.demand = context.routing.demand_of(
            request, facts, pool, admitted_at, deadline, route.settings.name if route else ""
        )
        self.model = pool.name
        if route is not None:
            self.wanted_model = route.skipped_first_choice(pool)
        else:
            drop_routing_prompt(request)  # With a route, another model may have to hash it again.
        if self.quotas:
            self.charged_tokens = context.charges.update(self, 0)
        self.seed = context.rng.getrandbits(63) if facts.seed is None else facts.seed
        try:
            check_truncation(facts, pool)
            context.health.screen(self.health, self.demand)
            if self.transcript and self.is_bound_to_weights:  # The answer began on another replica.
                self.seed = self.transcript.seed
                check_resumption(self.transcript, context.settings)
                self._continuity = Continuity(request, self.transcript, self, context.routing)
                self.demand = self._continuity.after_interruption(
                    self.demand, interrupted_here=False
                )
            elif self.transcript and facts.may_call_tools:
                self._continuity = Continuity(request, self.transcript, self, context.routing)
        except Failure as failure:
            self.fail(failure)
            return
        self._submit()

    # 2. Wait for an engine

    def _submit(self) -> None:
        self.move_to(State.QUEUED)
        self._context.scheduler.submit(self)

    def wait_began(self) -> None:
        self._report_queued(self.waits.may_be_refused)
        if self.route and self.has_fallback and self.model:
            # Consider the route's other models now, and again when its `max_wait` is up.
            timers = self._context.scheduler.timers
            left = self.demand.arrived_at + self.route.settings.max_wait - timers.now()
            for delay in {0, max(left + 0.001, 0)}:
                timers.call_later(delay, lambda: self.guard(self.reconsider_model))

    def _report_queued(self, is_queued: bool) -> None:
        if is_queued != self._client_sees_queued:
            self._client_sees_queued = is_queued
            self._sink.queued(is_queued)

    def reconsider_model(self) -> None:
        """Move to another model of the route, if this one is down or would take too long."""
        if self.state is State.QUEUED and self.route and self._may_change_model:
            scheduler = self._context.scheduler
            if pool := self.route.while_waiting(self.demand, scheduler, scheduler.timers.now()):
                self._change_model(pool)

    def refuse(self, failure: Failure) -> None:
        """The model cannot answer. Fall back to the route's next model, or else fail."""
        if self._hedge and failure.reason != error.REASON_INVALID_REQUEST:  # Only the hedge fails.
            delay = _HEDGE_AGAIN_AFTER * self._context.settings.stall_timeout
            self._may_hedge_at = self._context.clock.now() + delay
            self._keep_first()
            return
        route = self.route if self._may_change_model else None
        if route and (pool := route.after_failure(self.demand.pool, failure)):
            self._change_model(pool)
        else:
            self.fail(failure)

    @property
    def _may_change_model(self) -> bool:
        is_committed = self.is_bound_to_weights or self._hedge is not None
        return self.has_fallback and bool(self.model) and not is_committed

    def _change_model(self, pool: Pool) -> None:
        self.move_to(State.BACKING_OFF)
        self._retries = self._continuity = None
        self.answer, self.counted_prompt = self.transcript or self._sink, 0
        self._context.scheduler.change_model(self, lambda: self._use_model(pool))

    # 3. Run an attempt

    def launch(self, leases: Leases) -> None:
        context = self._context
        self.move_to(State.RUNNING)
        if self._client_sees_queued:
            self._report_queued(False)
        self.tries += 1
        self.engine_name = leases.lease.engine.name
        sink: Sink = self.transcript or UnaryCollector(self._sink)
        if self._hedge:
            sink = self._hedge.second_gate = Gate(sink, self._keep_second, self.is_open)
        if self._continuity:
            sink = self._continuity.join(leases, context.settings, sink)
        self.answer = sink
        if leases.prefill is None:
            self.running = Attempt(context, self, leases.lease, self._attempt_ended, self.guard)
        else:
            self.running = SplitAttempt(context, self, leases, self._attempt_ended, self.guard)
        if self.launched_at is None:
            self.launched_at = context.clock.now()
        self.running.start()

    def pause(self) -> None:
        """Apply backpressure from a slow client to the engine."""
        if self.paused_at is None:
            self.paused_at = self._context.clock.now()
            for attempt in self._attempts():
                attempt.pause(True)

    def unpause(self) -> None:
        if self.paused_at is not None:
            self.paused_at = None
            for attempt in self._attempts():
                attempt.pause(False)

    def check(self, now: float) -> None:
        """The periodic sweep: update the token counts and enforce the time limits."""
        context, settings = self._context, self._context.settings
        self._count_tokens(deltas := self.deltas)
        if self.quotas and self.model:
            self.charged_tokens = context.charges.update(self, deltas)
        if self._limited_seconds(now) > (limit := settings.request_timeout_secs):
            why = f"the request took over {limit:g} s (--request-timeout-secs)"
            self.fail(Failure(error.REASON_TIMEOUT, why))
        elif self.paused_at is not None and now - self.paused_at > settings.pause_timeout:
            why = f"the client did not read for {settings.pause_timeout:g} s (--pause-timeout)"
            self.fail(Failure(error.REASON_CANCELLED, why))
        else:
            self._check_attempts(now)

    def _check_attempts(self, now: float) -> None:
        if hedge := self._hedge:
            if self.running or any(leg.engine.hangs for leg in hedge.first.legs):
                hedge.first.check(now)
            else:  # The engine has recovered before a second attempt could start.
                self._keep_first()
        if running := self.running:
            running.check(now)
            if running is self.running:
                self._check_for_a_hang(running, now)
        elif self.state is State.QUEUED:
            self._context.scheduler.update_reason(self)
            self.reconsider_model()

    # 4. Retry

    def _attempt_ended(self, attempt: Attempt, failure: Failure | None) -> None:
        if self._hedge and attempt in self._hedge.first.legs:
            if failure is not None and self.running:
                self._keep_second()
                return
            self._keep_first()
        self.running = None
        if failure is None and self._continuity and self.is_open():
            self._continuity.finalize()
        if failure is None and self._hedge:
            self._keep_second()
        if self.state is State.ENDED or self.running:  # It runs on if only a hedge has diverged.
            return
        if failure is None or (self.transcript and self.transcript.complete):
            if attempt.deltas or attempt.send_origin():
                self._end(attempt.ending if attempt.ending and not failure else End(), None)
        else:
            self._recover(attempt, failure)

    def _recover(self, attempt: Attempt, failure: Failure) -> None:
        context = self._context
        if self.health.suspicion and (poison := context.health.refusal(self.health, self.demand)):
            self.fail(poison)
            return
        if self.transcript and self._continuity is None:
            self._continuity = Continuity(self.request, self.transcript, self, context.routing)
        self._retries = self._retries or Retries(context)
        outcome = self._retries.after(attempt, failure, self._continuity)
        if isinstance(outcome, Failure):
            self.refuse(outcome)
        else:
            self._retry(outcome)

    def _retry(self, retry: NextAttempt) -> None:
        self.move_to(State.BACKING_OFF)
        self.demand = retry.demand
        self._count_retry(retry.is_resumption)
        if retry.restarts_wait:
            self._context.scheduler.restart_time_limit(self)
        self._context.scheduler.back_off(self, retry.backoff, self._submit)

    def _count_retry(self, is_resumption: bool) -> None:
        if is_resumption:
            self.resumptions += 1
        else:
            self.retries += 1

    # 5. Hedge

    def _check_for_a_hang(self, running: Attempt | SplitAttempt, now: float) -> None:
        leg = next((leg for leg in running.legs if leg.engine.hangs and leg.open), None)
        if leg is None or self.paused_at is not None or not can_move(self, self._context):
            return
        # A second attempt stays long on an engine that is merely silent. If the request itself is
        # slow, it would otherwise pause one engine after another.
        limit = _REPLACE_HEDGE_AFTER * self._context.settings.stall_timeout
        is_overdue = now - leg.began_at > limit
        is_replaced = self._hedge is not None and (leg.engine.condition.frozen or is_overdue)
        if is_replaced or (self.transcript and self.transcript.complete):
            leg.fail(Failure(error.REASON_ENGINE_LOST, f"engine {leg.engine.name!r} hangs"))
        elif self._hedge is None and now >= self._may_hedge_at:
            self._start_hedge(running)

    def _start_hedge(self, first: Attempt | SplitAttempt) -> None:
        context, demand, transcript = self._context, self.demand, self.transcript
        hung = hung_engines(demand) - demand.barred
        first.set_aside(gate := Gate(self.answer, self._keep_first, self.is_open))
        self._hedge, self.running = Hedge(first, gate, self._continuity, demand, hung), None
        demand = replace(demand, barred=demand.barred | hung)
        if transcript:
            self._continuity = Continuity(self.request, transcript, self, context.routing)
            demand = self._continuity.after_interruption(demand, interrupted_here=self.deltas > 0)
        context.retry_budget.charge(context.clock.now())
        is_resumption = transcript is not None and transcript.begun
        self._retry(NextAttempt(demand, None, restarts_wait=True, is_resumption=is_resumption))

    def _keep_first(self) -> None:
        """End the hedge, and go on with the attempt that was set aside."""
        assert self._hedge is not None
        hedge, second, self._hedge = self._hedge, self.running, None
        self.running, self.answer = hedge.first, hedge.first_gate
        self._continuity = hedge.continuity
        self.engine_name = hedge.first.legs[-1].engine.name
        if self.state is not State.RUNNING:
            self._context.scheduler.request_failed(self, client_gave_up=False)
            self.move_to(State.RUNNING)
            self._report_queued(False)
        self.demand = hedge.demand
        if second:
            second.cancel()
        hedge.first_gate.open()

    def _keep_second(self) -> None:
        assert self._hedge is not None and self._hedge.second_gate is not None
        hedge, gate, self._hedge = self._hedge, self._hedge.second_gate, None
        self.demand = replace(self.demand, barred=self.demand.barred - hedge.hung)
        hedge.first.cancel()
        gate.open()

    # 6. End

    def fail(self, failure: Failure) -> None:
        self._end(failure.end(), failure)

    def cancel(self) -> None:
        if self.state is not State.ENDED:
            self._end(None, Failure(error.REASON_CANCELLED, "the client left"))

    def _end(self, ending: End | None, failure: Failure | None) -> None:
        """`ending` is what the client gets. It is None if the client has left."""
        if self.state is State.ENDED:
            return
        context, running = self._context, self._attempts()
        self.move_to(State.ENDED)
        if self._hedge:  # Or the slot that the first attempt frees could start the second.
            context.scheduler.withdraw(self)
        self.running = self._hedge = None
        for attempt in running:
            attempt.cancel()
        if self._deadline:
            self._deadline.cancel()
        if running or self.health.suspicion:
            engines = [leg.engine for attempt in running for leg in attempt.legs]
            context.health.request_ended(self.health, engines)
        if failure is not None:
            gave_up = failure.reason in (error.REASON_CANCELLED, error.REASON_TIMEOUT)
            context.scheduler.request_failed(self, client_gave_up=gave_up and bool(self.model))
        if ending is not None and ending.HasField("usage"):
            self.usage = ending.usage
        self._count_tokens(self.usage.completion_tokens if self.usage else self.past_deltas)
        self.charge = context.charges.settle(self, failure, was_running=bool(running))
        self._on_end(self, failure)
        # The sinks refer back to this job, and that cycle would keep the prompt in memory.
        answer, self.answer, self._continuity = self.answer, self._sink, None
        if ending is not None:
            answer.end(without_hidden_hits(ending))

    def _count_tokens(self, tokens: int) -> None:
        if (more := tokens - self._counted_tokens) > 0:
            self._context.totals.output_tokens += more
            self._counted_tokens = tokens
            for observer in self._context.observers:
                observer.generated(self, more)
