"""Joins each attempt at a streamed answer onto what the client has already received.

An engine's *resume capability* (`Abilities.reach`) says how far into an answer it can take over:
text, reasoning, between tool calls, or inside one. The next attempt continues from the latest point
that its engine supports. Whatever the client has beyond that point is generated again, and a
`Replay` drops it. An engine that cannot resume at all regenerates the whole answer. Unless the
engine can continue inside a tool call, a `Hold` keeps the client from seeing half of one. So an
attempt's output passes through up to three sinks:

    attempt -> [Replay] -> [Hold] -> Transcript -> client
"""

from typing import Protocol

from msgspec.structs import replace

from control_plane.admission.forms import limits_tool_calls
from control_plane.admission.prompt import resumed_tokens_of
from control_plane.fleet.engine import Engine
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Leases
from control_plane.routing.state import FleetState
from control_plane.settings import ControlSettings
from data_plane.answers.hold import Hold
from data_plane.answers.replay import Replay
from data_plane.answers.transcript import Transcript
from data_plane.contract.calls import read_calls, write_calls
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Sink
from data_plane.contract.requests import generation_of, may_call_tools
from data_plane.contract.resume_capability import (
    REGENERATE_ONLY,
    has_begun,
    resume_capability_needed,
)
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.profile_pb2 import REACH_BETWEEN_CALLS, REACH_INSIDE_CALLS
from tokenplane.v1.request_pb2 import Progress, Request, Resume

# Once this many engines have refused to continue an answer, it is regenerated.
_MAX_REFUSALS = 3


class Owner(Protocol):
    def is_open(self) -> bool: ...

    def refuse(self, failure: Failure) -> None: ...


def check_resumption(transcript: Transcript, settings: ControlSettings) -> None:
    """Refuse a partial answer from another replica if resumption is off here."""
    if transcript.begun and not settings.resume:
        raise Failure(REASON_CANNOT_RESUME, "the answer was cut off, and resumption is off")


class Continuity:
    """Exists only for a streamed job that has had a failed attempt, or that may call tools."""

    def __init__(
        self, request: Request, transcript: Transcript, job: Owner, routing: FleetState
    ) -> None:
        self._request, self._transcript, self._job = request, transcript, job
        self._can_serve = routing.eligibility.can_serve
        #: What the client had received at the latest break.
        self._received = Resume()
        self._replay: Replay | None = None
        self._hold: Hold | None = None
        #: The engines that have refused to continue the answer, and the last one's message.
        self._refusers: set[Engine] = set()
        self._refusal = ""
        #: Whether all further attempts start from the beginning of the answer.
        self.regenerates = False

    def note_failure(self, engine: Engine, failure: Failure) -> None:
        is_refusal = failure.reason == REASON_CANNOT_RESUME and self._transcript.begun
        if is_refusal and not self.regenerates:
            self._refusers.add(engine)
            self._refusal = failure.message

    def after_interruption(self, demand: Demand, interrupted_here: bool) -> Demand:
        """Narrow a demand to the engines that can finish the answer.

        Raises Failure if the answer cannot be resumed at all.
        """
        transcript = self._transcript
        self._received = transcript.write_resume()
        demand = replace(
            demand,
            weights_version=transcript.weights_version,
            resumed_tokens=resumed_tokens_of(self._request),
            interrupted_here=transcript.begun and interrupted_here,
            resumes=transcript.begun and (interrupted_here or self._request.moved),
        )
        return self._with_capability(demand) if transcript.begun else demand

    def _with_capability(self, demand: Demand) -> Demand:
        """Require an engine that can continue the answer. If there is none, allow any engine."""
        needed = REGENERATE_ONLY if self.regenerates else resume_capability_needed(self._received)
        continuing = replace(demand, resume_capability=needed)
        refusers = self._refusers
        if len(refusers) < _MAX_REFUSALS and self._can_serve(continuing, even_halted=not refusers):
            return continuing
        if refusers:  # They cannot continue the answer, but they can regenerate it.
            self._refusers, self.regenerates = set(), True
        return replace(demand, resume_capability=REGENERATE_ONLY, barred=demand.barred - refusers)

    def join(self, leases: Leases, settings: ControlSettings, sink: Sink) -> Sink:
        """Write the resume point for the chosen engines into the request.

        Returns the sink for their output, which leads to `sink`.
        """
        request, received = self._request, self._received
        capability = min(x.engine.resume_capability for x in (leases.lease, leases.prefill) if x)
        if capability == REACH_BETWEEN_CALLS and limits_tool_calls(request):
            capability -= 1  # An engine that starts after a call would count the next as its first.
        holds = settings.hold_tool_calls
        if request.HasField("hold_tool_calls"):
            holds = request.hold_tool_calls
        self._hold = None
        if (
            holds
            and settings.resume
            and capability < REACH_INSIDE_CALLS
            and may_call_tools(request)
        ):
            sink = self._hold = Hold(sink, capability == REACH_BETWEEN_CALLS, self._job.is_open)

        given = Resume(weights_version=received.weights_version, seed=received.seed)
        repeated = list(received.choices)
        if not self.regenerates and capability >= resume_capability_needed(received):
            given.choices.extend(received.choices)
            cut = (_cut_calls(each, capability) for each in given.choices)
            repeated = [rest for rest in cut if rest is not None]
        if any(map(has_begun, given.choices)):
            generation_of(request).resume.CopyFrom(given)
        elif generation_of(request).HasField("resume"):
            generation_of(request).ClearField("resume")
        self._replay = Replay(sink, repeated, self._diverged) if repeated else None
        return self._replay or sink

    def finalize(self) -> None:
        """Flush after a successful attempt. Fails the job if the replay did not catch up."""
        if self._replay is not None and self._replay.is_behind:
            self._diverged()
        elif self._hold is not None:
            self._hold.release()

    def _diverged(self) -> None:
        why = self._refusal or "the answer was cut off at a point that no engine can continue from"
        message = f"{why}; when it was regenerated, it came out differently"
        self._job.refuse(Failure(REASON_CANNOT_RESUME, message))


def _cut_calls(progress: Progress, capability: int) -> Progress | None:
    """Remove the tool calls that an engine cannot continue from `progress`, and return them."""
    if progress.finish_reason or capability >= REACH_INSIDE_CALLS:
        return None
    calls, kept = read_calls(progress.tool_calls_json), 0
    while capability == REACH_BETWEEN_CALLS and kept < len(calls) and calls[kept].is_whole:
        kept += 1
    if kept == len(calls):
        return None
    progress.tool_calls_json = write_calls(calls[:kept])
    del progress.token_ids[:]
    return Progress(index=progress.index, tool_calls_json=write_calls(calls[kept:]))
