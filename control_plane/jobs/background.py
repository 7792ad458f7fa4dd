"""A job of the background class: it runs on spare capacity, and can be preempted.

Preemption ends the attempt and keeps the transcript. The job waits again, and its next attempt
continues the answer as it would after an engine's death. It is no retry, and no limit counts it.

A unary answer is generated as a stream, so that it has a transcript too, and `WholeAnswer` joins it
at the end. No client has seen such an answer, so it restarts whenever it cannot be continued. An
answer that a client has partly received is preempted only if it is certain to be continued.
"""

from collections.abc import Callable

from msgspec.structs import replace

from control_plane.admission.facts import Operation
from control_plane.admission.forms import limits_tool_calls
from control_plane.jobs.attempt import Attempt
from control_plane.jobs.context import JobContext
from control_plane.jobs.continuity import Continuity
from control_plane.jobs.job import Job
from control_plane.jobs.records import State
from control_plane.jobs.retries import can_move
from control_plane.jobs.split_attempt import SplitAttempt
from control_plane.routing.background.lease import BackgroundLease
from control_plane.routing.background.spare import Spare
from control_plane.routing.lease import Leases
from data_plane.access.callers import Caller
from data_plane.answers.transcript import Transcript
from data_plane.answers.whole import WholeAnswer, can_be_streamed
from data_plane.contract.calls import read_calls
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink, Sink
from data_plane.contract.requests import generation_of
from data_plane.contract.resume_capability import REGENERATE_ONLY, resume_capability_needed
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import REACH_BETWEEN_CALLS, REACH_INSIDE_CALLS
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND, Request
from tokenplane.v1.step_pb2 import End

# More than any engine has.
_IMPOSSIBLE = REACH_INSIDE_CALLS + 1
# The progress of an attempt that sends nothing until its end is estimated from its age.
_SILENT_TOKENS_PER_SECOND = 50
_PREEMPTED = Failure(error.REASON_PREEMPTED, "the attempt yielded to other requests")


class BackgroundJob(Job):
    #: Set for a unary answer that is generated as a stream.
    _whole: WholeAnswer | None = None
    #: Set once an engine has refused to continue the answer.
    _was_refused = False

    def __init__(
        self,
        context: JobContext,
        request: Request,
        caller: Caller,
        sink: ClientSink,
        was_admitted: bool,
        on_end: Callable[[Job, Failure | None], None],
    ) -> None:
        request.priority = PRIORITY_BACKGROUND  # Engines read it, and the API key may have set it.
        if not request.stream and can_be_streamed(request):
            request.stream = request.typed_deltas = request.hold_tool_calls = True
            request.wants_json = False
            generation_of(request).stream_options.include_usage = True
            sink = self._whole = WholeAnswer(sink)
        super().__init__(context, request, caller, sink, was_admitted, on_end)

    # Time limits. The client's own counts from arrival, and the router's only while running.

    def _time_limit(self) -> float:
        return float("inf") if self.facts.timeout is None else self.facts.timeout

    def _limited_seconds(self, now: float) -> float:
        waits = self.waits
        current = now - waits.entered_at if waits.current else 0
        return now - self.arrived_at - sum(waits.seconds.values()) - current

    def note_first_token(self, now: float) -> None:
        """Background work has no TTFT. Its waits would distort every latency figure."""

    # Running

    def _submit(self) -> None:
        if self.transcript is not None and self.is_bound_to_weights:
            demand = replace(self.demand, resume_capability=self._capability_needed())
            if self.transcript.begun and self._context.routing.eligibility.can_serve(demand, True):
                self.demand = demand
            elif self._whole:
                self._restart()
        super()._submit()

    def launch(self, leases: Leases) -> None:
        context, lease = self._context, leases.lease
        assert isinstance(lease, BackgroundLease)
        context.scheduler.hold_preemptibly(self, leases)
        for each in leases.lease, leases.prefill:
            if isinstance(each, BackgroundLease):
                each.is_repeat = self.tries > 0
        super().launch(leases)
        if running := self.running:
            lease.is_silent = (
                running.legs[-1].is_silent and self.facts.operation is not Operation.EMBED
            )
            spare = context.routing.spare.of(lease.target)
            running.set_aside(_Meter(self.answer, spare, lease, context.clock.now))

    def _check_for_a_hang(self, running: Attempt | SplitAttempt, now: float) -> None:
        """Leave an engine that hangs. A hedge would take a second slot, and nobody is waiting."""
        hangs = any(leg.engine.hangs and leg.open for leg in running.legs)
        is_free = hangs and self.tokens_lost_by_preemption() is not None
        if is_free and can_move(self, self._context):
            self.preempt()

    # Preemption

    def tokens_lost_by_preemption(self) -> int | None:
        running, transcript = self.running, self.transcript
        if running is None or (transcript is not None and transcript.is_finished):
            return None  # Only the end of the attempt is outstanding.
        last = running.legs[-1]
        if last.is_silent:
            age = self._context.clock.now() - last.began_at
            return int(age * _SILENT_TOKENS_PER_SECOND)
        if not last.deltas:
            # The headers of a relayed stream name what the engine has created for it.
            return None if self.facts.is_relayed and self.is_bound_to_weights else 0
        if transcript is None or not transcript.begun:  # Such as a tool call that is held back.
            return last.deltas
        capability = min(leg.engine.resume_capability for leg in running.legs)
        if not self._whole and last.certain_capability is not None:
            capability = min(capability, last.certain_capability)
        if self._capability_needed() <= capability:
            return 0
        return self.deltas if self._whole else None

    def preempt(self) -> None:
        assert self.running is not None
        running, self.running = self.running, None
        self.move_to(State.BACKING_OFF)
        self._context.totals.preemptions += 1
        running.cancel(_PREEMPTED)
        self._context.scheduler.requeue(self, self._continue)

    def _continue(self) -> None:
        """Runs on a later turn, because preemption may interrupt the delivery of a token."""
        if self._whole and self._capability_needed() == _IMPOSSIBLE:
            self._restart()
        elif (transcript := self.transcript) is not None and not self.facts.is_relayed:
            routing = self._context.routing
            self._continuity = self._continuity or Continuity(
                self.request, transcript, self, routing
            )
            self.demand = self._continuity.after_interruption(self.demand, interrupted_here=False)
        self._submit()

    def _capability_needed(self) -> int:
        """The resume capability that continues the answer without regenerating any of it."""
        transcript = self.transcript
        if transcript is None or self._was_refused or not transcript.is_resumable:
            return _IMPOSSIBLE
        if not transcript.begun:
            return REGENERATE_ONLY
        if not self._context.settings.resume or (self._continuity and self._continuity.regenerates):
            return _IMPOSSIBLE
        received = transcript.resume()
        unfinished = (each for each in received.choices if not each.finish_reason)
        if not (calls := [x for each in unfinished for x in read_calls(each.tool_calls_json)]):
            return resume_capability_needed(received)
        is_between = all(each.is_whole for each in calls) and not limits_tool_calls(self.request)
        return REACH_BETWEEN_CALLS if is_between else REACH_INSIDE_CALLS

    def _restart(self) -> None:
        """Discard an answer that no client has seen."""
        assert self._whole is not None
        request = self.request
        self._whole.clear()
        generation_of(request).ClearField("resume")
        self.answer = self.transcript = Transcript(request, self._whole)
        self.past_deltas, self._continuity = 0, None
        if self.facts.may_call_tools:
            self._continuity = Continuity(request, self.transcript, self, self._context.routing)
        self.demand = replace(
            self.demand, weights_version=None, resume_capability=REGENERATE_ONLY, resumed_tokens=0
        )

    # Failures

    def _recover(self, attempt: Attempt, failure: Failure) -> None:
        is_full = failure.reason == error.REASON_BUSY and not (attempt.deltas or failure.http)
        is_refusal = failure.reason == error.REASON_CANNOT_RESUME
        if self._whole and self.is_bound_to_weights and is_refusal and not self._was_refused:
            self._was_refused = True
        elif not is_full or (self.facts.is_relayed and self.is_bound_to_weights):
            if self._whole and not self._can_continue_without(attempt):
                self._restart()  # It is then retried like any unary request.
            super()._recover(attempt, failure)
            return
        self.move_to(State.BACKING_OFF)
        self._context.scheduler.requeue(self, self._continue)

    def _can_continue_without(self, attempt: Attempt) -> bool:
        assert self.transcript is not None
        demand = replace(
            self.demand,
            barred=self.demand.barred | {attempt.engine},
            weights_version=self.transcript.weights_version,
            resume_capability=self._capability_needed(),
        )
        return self.transcript.begun and self._context.routing.eligibility.can_serve(demand, False)

    def refuse(self, failure: Failure) -> None:
        if self._whole and self.is_bound_to_weights and self.state is State.QUEUED:
            self._restart()  # The engines that could have continued it are gone.
            self.move_to(State.BACKING_OFF)
            self._context.scheduler.requeue(self, self._submit)
        else:
            super().refuse(failure)

    def _end(self, ending: End | None, failure: Failure | None) -> None:
        self.streamed = self.streamed and not self._whole  # A failed unary request is not charged.
        super()._end(ending, failure)


class _Meter:
    """A sink that reports the time of each token to the target's `Spare`."""

    __slots__ = ("_lease", "_now", "_sink", "_spare")

    def __init__(
        self, sink: Sink, spare: Spare, lease: BackgroundLease, now: Callable[[], float]
    ) -> None:
        self._sink, self._spare, self._lease, self._now = sink, spare, lease, now

    def accepted(self, origin: Origin) -> None:
        self._sink.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self._spare.delta(self._lease, self._now())
        self._sink.delta(text, token_id, kind, timestamp)

    def output(self, output: Output) -> None:
        is_token = output.raw or any(not (x.index or x.finish_reason) for x in output.choices)
        if is_token and self._lease.has_started:
            self._spare.delta(self._lease, self._now())
        self._sink.output(output)

    def end(self, end: End) -> None:
        self._sink.end(end)
