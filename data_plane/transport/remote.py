"""InferenceService over gRPC: one multiplexed stream to each replica, and failover between them."""

import asyncio
import itertools
import logging
import time
from collections.abc import Sequence
from typing import Self

import grpc
from google.protobuf.message import DecodeError

from data_plane.transport.access import Access, bearer
from data_plane.transport.failure import Failure, failure_of
from data_plane.transport.orders import OrderOutbox
from data_plane.transport.outbox import Assembler
from data_plane.transport.replicas import Replicas
from data_plane.transport.seam import Sink
from data_plane.transport.settings import AccessSettings
from data_plane.transport.steps import deliver
from data_plane.transport.stream import first_to_end
from data_plane.transport.transcript import Transcript
from data_plane.transport.whole import WholeAnswer
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.inference_pb2 import (
    Call,
    GetStatusRequest,
    GetStatusResponse,
    ListModelsRequest,
    MultiplexRequest,
    MultiplexResponse,
)
from tokenplane.v1.inference_pb2_grpc import InferenceServiceStub
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# How long a replica may be silent, and how long a call waits while there is none.
_PATIENCE_SECONDS = 10
# A request that brings replicas down is not carried to all of them.
_MOST_MOVES = 5
# How often a moved call asks again at a replica that is at its limit.
_ROOM_SECONDS = 0.25

log = logging.getLogger("tokenplane.link")


class RemoteInference:
    """The `Inference` seam of a facade that runs apart. Use it as an async context manager."""

    def __init__(self, addresses: Sequence[str], access: AccessSettings) -> None:
        self._replicas = Replicas(addresses, access, self._session)
        self._metadata = bearer(Access(access).first_key)
        self._trunks: list[_Trunk] = []
        self._stranded: dict[_RemoteCall, asyncio.TimerHandle] = {}
        self._problem = "none has answered yet"

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._replicas.keep())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        for call in list(self._stranded):
            self._give_up(call)

    def start(self, request: Request, api_key: str, sink: Sink) -> "_RemoteCall":
        call = _RemoteCall(self, request, api_key, sink)
        self.place(call)
        return call

    def refused(self, reason: error.Reason.ValueType) -> None:
        if self._trunks:
            self._trunks[0].outbox.control(MultiplexRequest(refusals=[reason]))

    async def models(self) -> list[Model]:
        try:
            reply = await InferenceServiceStub(self.channel()).ListModels(  # type: ignore[misc]
                ListModelsRequest(), metadata=self._metadata, timeout=_PATIENCE_SECONDS
            )
        except grpc.aio.AioRpcError as failed:
            raise Failure.from_call(failed) from None
        return list(reply.models)

    async def status(self) -> GetStatusResponse:
        try:
            reply: GetStatusResponse = await InferenceServiceStub(self.channel()).GetStatus(  # type: ignore[misc]
                GetStatusRequest(), metadata=self._metadata, timeout=_PATIENCE_SECONDS
            )
        except grpc.aio.AioRpcError as failed:
            raise Failure.from_call(failed) from None
        return reply

    def channel(self) -> grpc.aio.Channel:
        """The channel of the replica that has been there longest. Raises Failure if none is."""
        if not self._trunks:
            raise self._unreachable()
        return min(self._trunks, key=lambda trunk: trunk.stopping).channel

    def place(self, call: "_RemoteCall") -> None:
        if open_trunks := [trunk for trunk in self._trunks if not trunk.stopping]:
            call.send(min(open_trunks, key=lambda trunk: len(trunk.calls)))
        else:
            loop = asyncio.get_running_loop()
            self._stranded[call] = loop.call_later(_PATIENCE_SECONDS, self._give_up, call)

    def place_soon(self, call: "_RemoteCall") -> None:
        def place() -> None:
            self.forget(call)
            self.place(call)

        self._stranded[call] = asyncio.get_running_loop().call_later(_ROOM_SECONDS, place)

    def forget(self, call: "_RemoteCall") -> None:
        if timer := self._stranded.pop(call, None):
            timer.cancel()

    def _give_up(self, call: "_RemoteCall") -> None:
        self.forget(call)
        call.finish(self._unreachable().end())

    def _unreachable(self) -> Failure:
        return Failure(error.REASON_UNAVAILABLE, f"no control plane is reachable: {self._problem}")

    async def _session(self, channel: grpc.aio.Channel, address: str) -> None:
        trunk = _Trunk(channel)

        def receive(frame: bytes) -> None:
            trunk.receive(frame)
            if trunk not in self._trunks:
                log.info("connected to the control plane at %s", address)
                self._trunks.append(trunk)
                for call in list(self._stranded):
                    self.forget(call)
                    self.place(call)

        multiplex: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            "/tokenplane.v1.InferenceService/Multiplex"
        )
        stream = multiplex(metadata=self._metadata)
        try:
            await first_to_end(trunk.outbox.exchange(stream, receive), trunk.fall_silent())
            self._problem = "it fell silent or shut down"
        except grpc.aio.AioRpcError as failed:
            self._problem = Failure.from_call(failed).message
        except DecodeError as problem:
            self._problem = f"malformed frame: {problem}"
        finally:
            if worked := trunk in self._trunks:
                self._trunks.remove(trunk)
            for call in list(trunk.calls.values()):
                call.move(Failure(error.REASON_UNAVAILABLE, "the control plane was lost"))
        if not worked:
            raise ConnectionError(self._problem)
        log.warning("lost the control plane at %s: %s", address, self._problem)


class _Trunk:
    """The multiplexed stream to one replica."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.outbox = OrderOutbox(MultiplexRequest)
        self.calls: dict[int, _RemoteCall] = {}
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
        while self._silent_seconds < _PATIENCE_SECONDS:
            await asyncio.sleep(1)
            self._silent_seconds += 1


class _RemoteCall:
    """A call that keeps its request and what it has passed on, so that it can change replicas."""

    __slots__ = (
        "_answer",
        "_api_key",
        "_deadline",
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
        self._trunk: _Trunk | None = None
        self._id = self._moves = 0
        self._moved_at = 0.0
        self._paused = False
        self._deadline: int | None = None
        if request.HasField("timeout"):
            self._deadline = time.monotonic_ns() + request.timeout.ToNanoseconds()

    def send(self, trunk: _Trunk) -> None:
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
        self._moves += 1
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
        return bool(self._moves) and time.monotonic() - self._moved_at < _PATIENCE_SECONDS

    def _set_paused(self, paused: bool) -> None:
        if self._trunk and paused != self._paused:
            self._trunk.outbox.pause(self._id, paused)
        self._paused = paused

    def _leave(self) -> None:
        if self._trunk:
            del self._trunk.calls[self._id]
            self._trunk.fragments.discard(self._id)
            self._trunk = None
