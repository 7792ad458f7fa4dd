"""A request on a remote replica, with failover to another replica if that one is lost."""

from typing import Protocol

from data_plane.access.keys import secrets_in
from data_plane.answers.transcript import Transcript
from data_plane.answers.unary import UnaryCollector
from data_plane.contract.failure import Failure, failure_of
from data_plane.contract.inference import ClientSink, Sink
from data_plane.facade.replicas.stream import REPLICA_TIMEOUT_SECONDS, ReplicaStream
from data_plane.runtime.clock import Clock
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.inference_pb2 import (
    Call,
)
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# Limits failovers, so that a request that crashes replicas cannot crash them all. New output resets
# the count.
_MAX_FAILOVERS = 5


class Owner(Protocol):
    clock: Clock

    def place(self, call: "RemoteRequest") -> None:
        """Send the call to a replica, now or as soon as one connects."""

    def place_soon(self, call: "RemoteRequest") -> None: ...

    def forget(self, call: "RemoteRequest") -> None:
        """Stop waiting for a replica on behalf of this call."""

    def review_soon(self) -> None:
        """Schedule `reconsider` for all calls."""

    def is_served(self, call: "RemoteRequest") -> bool:
        """Whether a replica that has not rejected the call reports that it serves its model."""

    def may_be_known(self, call: "RemoteRequest") -> bool:
        """Whether a replica that has not rejected the call might know its model."""


class RemoteRequest:
    """One request. It keeps the request and a transcript, so that it can resume elsewhere."""

    __slots__ = (
        "_answer",
        "_api_key",
        "_deadline",
        "_deltas_at_move",
        "_id",
        "_is_queued",
        "_moved_at",
        "_moves",
        "_owner",
        "_paused",
        "_request",
        "_sink",
        "_stream",
        "_transcript",
        "refused_by",
    )

    def __init__(self, owner: Owner, request: Request, api_key: str, sink: ClientSink) -> None:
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
        self._is_queued = False
        # The replicas that rejected the model as unknown.
        self.refused_by: tuple[ReplicaStream, ...] = ()
        self._deadline: float | None = None
        if request.HasField("timeout"):
            self._deadline = owner.clock.now() + request.timeout.ToNanoseconds() / 1e9

    @property
    def model(self) -> str:
        kind = self._request.WhichOneof("body")
        return str(getattr(self._request, kind).model) if kind else ""

    def send(self, stream: ReplicaStream) -> None:
        self._stream, self._id = stream, next(stream.ids)
        stream.calls[self._id] = self
        self._answer = self._transcript or UnaryCollector(self._sink)
        if self._deadline is not None:
            left = max(self._deadline - self._owner.clock.now(), 0)
            self._request.timeout.FromNanoseconds(int(left * 1e9))
        if self._is_queued:
            self._set_queued(False)
        first, *others = secrets_in(self._api_key)
        call = Call(id=self._id, api_key=first, other_api_key="".join(others))
        stream.outbox.start(call, self._request)
        if self._paused:
            stream.outbox.pause(self._id, True)

    def move(self, why: Failure) -> None:
        """Fail over to another replica, resuming after the output that the client has."""
        self._leave()
        deltas = self._transcript.deltas if self._transcript else 0
        self._moves = 1 if deltas > self._deltas_at_move else self._moves + 1
        self._deltas_at_move = deltas
        self._moved_at = self._owner.clock.now()
        self._request.moved = True
        try:
            if self._transcript and self._transcript.complete:
                self.finish(End())
                return
            if self._moves > _MAX_FAILOVERS:
                raise Failure(why.reason, f"gave up after {_MAX_FAILOVERS} failovers")
            if self._transcript:
                self._transcript.write_resume()
        except Failure as obstacle:
            self.finish(Failure(obstacle.reason, f"{why.message}; {obstacle.message}").end())
        else:
            self._owner.place(self)

    def reconsider(self) -> None:
        """Move the request if it is queued on a replica without its model and another has it."""
        stream = self._stream
        if not self._is_queued or stream is None or stream.served is None:
            return
        if not stream.serves(self.model) and self._owner.is_served(self):
            stream.outbox.cancel(self._id)
            if self._transcript and self._transcript.weights_version is not None:
                self.move(Failure(error.REASON_UNAVAILABLE, "the control plane lost its engines"))
            else:
                self._leave()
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

    def queued(self, is_queued: bool) -> None:
        self._set_queued(is_queued)
        if is_queued and self._stream and not self._stream.serves(self.model):
            self._owner.review_soon()

    def _set_queued(self, is_queued: bool) -> None:
        self._is_queued = is_queued
        self._sink.queued(is_queued)

    def accepted(self, origin: Origin) -> None:
        self._answer.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self._answer.delta(text, token_id, kind, timestamp)

    def output(self, output: Output) -> None:
        self._answer.output(output)

    def end(self, end: End) -> None:
        failure = failure_of(end)
        if (
            failure
            and failure.reason == error.REASON_UNAVAILABLE
            and failure.retry_after
            and self._stream
        ):
            self._stream.shed_at = self._owner.clock.now()
        if failure and failure.reason == error.REASON_SHUTTING_DOWN:
            self.move(failure)
        elif failure and failure.reason == error.REASON_OVER_LIMIT and self._may_wait():
            self._leave()
            self._owner.place_soon(self)
        elif failure and failure.reason == error.REASON_UNKNOWN_MODEL and self._try_another():
            self._leave()
            self._owner.place(self)
        else:
            self.finish(end)

    def _try_another(self) -> bool:
        """Record an unknown-model rejection, and return whether to try another replica."""
        self.refused_by += (self._stream,) if self._stream else ()
        has_origin = self._transcript and self._transcript.weights_version is not None
        return not has_origin and self._owner.may_be_known(self)

    def _may_wait(self) -> bool:
        """Whether to retry after a 429.

        An admitted request must not be rejected for failing over.
        """
        return (
            bool(self._moves) and self._owner.clock.now() - self._moved_at < REPLICA_TIMEOUT_SECONDS
        )

    def _set_paused(self, paused: bool) -> None:
        if self._stream and paused != self._paused:
            self._stream.outbox.pause(self._id, paused)
        self._paused = paused

    def _leave(self) -> None:
        if self._stream:
            del self._stream.calls[self._id]
            self._stream.fragments.discard(self._id)
            self._stream = None
