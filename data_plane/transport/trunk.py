"""A facade's multiplexed stream to one replica, and the calls that move between such streams."""

from __future__ import annotations

import asyncio
import itertools
import time
from typing import TYPE_CHECKING

import grpc

from data_plane.transport.failure import Failure, failure_of
from data_plane.transport.orders import OrderOutbox
from data_plane.transport.outbox import Assembler
from data_plane.transport.seam import Sink
from data_plane.transport.steps import deliver
from data_plane.transport.transcript import Transcript
from data_plane.transport.whole import WholeAnswer
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.inference_pb2 import (
    Call,
    MultiplexRequest,
    MultiplexResponse,
)
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

if TYPE_CHECKING:
    from data_plane.transport.remote import RemoteInference

# How long a replica may be silent, and how long a call waits while there is none.
PATIENCE_SECONDS = 10
# A request that brings replicas down is not carried to all of them. New output resets the count.
_MOST_MOVES = 5


class Trunk:
    """The multiplexed stream to one replica."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.outbox = OrderOutbox(MultiplexRequest)
        self.calls: dict[int, RemoteCall] = {}
        self.ids = itertools.count(1)
        self.fragments = Assembler()
        self.stopping = False
        self._silent_seconds = 0

    def receive(self, data: bytes) -> None:
        self._silent_seconds = 0
        frame = MultiplexResponse.FromString(data)
        self.stopping |= frame.stopping
        if frame.HasField("step"):
            deliver(frame.step, self.calls)
        elif frame.fragment.id in self.calls and (whole := self.fragments.add(frame.fragment)):
            self.receive(whole)

    async def fall_silent(self) -> None:
        while self._silent_seconds < PATIENCE_SECONDS:
            await asyncio.sleep(1)
            self._silent_seconds += 1


class RemoteCall:
    """A call that keeps its request and what it has passed on, so that it can change replicas."""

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
        "_transcript",
        "_trunk",
    )

    def __init__(self, owner: RemoteInference, request: Request, api_key: str, sink: Sink) -> None:
        self._owner = owner
        self._request = request
        self._api_key = api_key
        self._sink = sink
        self._transcript = Transcript(request, sink) if request.stream else None
        self._answer: Sink = self._transcript or sink
        self._trunk: Trunk | None = None
        self._id = self._moves = self._deltas_at_move = 0
        self._moved_at = 0.0
        self._paused = False
        self._deadline: int | None = None
        if request.HasField("timeout"):
            self._deadline = time.monotonic_ns() + request.timeout.ToNanoseconds()

    def send(self, trunk: Trunk) -> None:
        self._trunk, self._id = trunk, next(trunk.ids)
        trunk.calls[self._id] = self
        self._answer = self._transcript or WholeAnswer(self._sink)
        if self._deadline is not None:
            self._request.timeout.FromNanoseconds(max(self._deadline - time.monotonic_ns(), 0))
        trunk.outbox.start(Call(id=self._id, api_key=self._api_key), self._request)
        if self._paused:
            trunk.outbox.pause(self._id, True)

    def move(self, why: Failure) -> None:
        """Go on with another replica, from where the client stands."""
        self._leave()
        deltas = self._transcript.deltas if self._transcript else 0
        self._moves = 1 if deltas > self._deltas_at_move else self._moves + 1
        self._deltas_at_move = deltas
        self._moved_at = time.monotonic()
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

    # Call

    def cancel(self) -> None:
        if self._trunk:
            self._trunk.outbox.cancel(self._id)
        self._leave()
        self._owner.forget(self)

    def pause(self) -> None:
        self._set_paused(True)

    def unpause(self) -> None:
        self._set_paused(False)

    # Sink

    def accepted(self, origin: Origin) -> None:
        self._answer.accepted(origin)

    def text(self, text: str, token_id: int) -> None:
        self._answer.text(text, token_id)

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
        if self._trunk and paused != self._paused:
            self._trunk.outbox.pause(self._id, paused)
        self._paused = paused

    def _leave(self) -> None:
        if self._trunk:
            del self._trunk.calls[self._id]
            self._trunk.fragments.discard(self._id)
            self._trunk = None
