"""A request's life after its admission: choose, lease, relay, retry, end."""

import logging
import math
from collections.abc import Callable
from typing import TypeVarTuple

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.jobs import recovery
from control_plane.jobs.admission import check_resumption, check_truncation
from control_plane.jobs.attempt import Attempt
from control_plane.jobs.context import JobContext
from control_plane.jobs.continuity import MOST_REFUSALS, Continuity
from control_plane.jobs.poison import hash_of
from control_plane.jobs.records import JobRecord, State
from control_plane.jobs.recovery import Retry, Situation
from control_plane.jobs.split_attempt import SplitAttempt
from control_plane.routing.lease import Leases
from control_plane.routing.routes import Choices
from data_plane.access.callers import Caller
from data_plane.answers.cache_hits import without_hidden_hits
from data_plane.answers.transcript import Transcript
from data_plane.answers.unary import UnaryCollector
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.contract.reach import NO_REACH
from data_plane.contract.requests import may_call_tools
from data_plane.runtime.backoff import Backoff, JitteredWait
from data_plane.runtime.clock import Timer
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1 import history_pb2 as history
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

Arguments = TypeVarTuple("Arguments")

_LONGEST_BACKOFF = 5.0
_BYSTANDER_DELTAS, _BYSTANDER_SECONDS = 4, 10.0
# After these, a route's next model may still answer.
_BUSY = (error.REASON_BUSY, error.REASON_OVER_LIMIT, error.REASON_UNAVAILABLE)
_BROKEN = (error.REASON_ENGINE_FAILED, error.REASON_ENGINE_LOST, error.REASON_TIMEOUT)

log = logging.getLogger("tokenplane.control")


class Job(JobRecord):
    """It is also its client's `RequestHandle`. `on_end` is called before the client hears."""

    #: Set if it has asked for a route.
    choices: Choices | None = None

    def __init__(
        self,
        context: JobContext,
        request: Request,
        caller: Caller,
        sink: ClientSink,
        on_end: Callable[["Job", Failure | None], None],
    ) -> None:
        self.transcript = Transcript(request, sink) if request.stream else None
        super().__init__(request, caller, self.transcript or sink, context.clock.now())
        #: Set while the state is RUNNING.
        self.running: Attempt | SplitAttempt | None = None
        self._context = context
        self._sink = sink
        self._on_end = on_end
        self._is_queued = False
        self._failures = self._breaks = self._counted_tokens = 0
        self._continuity: Continuity | None = None
        self._backoff: Backoff | None = None
        self._deadline: Timer | None = None
        self._next_try: Timer | None = None

    @property
    def deltas(self) -> int:
        running = self.running
        return self.past_deltas + (running.deltas if running and running.open else 0)

    @property
    def is_bound_to_weights(self) -> bool:
        """Whether the client has been told whose answer this is, here or on another replica."""
        return self.transcript is not None and self.transcript.weights_version is not None

    def is_open(self) -> bool:
        return self.state is not State.ENDED

    def guard(self, step: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Run a step of this job, so that a bug in it fails no other job of the same caller."""
        try:
            step(*arguments)
        except Exception:
            log.exception("the router failed request %r", self.request.request_id)
            self.fail(Failure(error.REASON_INTERNAL, "the router failed; its log has the cause"))

    def admitted(self) -> None:
        context, request = self._context, self.request
        if request.moved:
            context.retry_budget.charge(self.arrived_at)
            self._count_retry(self.transcript is not None and self.transcript.begun)
        if request.HasField("timeout"):
            seconds = self._time_limit()
            late = Failure(error.REASON_TIMEOUT, f"the deadline of {seconds:.3g} s has passed")
            self._deadline = context.clock.call_later(max(seconds, 0), lambda: self.fail(late))

    def _time_limit(self) -> float:
        longest, request = self._context.settings.request_timeout_secs, self.request
        if not request.HasField("timeout"):
            return longest
        return min(request.timeout.ToNanoseconds() / 1e9, longest)

    # Choose

    def follow(self, choices: Choices) -> None:
        self.choices, self.has_fallback = choices, choices.has_several

    def route(self, pool: Pool) -> None:
        """Its model has been found."""
        context, request, transcript = self._context, self.request, self.transcript
        self.demand = context.scheduler.demand_of(request, pool, self.caller, self.arrived_at)
        self.demand.deadline = self.arrived_at + self._time_limit()
        self.model = pool.name
        if self.choices is not None:
            self.demand.public_name = self.choices.route.name
            self.wanted_model = self.choices.passed_over(pool)
        elif request.HasField("json_messages"):  # Only routing reads these prompts.
            request.json_messages.ClearField("prompt")
        elif request.HasField("relay"):
            request.relay.ClearField("prompt")
        if self.quotas:
            context.charges.update(self, 0)
        sampling = self.demand.sampling
        self.seed = sampling.seed if sampling.HasField("seed") else context.rng.getrandbits(63)
        try:
            check_truncation(self.demand.kept_tokens, pool)
            if context.poison.has_entries or context.trials.has_suspects:
                if refusal := context.poison.refusal(hash := hash_of(self.demand)):
                    raise refusal
                if self.suspicion is None:
                    context.trials.recognise(self, hash)
            if transcript and self.is_bound_to_weights:
                self.seed = transcript.seed
                check_resumption(transcript, context.settings)
                self._note_break(transcript)
                if transcript.begun:
                    self._ask_for_reach(None)
            elif transcript and may_call_tools(request):
                self._continuity = Continuity(request, transcript, self)
        except Failure as failure:
            self.fail(failure)
            return
        self._submit()

    def _submit(self) -> None:
        self.move_to(State.QUEUED)
        self._next_try = None
        if self.demand.awaits_trial:
            self._await_trial()
        else:
            self._context.scheduler.submit(self)

    def _await_trial(self) -> None:
        context, demand = self._context, self.demand
        delay, left = context.trials.delay_of(self), context.trials.patience_of(self)
        if left <= 0:
            demand.awaits_trial = False
        elif delay:
            self._later(delay, self._await_trial)
            return
        elif left < math.inf:
            self._later(left, self._waive_trial)
        context.scheduler.submit(self)

    def _waive_trial(self) -> None:
        self._context.scheduler.withdraw(self)
        self.demand.awaits_trial = False
        self._context.scheduler.submit(self)

    def _later(self, seconds: float, step: Callable[[], None]) -> None:
        self._next_try = self._context.clock.call_later(seconds, lambda: self.guard(step))

    def queued(self, is_queued: bool) -> None:
        """It waits for an engine, or else for KV memory."""
        clock = self._context.clock
        self.note_wait(self._lack() if is_queued else history.WAIT_REASON_KV_MEMORY, clock.now())
        self._tell_queued(is_queued)
        if self.has_fallback and self.choices and self.model:
            left = self.arrived_at + self.choices.route.max_wait - clock.now()
            for delay in {0, max(left + 0.001, 0)}:
                clock.call_later(delay, lambda: self.guard(self.reconsider))

    def _tell_queued(self, is_queued: bool) -> None:
        if is_queued != self._is_queued:
            self._is_queued = is_queued
            self._sink.queued(is_queued)

    def _lack(self) -> history.WaitReason.ValueType:
        if self.model and self.demand.pool.is_paused:
            return history.WAIT_REASON_PAUSED
        is_up = self.model and self._context.scheduler.is_up(self.demand.pool)
        return history.WAIT_REASON_BUSY if is_up else history.WAIT_REASON_NO_ENGINE

    # Fall back

    def reconsider(self) -> None:
        """Go to another model of its route, if its own is down or would take too long."""
        if self.state is State.QUEUED and self.choices and self._may_change_model:
            now = self._context.clock.now()
            if pool := self.choices.while_waiting(self.demand, now):
                self._change_model(pool)

    @property
    def _may_change_model(self) -> bool:
        return self.has_fallback and not self.is_bound_to_weights

    def refuse(self, failure: Failure) -> None:
        """Its model cannot answer it."""
        was_busy = failure.reason in _BUSY
        if (
            self.choices
            and self._may_change_model
            and (was_busy or failure.reason in _BROKEN)
            and (pool := self.choices.after_failure(self.demand.pool, was_busy))
        ):
            self._change_model(pool)
        else:
            self.fail(failure)

    def _change_model(self, pool: Pool) -> None:
        self._context.scheduler.withdraw(self)
        if self._next_try:
            self._next_try.cancel()
        self.move_to(State.BACKING_OFF)
        self._failures = self._breaks = self.counted_prompt = 0
        self.maybe_at_fault.clear()
        self.answer, self._continuity, self._backoff = self.transcript or self._sink, None, None
        self._later(0, lambda: self.route(pool))

    # Lease and relay

    def launch(self, route: Leases) -> None:
        """The scheduler has chosen, and has made the leases."""
        context = self._context
        self.move_to(State.RUNNING)
        if self._next_try:
            self._next_try.cancel()
        if self.waits_for:
            self.note_wait(history.WAIT_REASON_UNSPECIFIED, context.clock.now())
            self._tell_queued(False)
        self.tries += 1
        self.engine_name = route.lease.engine.name
        if not self.streamed:
            self.answer = UnaryCollector(self._sink)
        elif continuity := self._continuity:
            reach = min(lease.engine.reach for lease in (route.lease, route.prefill) if lease)
            self.answer = continuity.join(reach, context.settings)
        if route.prefill is None:
            self.running = Attempt(context, self, route.lease, self._attempt_ended, self.guard)
        else:
            self.running = SplitAttempt(context, self, route, self._attempt_ended, self.guard)
        if self.launched_at is None:
            self.launched_at = context.clock.now()
        self.running.start()

    def pause(self) -> None:
        if self.paused_at is None:
            self.paused_at = self._context.clock.now()
            if self.running:
                self.running.pause(True)

    def unpause(self) -> None:
        if self.paused_at is not None:
            self.paused_at = None
            if self.running:
                self.running.pause(False)

    def check(self, now: float) -> None:
        """The sweep: time limits need no timer for each request or token."""
        settings = self._context.settings
        self._count_tokens(deltas := self.deltas)
        if self.quotas and self.model:
            self._context.charges.update(self, deltas)
        if now - self.arrived_at > (limit := settings.request_timeout_secs):
            why = f"the request took over {limit:g} s (--request-timeout-secs)"
            self.fail(Failure(error.REASON_TIMEOUT, why))
        elif self.paused_at is not None and now - self.paused_at > settings.pause_timeout:
            why = f"the client did not read for {settings.pause_timeout:g} s (--pause-timeout)"
            self.fail(Failure(error.REASON_CANCELLED, why))
        elif running := self.running:
            for leg in running.legs:
                if (
                    leg.engine.hangs
                    and leg.open
                    and self._context.stalls.could_move(self, self.transcript, settings)
                ):
                    why = f"engine {leg.engine.name!r} hangs"
                    leg.fail(Failure(error.REASON_ENGINE_LOST, why))
                    return
            running.check(now)
        elif self.state is State.QUEUED:
            if self._is_queued and self.waits_for != history.WAIT_REASON_KV_MEMORY:
                self.note_wait(self._lack(), now)
            self.reconsider()

    # Retry

    def _attempt_ended(self, attempt: Attempt, failure: Failure | None) -> None:
        self.running = None
        if failure is None and self._continuity and self.is_open():
            self._continuity.conclude()
        if self.state is State.ENDED:
            return
        if failure is None or (self.transcript and self.transcript.complete):
            if attempt.deltas or attempt.announce():
                self._end(attempt.ending if attempt.ending and not failure else End(), None)
            return
        if self.suspicion and (refusal := self._context.poison.refusal(self.suspicion.hash)):
            self.fail(refusal)
            return
        if self._was_bystander(attempt, failure):
            self._failures = self._breaks = 0
        situation = self._situation(attempt, failure)
        decision = recovery.decide(situation, self._context.settings)
        if isinstance(decision, Failure):
            self.refuse(decision)
        elif obstacle := self._prepare(decision, attempt, situation):
            self.refuse(obstacle)
        else:
            self._retry(decision, situation)

    def _was_bystander(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether it was well under way when its engine died, so that its count begins anew."""
        context, has_flowed = self._context, attempt.deltas >= _BYSTANDER_DELTAS
        if failure.reason != error.REASON_ENGINE_LOST:
            return False
        if context.clock.now() - attempt.began_at >= _BYSTANDER_SECONDS:
            return has_flowed or (attempt.is_silent and attempt.has_crashed)
        return has_flowed and context.trials.is_stormy(self.suspicion)

    def _situation(self, attempt: Attempt, failure: Failure) -> Situation:
        context, engine = self._context, attempt.engine
        model = engine.models.get(self.model)
        longest = context.scheduler.settings.max_waiting_time
        overdue = 0 <= longest < context.clock.now() - self.demand.waiting_since
        return Situation(
            failure,
            mid_answer=self.transcript is not None and self.transcript.begun,
            progressed=attempt.deltas > 0,
            failures=self._failures,
            breaks=self._breaks,
            again=engine in self.demand.avoided,
            context_limit=model.context_limit if model else 0,
            overdue_after=longest if overdue and not engine.halted else None,
        )

    def _prepare(self, retry: Retry, attempt: Attempt, situation: Situation) -> Failure | None:
        """Narrow the choice of engines, and write the resume. Gives what stands in the way."""
        context, demand, engine = self._context, self.demand, attempt.engine
        failure, can_serve = situation.failure, context.scheduler.can_serve
        demand.avoided.add(engine)
        if retry.bars_engine:
            demand.barred.add(engine)
        demand.least_context = max(demand.least_context, retry.least_context)
        if self.transcript:
            try:
                self._note_break(self.transcript)
            except Failure as obstacle:
                return Failure(obstacle.reason, f"{failure.message}; {obstacle.message}")
        if situation.mid_answer:
            self._note_refusal(engine, failure)
            if not self._ask_for_reach(None if retry.needs_another_engine else engine):
                return recovery.given_up(failure, "no other engine can continue the answer")
        if retry.needs_another_engine and not can_serve(demand, even_halted=False):
            return failure
        if not retry.needs_budget:
            context.retry_budget.charge(context.clock.now())
        elif not context.retry_budget.withdraw(context.clock.now()):
            return failure
        return None

    def _note_break(self, transcript: Transcript) -> None:
        """Raises Failure if no engine could finish the answer."""
        self._continuity = self._continuity or Continuity(self.request, transcript, self)
        self._continuity.note_break()
        demand = self.demand
        demand.weights_version = transcript.weights_version
        demand.broke_here = transcript.begun and self.past_deltas > 0
        demand.resumes = demand.broke_here or (transcript.begun and self.request.moved)
        demand.is_owed |= demand.resumes
        demand.count_resumed_tokens()

    def _note_refusal(self, engine: Engine, failure: Failure) -> None:
        continuity = self._continuity
        if continuity and failure.reason == error.REASON_CANNOT_RESUME and not continuity.afresh:
            continuity.refusers.add(engine)
            continuity.refusal = failure.message

    def _ask_for_reach(self, lost: Engine | None) -> bool:
        """Ask for an engine that can go on, or else for any. False if none is there or expected."""
        continuity, demand = self._continuity, self.demand
        assert continuity is not None
        can_serve = self._context.scheduler.can_serve
        demand.reach = continuity.reach_needed
        has_heir = can_serve(demand, even_halted=not continuity.refusers)
        if has_heir and len(continuity.refusers) < MOST_REFUSALS:
            return True
        if continuity.refusers:  # They cannot go on, but they can answer afresh.
            demand.barred -= continuity.refusers
            continuity.refusers.clear()
            continuity.afresh = True
        demand.reach = NO_REACH
        may_come_back = lost and (lost.link.ending is not None or lost.condition.stopping)
        return bool(may_come_back) or can_serve(demand, even_halted=True)

    def _retry(self, retry: Retry, situation: Situation) -> None:
        context = self._context
        self.move_to(State.BACKING_OFF)
        self._count_retry(situation.mid_answer and situation.progressed)
        self._failures += retry.is_failure
        self._breaks += retry.is_break
        if retry.restarts_wait:
            self.demand.waiting_since, self.demand.is_owed = context.clock.now(), True
        if not retry.is_failure:
            self._submit_after(0)
            return
        self.note_wait(history.WAIT_REASON_RETRY, context.clock.now())
        if self._backoff is None:
            wait = JitteredWait(context.settings.retry_delay, _LONGEST_BACKOFF, context.rng)
            self._backoff = Backoff(wait, self._submit_after)
        self._backoff.failed(situation.failure)

    def _submit_after(self, seconds: float) -> None:
        self._later(seconds, self._submit)

    def _count_retry(self, is_resumption: bool) -> None:
        if is_resumption:
            self.resumptions += 1
        else:
            self.retries += 1

    # End

    def fail(self, failure: Failure) -> None:
        self._end(failure.end(), failure)

    def cancel(self) -> None:
        if self.state is not State.ENDED:
            self._end(None, Failure(error.REASON_CANCELLED, "the client left"))

    def _end(self, ending: End | None, failure: Failure | None) -> None:
        if self.state is State.ENDED:
            return
        self.move_to(State.ENDED)
        running, self.running, self._backoff = self.running, None, None
        if running:
            running.cancel()
            for leg in running.legs:
                self._context.stalls.abandoned(leg.engine, self._context.settings.stall_timeout)
        for timer in (self._deadline, self._next_try):
            if timer:
                timer.cancel()
        if ending is not None and ending.HasField("usage"):
            self.usage = ending.usage
        self._count_tokens(self.usage.completion_tokens if self.usage else self.past_deltas)
        self._context.charges.settle(self, failure, was_running=running is not None)
        if self.waits_for:
            self.note_wait(history.WAIT_REASON_UNSPECIFIED, self._context.clock.now())
        if self.suspicion and self.suspicion.defendant is self:
            self.suspicion.defendant = None
        self._on_end(self, failure)
        # These refer to this job, and such a circle would keep its prompt in memory.
        answer, self.answer, self._continuity = self.answer, self._sink, None
        if ending is not None:
            answer.end(without_hidden_hits(ending))

    def _count_tokens(self, tokens: int) -> None:
        if (more := tokens - self._counted_tokens) > 0:
            self._context.totals.output_tokens += more
            self._counted_tokens = tokens
            for observer in self._context.observers:
                observer.generated(self, more)
