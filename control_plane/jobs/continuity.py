"""How each attempt at a streamed answer joins on to what the client has.

An engine goes on from as late a point as its reach allows. What the client has beyond that point,
the engine writes again, and a `Replay` drops it. For an engine without any reach, that point is the
answer's beginning. Unless the engine can go on inside a tool call, a `Hold` keeps the client from
seeing half of one. So an attempt's output passes through up to three sinks:

    attempt -> [Replay] -> [Hold] -> Transcript -> client
"""

from typing import Protocol

import msgspec

from control_plane.fleet.engine import Engine
from control_plane.settings import ControlSettings
from data_plane.answers.hold import Hold
from data_plane.answers.replay import Replay
from data_plane.answers.transcript import Transcript
from data_plane.contract.calls import read_calls, write_calls
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Sink
from data_plane.contract.reach import NO_REACH, has_begun, reach_needed
from data_plane.contract.requests import forces_a_call, generation_of, may_call_tools
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.profile_pb2 import REACH_BETWEEN_CALLS, REACH_INSIDE_CALLS
from tokenplane.v1.request_pb2 import Progress, Request, Resume

#: When so many engines have said that they cannot go on, the others are not asked.
MOST_REFUSALS = 3


class Owner(Protocol):
    def is_open(self) -> bool: ...

    def fail(self, failure: Failure) -> None: ...


class _Options(msgspec.Struct):
    parallel_tool_calls: object = None


class Continuity:
    """For a job that has been broken off, or whose answer may have tool calls."""

    def __init__(self, request: Request, transcript: Transcript, job: Owner) -> None:
        self._request, self._transcript, self._job = request, transcript, job
        #: What the client had at the latest break.
        self._received = Resume()
        self._replay: Replay | None = None
        self._hold: Hold | None = None
        #: The engines that have said that they cannot go on, and the words of the last.
        self.refusers: set[Engine] = set()
        self.refusal = ""
        #: Whether every further attempt begins at the answer's beginning.
        self.afresh = False

    def note_break(self) -> None:
        """Raises Failure if no engine could finish the answer."""
        self._received = self._transcript.write_resume()

    @property
    def reach_needed(self) -> int:
        """The reach that spares an engine the answer's beginning."""
        return NO_REACH if self.afresh else reach_needed(self._received)

    def join(self, reach: int, settings: ControlSettings) -> Sink:
        """Write the request for an engine of this reach, and give the sink for its output."""
        request, received = self._request, self._received
        sink: Sink = self._transcript
        if reach == REACH_BETWEEN_CALLS and _limits_calls(request):
            reach -= 1  # An engine that began after a call would take the next one for its first.
        holds = settings.hold_tool_calls
        if request.HasField("hold_tool_calls"):
            holds = request.hold_tool_calls
        self._hold = None
        if holds and settings.resume and reach < REACH_INSIDE_CALLS and may_call_tools(request):
            sink = self._hold = Hold(sink, reach == REACH_BETWEEN_CALLS, self._job.is_open)

        given = Resume(weights_version=received.weights_version, seed=received.seed)
        repeated = list(received.choices)
        if not self.afresh and reach >= reach_needed(received):
            given.choices.extend(received.choices)
            repeated = [rest for each in given.choices if (rest := _cut(each, reach)) is not None]
        if any(map(has_begun, given.choices)):
            generation_of(request).resume.CopyFrom(given)
        elif generation_of(request).HasField("resume"):
            generation_of(request).ClearField("resume")
        self._replay = Replay(sink, repeated, self._differs) if repeated else None
        return self._replay or sink

    def conclude(self) -> None:
        """The attempt has ended well, perhaps without ending its choices. This may end the job."""
        if self._replay is not None and self._replay.is_behind:
            self._differs()
        elif self._hold is not None:
            self._hold.release()

    def _differs(self) -> None:
        why = self.refusal or "the answer was cut off at a point from which no engine can go on"
        message = f"{why}; written again, it came out differently"
        self._job.fail(Failure(REASON_CANNOT_RESUME, message))


def _cut(progress: Progress, reach: int) -> Progress | None:
    """Take the tool calls that lie beyond an engine's reach out of `progress`, and give them."""
    if progress.finish_reason or reach >= REACH_INSIDE_CALLS:
        return None
    calls, kept = read_calls(progress.tool_calls_json), 0
    while reach == REACH_BETWEEN_CALLS and kept < len(calls) and calls[kept].is_whole:
        kept += 1
    if kept == len(calls):
        return None
    progress.tool_calls_json = write_calls(calls[:kept])
    del progress.token_ids[:]
    return Progress(index=progress.index, tool_calls_json=write_calls(calls[kept:]))


def _limits_calls(request: Request) -> bool:
    """Whether the request says how many calls there must or may be."""
    extras = request.chat.extra_json
    if "parallel_tool_calls" not in extras:
        return forces_a_call(request)
    try:
        options = msgspec.json.decode(extras, type=_Options)
    except (msgspec.DecodeError, RecursionError):
        return True
    return options.parallel_tool_calls is False or forces_a_call(request)
