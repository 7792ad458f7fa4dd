"""An attempt: one try of a request on one engine, under one lease.

It sends the request over the engine's link, and is the sink for what comes back. A token is only
counted here and passed on. The first token and the end are also reported to the health monitor,
the observers and the scheduler. However an attempt ends, it goes through `_close` exactly once.
"""

from collections.abc import Callable

from control_plane.admission.forms import convert_for
from control_plane.health.events import Outage
from control_plane.jobs.context import JobContext
from control_plane.jobs.records import AttemptRecord, JobRecord, State
from control_plane.jobs.wording import safe_message
from control_plane.routing.lease import Lease
from data_plane.access.callers import ANONYMOUS
from data_plane.contract.deltas import is_opening
from data_plane.contract.failure import Failure, failure_of
from data_plane.contract.inference import Sink
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachResponse, Leg, Start
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import ROLE_PREFILL
from tokenplane.v1.step_pb2 import End

#: Called once when an attempt ends, unless it is cancelled.
OnEnd = Callable[["Attempt", Failure | None], None]
#: Runs a step, and fails the job if that raises.
Guard = Callable[[Callable[[], None]], None]

CANCELLED = Failure(error.REASON_CANCELLED, "the attempt was cancelled")
_UINT32 = 2**32 - 1


class Attempt(AttemptRecord):
    __slots__ = (
        "_answer",
        "_checked_deltas",
        "_context",
        "_guard",
        "_http_head",
        "_on_end",
        "_openings",
        "_silent_since",
        "_trial_seconds",
        "certain_capability",
        "id",
        "may_announce",
        "on_first_token",
        "on_reserved",
        "open",
        "outage",
        "request",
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
        self.request = job.request
        #: Until this is set, the engine's acceptance and its role chunks do not reach the client.
        self.may_announce = not job.has_fallback
        self.on_reserved: Callable[[], None] | None = None
        self.on_first_token: Callable[[], None] | None = None
        self._silent_since = now
        self._context, self._on_end, self._guard = context, on_end, guard
        self._http_head = (0, "")
        self._answer = job.answer
        self._openings: tuple[Output, ...] = ()
        self._checked_deltas = 0
        #: `Origin.certain_reach`, if the engine has sent it.
        self.certain_capability: int | None = None
        #: Set if the attempt failed because its engine went down.
        self.outage: Outage | None = None
        self._trial_seconds = context.health.attempt_started(self)
        for observer in context.observers:
            observer.attempt_started(self)

    @property
    def legs(self) -> tuple["Attempt", ...]:
        return (self,)

    # To the engine

    def reserve(self, expiry: float) -> None:
        frame = AttachResponse()
        reserve = frame.reserves.add(id=self.id, is_background=self.job.facts.is_background)
        reserve.expiry.FromMilliseconds(int(expiry * 1000))
        self.engine.link.outbox.control(frame)

    def start(self, leg: Leg | None = None) -> None:
        job, lease, request = self.job, self.lease, self.request
        # A decode engine may have unloaded the model during prefill. It then refuses the request.
        model = self.engine.models.get(job.model)
        start = Start(
            id=self.id,
            model=(model and model.local_name) or job.model,
            prefix_hashes=lease.demand.prompt.hashes,
            seed=job.seed,
            leg=leg,
            active_tokens=min(lease.active_tokens, _UINT32),
            prefill_tokens=min(lease.prefill_tokens, _UINT32),
            prompt_tokens=min(lease.demand.prompt.tokens, _UINT32),
            waited_seconds=self._context.clock.now() - job.arrived_at,
            weights_version=self.weights_version,
            rank=lease.target.rank,
            typed_deltas=request.typed_deltas or not job.streamed,
        )
        if self._trial_seconds:
            start.trial_seconds = self._trial_seconds
        if job.caller is not ANONYMOUS:
            start.is_charged = True
        if job.facts.is_relayed:
            start.caller = job.caller.owner
        try:
            convert_for(request, self.engine.abilities)
        except Failure as failure:
            self.fail(failure)
            return
        if self.traceparent:
            request.traceparent = self.traceparent
        self.engine.link.outbox.start(start, request)
        self.was_delivered = not (self._trial_seconds and self.engine.confirms_trials)
        if leg is not None:
            self._silent_since = self._context.clock.now()
        if job.paused_at is not None and lease.role != ROLE_PREFILL:
            self.pause(True)

    def pause(self, paused: bool) -> None:
        self.engine.link.outbox.pause(self.id, paused)
        self._silent_since = self._context.clock.now()

    def set_aside(self, answer: Sink) -> None:
        """Send further output to `answer`, because the job is starting a second attempt."""
        self._answer = answer

    # From the engine

    def reserved(self) -> None:
        callback, self.on_reserved = self.on_reserved, None
        if callback:
            callback()
        else:  # The engine confirms that it has received a poison trial.
            self.was_delivered = True

    def counted(self, prompt_tokens: int) -> None:
        self.job.note_prompt_tokens(prompt_tokens)

    def accepted(self, origin: Origin) -> None:
        # Keeping the message would keep its whole frame in memory for as long as the stream runs.
        self._http_head = (origin.http_status, origin.content_type)
        if self.job.facts.is_background and origin.HasField("certain_reach"):
            self.certain_capability = origin.certain_reach
        if self.may_announce:
            self.send_origin()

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
            if not (self.may_announce and self.send_origin()):
                return
        elif self._first_token():
            self.deltas = 1
        else:
            return
        self._answer.output(output)

    def end(self, end: End) -> None:
        self.ending = end
        if retries := end.retries:
            self._context.retry_budget.charge(self._context.clock.now(), retries)
        failure = failure_of(end)
        self._close(failure)
        self._on_end(self, failure)

    def lost(self, failure: Failure) -> None:
        self._guard(lambda: self.fail(failure))

    def send_origin(self) -> bool:
        """Tell the client which engine answers. Returns False if the client then left."""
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
        """Report the first token. Returns whether to forward it. A prefill leg never does."""
        if self.lease.role == ROLE_PREFILL:
            return False
        self._context.health.first_token(self)
        if self.on_first_token:
            self.on_first_token()
        for observer in self._context.observers:
            observer.first_token(self)
        if not self.is_silent:
            self.job.note_first_token(self._context.clock.now())
            self._context.scheduler.prefilled(self.lease)
        return self.send_origin()

    # The end

    def check(self, now: float) -> None:
        """The periodic sweep: report progress, and enforce the first-token and idle timeouts."""
        job, settings = self.job, self._context.settings
        if self.deltas != self._checked_deltas:
            self._checked_deltas, self._silent_since = self.deltas, now
            self._context.health.attempt_progressed(self)
            return
        if job.paused_at is None:
            self._context.health.attempt_silent(self)
        if job.paused_at is not None or self.is_silent:
            self._silent_since = now
            return
        limit, flag = settings.first_token_timeout, "--first-token-timeout"
        if self.deltas and (settings.idle_timeout > limit or not job.facts.may_buffer_output):
            limit, flag = settings.idle_timeout, "--idle-timeout"
        if now - self._silent_since > limit:
            why = f"engine {self.engine.name!r} was silent for {limit:g} s ({flag})"
            self.fail(Failure(error.REASON_TIMEOUT, why))

    def fail(self, failure: Failure) -> None:
        """End the attempt as if the engine had failed it."""
        if self.open:
            self.engine.link.cancel(self.id)
            self._close(failure)
            self._on_end(self, failure)

    def cancel(self, why: Failure = CANCELLED) -> None:
        """End the attempt because its answer is not wanted now. `on_end` is not called."""
        if self.open:
            self.engine.link.cancel(self.id)
            self._close(why)

    def _close(self, failure: Failure | None) -> None:
        context, job, ending = self._context, self.job, self.ending
        self.open = False
        self.on_reserved = self.on_first_token = None
        if failure is not None and self.deltas != self._checked_deltas:
            context.health.attempt_progressed(self)
        self.outage = context.health.attempt_ended(self, failure)
        del self.engine.link.attempts[self.id]
        outcome = (failure.label, safe_message(failure, job.request)) if failure else ("ok", "")
        job.note_attempt(
            self.summary(context.clock.now(), *outcome), ending.retries if ending else 0
        )
        for observer in context.observers:
            observer.attempt_ended(self, failure)
        context.scheduler.release(self.lease, job.waits, failure or (ending or End()).usage)
