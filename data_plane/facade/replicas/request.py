"""A request on a remote replica, which moves to another when that one is lost."""

import time
from typing import Protocol

from data_plane.access.keys import secrets_in
from data_plane.answers.transcript import Transcript
from data_plane.answers.unary import UnaryCollector
from data_plane.codec.messages import type_messages
from data_plane.contract.failure import Failure, failure_of
from data_plane.contract.inference import ClientSink, Sink
from data_plane.facade.replicas.stream import PATIENCE_SECONDS, ReplicaStream
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.inference_pb2 import (
    Call,
)
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# A request that brings replicas down is not carried to all of them. New output resets the count.
_MOST_MOVES = 5


class Placer(Protocol):
    def place(self, call: "RemoteRequest") -> None:
        """Send it to a replica, now or when there is one."""

    def place_soon(self, call: "RemoteRequest") -> None: ...

    def forget(self, call: "RemoteRequest") -> None:
        """It waits for a replica no longer."""


class RemoteRequest:
    """It keeps its request and what it has passed on, so that it can change replicas."""

    __slots__ = (
        "_answer",
        "_api_key",
        "_deadline",
        "_deltas_at_move",
        "_id",
        "_moved_at",
        "_moves",
        "_owner",
        "_paused",
        "_request",
        "_sink",
        "_stream",
        "_transcript",
    )

    def __init__(self, owner: Placer, request: Request, api_key: str, sink: ClientSink) -> None:
        self._owner = owner
        self._request = request
        self._api_key = api_key
        self._sink = sink
        self._transcript = Transcript(request, sink) if request.stream else None
        self._answer: Sink = self._transcript or sink
        self._stream: ReplicaStream | None = None
        self._id = self._moves = self._deltas_at_move = 0
        self._moved_at = 0.0
        self._paused = False
        self._deadline: int | None = None
        if request.HasField("timeout"):
            self._deadline = time.monotonic_ns() + request.timeout.ToNanoseconds()

    @property
    def has_parsed_output(self) -> bool:
        """Whether the client had reasoning or tool calls when the request last moved."""
        choices = self._request.chat.resume.choices
        return any(each.reasoning or each.tool_calls_json for each in choices)

    def send(self, stream: ReplicaStream) -> None:
        if self.has_parsed_output and not stream.resumes_parsed_output:
            why = "the control plane was lost, and the next is too old to resume this answer"
            self.finish(Failure(error.REASON_CANNOT_RESUME, why).end())
            return
        self._stream, self._id = stream, next(stream.ids)
        stream.calls[self._id] = self
        self._answer = self._transcript or UnaryCollector(self._sink)
        if self._deadline is not None:
            self._request.timeout.FromNanoseconds(max(self._deadline - time.monotonic_ns(), 0))
        if self._request.HasField("json_messages") and not stream.reads_json_messages:
            type_messages(self._request)
        first, *others = secrets_in(self._api_key)
        call = Call(id=self._id, api_key=first, other_api_key="".join(others))
        stream.outbox.start(call, self._request)
        if self._paused:
            stream.outbox.pause(self._id, True)

    def move(self, why: Failure) -> None:
        """Go on with another replica, from where the client stands."""
        self._leave()
        deltas = self._transcript.deltas if self._transcript else 0
        self._moves = 1 if deltas > self._deltas_at_move else self._moves + 1
        self._deltas_at_move = deltas
        self._moved_at = time.monotonic()
        self._request.moved = True
        try:
            if self._transcript and self._transcript.complete:
                self.finish(End())
                return
            if self._moves > _MOST_MOVES:
                raise Failure(why.reason, f"the request is given up after {_MOST_MOVES} moves")
            if self._transcript:
                self._transcript.write_resume()
        except Failure as obstacle:
            self.finish(Failure(obstacle.reason, f"{why.message}; {obstacle.message}").end())
        else:
            self._owner.place(self)

    def finish(self, end: End) -> None:
        self._leave()
        self._answer.end(end)

    # RequestHandle

    def cancel(self) -> None:
        if self._stream:
            self._stream.outbox.cancel(self._id)
        self._leave()
        self._owner.forget(self)

    def pause(self) -> None:
        self._set_paused(True)

    def unpause(self) -> None:
        self._set_paused(False)

    # Sink

    def held(self) -> None:
        self._sink.held()

    def accepted(self, origin: Origin) -> None:
        self._answer.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self._answer.delta(text, token_id, kind, timestamp)

    def output(self, output: Output) -> None:
        self._answer.output(output)

    def end(self, end: End) -> None:
        failure = failure_of(end)
        if failure and failure.reason == error.REASON_SHUTTING_DOWN:
            self.move(failure)
        elif failure and failure.reason == error.REASON_OVER_LIMIT and self._may_wait():
            self._leave()
            self._owner.place_soon(self)
        else:
            self.finish(end)

    def _may_wait(self) -> bool:
        """A request that was let in once is not turned away just because it had to move."""
        return bool(self._moves) and time.monotonic() - self._moved_at < PATIENCE_SECONDS

    def _set_paused(self, paused: bool) -> None:
        if self._stream and paused != self._paused:
            self._stream.outbox.pause(self._id, paused)
        self._paused = paused

    def _leave(self) -> None:
        if self._stream:
            del self._stream.calls[self._id]
            self._stream.fragments.discard(self._id)
            self._stream = None
