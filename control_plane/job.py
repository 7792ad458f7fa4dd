"""A request's life: admit, choose, lease, relay, retry, end."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVarTuple

from control_plane import recovery
from control_plane.admission import check_form, check_resumption, check_truncation
from control_plane.attempt import Attempt
from control_plane.engine import Engine
from control_plane.handoff import Handoff
from control_plane.registry import Pool
from control_plane.routing.demand import Demand
from control_plane.routing.ledger import Route
from data_plane.transport.access import Caller
from data_plane.transport.clock import Timer
from data_plane.transport.failure import Failure
from data_plane.transport.requests import generation_of, resume_of, sampling_of
from data_plane.transport.seam import Sink
from data_plane.transport.transcript import Transcript
from data_plane.transport.whole import WholeAnswer
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

if TYPE_CHECKING:
    from control_plane.plane import ControlPlane

Arguments = TypeVarTuple("Arguments")

log = logging.getLogger("tokenplane.control")


class Job:
    """The `Call` of one request. It is in the lobby, in the queue, running, or backing off."""

    demand: Demand

    def __init__(self, plane: ControlPlane, request: Request, caller: Caller, sink: Sink) -> None:
        self.plane = plane
        self.request = request
        self.caller = caller
        self.streamed = request.stream
        self.transcript = Transcript(request, sink) if self.streamed else None
        #: Where the running attempt's output goes.
        self.answer: Sink = self.transcript or sink
        self.running: Attempt | Handoff | None = None
        self.done = False
        self.seed = 0
        self.asked_model = ""
        #: The model's public name, or "" if no such model was found.
        self.model = ""
        #: The engine that was last given the answer to write.
        self.engine_name = ""
        self.usage: Usage | None = None

        self.arrived_at = plane.clock.now()
        self.launched_at: float | None = None
        self.first_token_at: float | None = None
        self.paused_at: float | None = None
        #: How often it was sent to an engine or a pair, and how often after a failure.
        self.tries = self.retries = self.resumptions = 0
        #: The attempts that failed without output, and the faults in mid-answer.
        self.failures = self.breaks = 0
        #: The engines that answered 500, while it is open whether the request was at fault.
        self.suspects: list[Engine] = []
        self.past_deltas = self._counted_tokens = 0

        self._sink = sink
        self._deadline: Timer | None = None
        self._backoff: Timer | None = None

    @property
    def deltas(self) -> int:
        running = self.running
        return self.past_deltas + (running.deltas if running and running.open else 0)

    def guard(self, step: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Run a step of this job for a caller that has other jobs to see to."""
        try:
            step(*arguments)
        except Exception:
            log.exception("the router failed request %r", self.request.request_id)
            self.fail(Failure(error.REASON_INTERNAL, "the router failed; its log has the cause"))

    # Admit

    def admit(self) -> None:
        plane, request = self.plane, self.request
        try:
            self.asked_model = check_form(request, plane.settings)
            plane.enter(self)
        except Failure as failure:
            self.fail(failure)
            return
        if request.HasField("timeout"):
            seconds = min(
                request.timeout.ToNanoseconds() / 1e9, plane.settings.request_timeout_secs
            )
            late = Failure(error.REASON_TIMEOUT, f"the deadline of {seconds:.3g} s has passed")
            self._deadline = plane.clock.call_later(max(seconds, 0), lambda: self.fail(late))
        plane.lobby.enter(self)

    # Choose

    def route(self, pool: Pool) -> None:
        """The lobby has found the model."""
        plane, request, transcript = self.plane, self.request, self.transcript
        self.demand = plane.demand_of(request, pool, self.caller, self.arrived_at)
        self.model = pool.name
        if request.HasField("relay"):
            request.relay.ClearField("prompt")
        sampling = sampling_of(request)
        self.seed = sampling.seed if sampling.HasField("seed") else plane.rng.getrandbits(63)
        if transcript and transcript.weights_version is not None:
            self.seed = transcript.seed
        try:
            check_truncation(request, pool)
            if transcript and transcript.weights_version is not None and transcript.begun:
                check_resumption(pool, plane.settings)
        except Failure as failure:
            self.fail(failure)
            return
        self._submit()

    def _submit(self) -> None:
        self._backoff = None
        if (transcript := self.transcript) and transcript.weights_version is not None:
            self.demand.weights_version = transcript.weights_version
            self.demand.resumes = transcript.begun
            if not transcript.begun and resume_of(self.request) is not None:
                generation_of(self.request).ClearField("resume")
        self.plane.scheduler.submit(self)

    # Lease and relay

    def launch(self, route: Route) -> None:
        """The scheduler has chosen, and has made the leases."""
        self.tries += 1
        self.engine_name = route.lease.engine.name
        if not self.streamed:
            self.answer = WholeAnswer(self._sink)
        if route.prefill is None:
            self.running = Attempt(self, route.lease, self.attempt_ended)
        else:
            self.running = Handoff(self, route.prefill, route.lease, route.method)
        if self.launched_at is None:
            self.launched_at = self.plane.clock.now()
        self.running.start()

    def first_token(self) -> None:
        if self.first_token_at is None:
            self.first_token_at = self.plane.clock.now()

    def pause(self) -> None:
        if self.paused_at is None:
            self.paused_at = self.plane.clock.now()
            if self.running:
                self.running.pause(True)

    def unpause(self) -> None:
        if self.paused_at is not None:
            self.paused_at = None
            if self.running:
                self.running.pause(False)

    def check(self, now: float) -> None:
        """The sweep: time limits need no timer for each request or token."""
        settings = self.plane.settings
        self._count_tokens(self.deltas)
        if now - self.arrived_at > (limit := settings.request_timeout_secs):
            why = f"the request took over {limit:g} s (--request-timeout-secs)"
            self.fail(Failure(error.REASON_TIMEOUT, why))
        elif self.paused_at is not None and now - self.paused_at > settings.pause_timeout:
            why = f"the client did not read for {settings.pause_timeout:g} s (--pause-timeout)"
            self.fail(Failure(error.REASON_CANCELLED, why))
        elif self.running:
            self.running.check(now)

    # Retry

    def attempt_ended(self, attempt: Attempt, failure: Failure | None) -> None:
        self.running = None
        if self.done:
            return
        if failure is None or (self.transcript and self.transcript.complete):
            if attempt.deltas or attempt.announce():
                self._end(attempt.ending if attempt.ending and not failure else End(), None)
            return
        try:
            delay = recovery.prepare(self, attempt, failure)
        except Failure as final:
            self.fail(final)
            return
        self._backoff = self.plane.clock.call_later(delay, lambda: self.guard(self._submit))

    # End

    def fail(self, failure: Failure) -> None:
        self._end(failure.end(), failure)

    def cancel(self) -> None:
        if not self.done:
            self._end(None, Failure(error.REASON_CANCELLED, "the client left"))

    def _end(self, ending: End | None, failure: Failure | None) -> None:
        if self.done:
            return
        self.done = True
        running, self.running = self.running, None
        if running:
            running.cancel()
        for timer in (self._deadline, self._backoff):
            if timer:
                timer.cancel()
        if ending is not None and ending.HasField("usage"):
            self.usage = ending.usage
        self._count_tokens(self.usage.completion_tokens if self.usage else self.past_deltas)
        self.plane.leave(self, failure)
        if ending is not None:
            self.answer.end(ending)

    def _count_tokens(self, tokens: int) -> None:
        if tokens > self._counted_tokens:
            self.plane.totals.output_tokens += tokens - self._counted_tokens
            self._counted_tokens = tokens
