"""One try of one request on one engine, under one lease."""

from collections.abc import Callable

from control_plane.jobs.blame import blame, may_be_the_requests_fault
from control_plane.jobs.context import JobContext
from control_plane.jobs.records import MOST_KEPT, AttemptRecord, JobRecord, State
from control_plane.jobs.recovery import FAULTS
from control_plane.jobs.wording import safe_message
from control_plane.routing.lease import Lease
from data_plane.access.callers import ANONYMOUS
from data_plane.codec.messages import type_messages
from data_plane.contract.deltas import is_opening
from data_plane.contract.failure import Failure, failure_of
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachResponse, Leg, Start
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import ROLE_PREFILL
from tokenplane.v1.step_pb2 import End

#: Told once of an attempt's end, unless it is cancelled.
OnEnd = Callable[["Attempt", Failure | None], None]
#: Runs a step, and fails the job if that raises.
Guard = Callable[[Callable[[], None]], None]

_UINT32 = 2**32 - 1


class Attempt(AttemptRecord):
    """The sink for what its engine sends. However it ends, it goes through `_close`, once."""

    __slots__ = (
        "_answer",
        "_checked_deltas",
        "_context",
        "_guard",
        "_http_head",
        "_on_end",
        "_openings",
        "_quiet_since",
        "_trial_seconds",
        "_was_sent",
        "has_crashed",
        "id",
        "may_announce",
        "on_first_token",
        "on_reserved",
        "open",
        "weights_version",
    )

    def __init__(
        self, context: JobContext, job: JobRecord, lease: Lease, on_end: OnEnd, guard: Guard
    ) -> None:
        super().__init__(job, lease, now := context.clock.now())
        engine = lease.engine
        self.weights_version = engine.weights_versions.get(job.model, engine.weights_version)
        self.id = engine.link.open(self)
        self.open = True
        #: Until this is set, the engine's acceptance and its role chunks do not reach the client.
        self.may_announce = not job.has_fallback
        self.on_reserved: Callable[[], None] | None = None
        self.on_first_token: Callable[[], None] | None = None
        self._quiet_since = now
        self._context, self._on_end, self._guard = context, on_end, guard
        self._http_head = (0, "")
        self._answer = job.answer
        self._openings: tuple[Output, ...] = ()
        self._checked_deltas = 0
        self._was_sent = self.has_crashed = False
        self._trial_seconds = 0.0 if job.suspicion is None else context.trials.began(self)
        engine.breaker.tried(now)
        for observer in context.observers:
            observer.attempt_started(self)

    @property
    def legs(self) -> tuple["Attempt", ...]:
        return (self,)

    # To the engine

    def reserve(self, expiry: float) -> None:
        frame = AttachResponse()
        frame.reserves.add(id=self.id).expiry.FromMilliseconds(int(expiry * 1000))
        self.engine.link.outbox.control(frame)

    def start(self, leg: Leg | None = None) -> None:
        job, lease, request = self.job, self.lease, self.job.request
        # A decode engine may have dropped the model while prefill ran. It then refuses by itself.
        model = self.engine.models.get(job.model)
        start = Start(
            id=self.id,
            model=(model and model.local_name) or job.model,
            prefix_hashes=lease.demand.prefix_hashes,
            seed=job.seed,
            leg=leg,
            active_tokens=min(lease.active_tokens, _UINT32),
            prefill_tokens=min(lease.prefill_tokens, _UINT32),
            prompt_tokens=min(lease.demand.prompt_tokens, _UINT32),
            waited_seconds=self._context.clock.now() - job.arrived_at,
            weights_version=self.weights_version,
            rank=lease.target.rank,
            typed_deltas=request.typed_deltas or not job.streamed,
        )
        if self._trial_seconds:
            start.trial_seconds = self._trial_seconds
        if job.caller is not ANONYMOUS:
            start.is_charged = True
        if request.HasField("relay"):
            start.caller = job.caller.owner
        if request.HasField("json_messages") and not self.engine.abilities.reads_json_messages:
            try:
                type_messages(request)
            except Failure as failure:
                self.fail(failure)
                return
        if self.traceparent:
            request.traceparent = self.traceparent
        self.engine.link.outbox.start(start, request)
        self._was_sent = not (self._trial_seconds and self.engine.confirms_trials)
        if leg is not None:
            self._quiet_since = self._context.clock.now()
        if job.paused_at is not None and lease.role != ROLE_PREFILL:
            self.pause(True)

    def pause(self, paused: bool) -> None:
        self.engine.link.outbox.pause(self.id, paused)
        self._quiet_since = self._context.clock.now()

    # From the engine

    def reserved(self) -> None:
        callback, self.on_reserved = self.on_reserved, None
        if callback:
            callback()
        else:  # It confirms a trial.
            self._was_sent = True

    def counted(self, prompt_tokens: int) -> None:
        self.job.counted_prompt = self.job.counted_prompt or prompt_tokens

    def accepted(self, origin: Origin) -> None:
        # Keeping the message would keep its whole frame in memory for as long as the stream runs.
        self._http_head = (origin.http_status, origin.content_type)
        if self.may_announce:
            self.announce()

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if not self.deltas and not self._first_token():
            return
        self.deltas += 1
        self._answer.delta(text, token_id, kind, timestamp)

    def output(self, output: Output) -> None:
        if self.deltas:
            self.deltas += 1
        elif is_opening(output):
            if not self.may_announce:
                self._openings += (output,)
            if not (self.may_announce and self.announce()):
                return
        elif self._first_token():
            self.deltas = 1
        else:
            return
        self._answer.output(output)

    def end(self, end: End) -> None:
        self.ending = end
        if retries := end.retries:
            self.job.retries += retries
            self._context.retry_budget.charge(self._context.clock.now(), retries)
        failure = failure_of(end)
        self._close(failure)
        self._on_end(self, failure)

    def lost(self, failure: Failure) -> None:
        self._guard(lambda: self.fail(failure))

    def announce(self) -> bool:
        """Tell the client who answers. False if the client left on hearing it."""
        job = self.job
        origin = Origin(
            engine=self.engine.name,
            model=job.model,
            weights_version=self.weights_version,
            seed=job.seed,
        )
        if self._http_head[0]:
            origin.http_status, origin.content_type = self._http_head
        if job.quotas:
            origin.limits.CopyFrom(self._context.charges.quotas.left(job.quotas))
        self._answer.accepted(origin)
        openings, self._openings = self._openings, ()
        for opening in openings:
            self._answer.output(opening)
        return job.state is not State.ENDED

    def _first_token(self) -> bool:
        """Whether the token goes on to the client. A prefill leg's never does."""
        if self.lease.role == ROLE_PREFILL:
            return False
        if self.engine.breaker.tripped:
            self.engine.breaker.succeeded()
        self._assign_blame()
        if self.on_first_token:
            self.on_first_token()
        for observer in self._context.observers:
            observer.first_token(self)
        if not self.is_silent:
            if self.job.first_token_at is None:
                self.job.first_token_at = self._context.clock.now()
            self._context.scheduler.prefilled(self.lease)
        return self.announce()

    # The end

    def check(self, now: float) -> None:
        """Hold the engine to the first-token and idle limits."""
        job, settings = self.job, self._context.settings
        if self.deltas != self._checked_deltas:
            self._checked_deltas, self._quiet_since = self.deltas, now
            self.engine.made_progress = True
            return
        if job.paused_at is None:
            self._context.stalls.note_silent(self)
        if job.paused_at is not None or self.is_silent:
            self._quiet_since = now
            return
        limit, flag = settings.first_token_timeout, "--first-token-timeout"
        if self.deltas and (settings.idle_timeout > limit or not self.may_hold_text_back):
            limit, flag = settings.idle_timeout, "--idle-timeout"
        if now - self._quiet_since > limit:
            why = f"engine {self.engine.name!r} was silent for {limit:g} s ({flag})"
            self.fail(Failure(error.REASON_TIMEOUT, why))

    def fail(self, failure: Failure) -> None:
        """End it from here, as if the engine had failed it."""
        if self.open:
            self.engine.link.cancel(self.id)
            self._close(failure)
            self._on_end(self, failure)

    def cancel(self) -> None:
        """End it because its answer is no longer wanted."""
        if self.open:
            self.engine.link.cancel(self.id)
            self._close(Failure(error.REASON_CANCELLED, "the attempt was cancelled"))

    def _close(self, failure: Failure | None) -> None:
        context, engine = self._context, self.engine
        self.open = False
        self.on_reserved = self.on_first_token = None
        if failure is None or self.deltas != self._checked_deltas:
            engine.made_progress = True
        if failure is not None and failure.reason in FAULTS and self._is_crash():
            self.has_crashed = True
            context.trials.crashed(self)
        elif self.job.suspicion is not None:
            context.trials.ended(self, failure is None)
        del engine.link.attempts[self.id]
        job, now = self.job, context.clock.now()
        job.past_deltas += self.deltas
        words = (failure.label, safe_message(failure, job.request)) if failure else ("ok", "")
        job.past_attempts = (*job.past_attempts[1 - MOST_KEPT :], self.summary(now, *words))
        if failure is None:
            engine.breaker.succeeded()
            self._assign_blame()
        elif failure.reason in FAULTS:
            self._note_fault(failure)
        for observer in context.observers:
            observer.attempt_ended(self, failure)
        context.scheduler.release(self.lease, self.ending, failure)

    def _is_crash(self) -> bool:
        """Whether the engine has gone down, and was still up when it got this request."""
        engine, settings = self.engine, self._context.settings
        ending = engine.link.ending
        if not (self._was_sent and settings.poison_time) or engine.link.replaced:
            return False
        if ending is None and engine.condition.frozen:
            return False  # It may only be a server that answers nothing while it computes.
        if engine.is_stalled or (ending is not None and ending.reason == error.REASON_TIMEOUT):
            least = min(settings.heartbeat_timeout, settings.stall_timeout) / 2
            return self._context.clock.now() - self.began_at >= least
        is_down = ending is not None or bool(engine.condition.trouble)
        return is_down and not (self.ending is not None and self.ending.unsent)

    def _note_fault(self, failure: Failure) -> None:
        context = self._context
        # Without retries no other engine is ever asked, and a sick one would never be found out.
        can_tell = context.settings.max_retries > 1 and not self.deltas
        if can_tell and may_be_the_requests_fault(failure):
            self.job.maybe_at_fault.append(self.engine)
        else:
            self.engine.breaker.failed(context.clock.now(), context.settings.breaker_failures)

    def _assign_blame(self) -> None:
        job = self.job
        if job.maybe_at_fault and self.lease.role != ROLE_PREFILL:
            limit = self._context.settings.breaker_failures
            blame(job.maybe_at_fault, self.engine, self._context.clock.now(), limit)
