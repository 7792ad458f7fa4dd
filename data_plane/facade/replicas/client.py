"""InferenceService over gRPC: one multiplexed stream to each replica, and failover between them."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, Self

import grpc
from google.protobuf.message import DecodeError, Message

from data_plane.access.keys import Access, bearer
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.facade.replicas.request import RemoteRequest
from data_plane.facade.replicas.responses import RemoteResponses
from data_plane.facade.replicas.stream import PATIENCE_SECONDS, ReplicaStream
from data_plane.runtime.race import first_to_end
from data_plane.wire.replicas import Replicas
from data_plane.wire.stream import exchange
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.inference_pb2 import (
    GetStatusRequest,
    GetStatusResponse,
    ListModelsRequest,
    ListModelsResponse,
    MultiplexRequest,
)
from tokenplane.v1.inference_pb2_grpc import InferenceServiceStub
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request

# How often a moved call asks again at a replica that is at its limit.
_ROOM_SECONDS = 0.25

log = logging.getLogger("tokenplane.link")


class RemoteInference:
    """The `Inference` of a facade that runs apart. Use it as an async context manager."""

    def __init__(self, addresses: Sequence[str], access: AccessSettings) -> None:
        self._replicas = Replicas(addresses, access, self._session)
        self._metadata = bearer(Access(access).first_key)
        self.responses = RemoteResponses(self._channels, Access(access).first_key)
        self._streams: list[ReplicaStream] = []
        self._stranded: dict[RemoteRequest, asyncio.TimerHandle] = {}
        self._problem = "none has answered yet"

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._replicas.keep())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        for call in list(self._stranded):
            self._give_up(call)

    def start(self, request: Request, api_key: str, sink: ClientSink) -> RemoteRequest:
        call = RemoteRequest(self, request, api_key, sink)
        self.place(call)
        return call

    def refused(self, reason: error.Reason.ValueType) -> None:
        if self._streams:
            self._streams[0].outbox.control(MultiplexRequest(refusals=[reason]))

    async def models(self) -> list[Model]:
        reply: ListModelsResponse = await self._ask("ListModels", ListModelsRequest())
        return list(reply.models)

    async def status(self) -> GetStatusResponse:
        reply: GetStatusResponse = await self._ask("GetStatus", GetStatusRequest())
        return reply

    def channel(self) -> grpc.aio.Channel:
        """The channel of the replica that has been there longest. Raises Failure if none is."""
        return self._channels()[0]

    def _channels(self) -> list[grpc.aio.Channel]:
        """Those of replicas that are stopping come last."""
        if not self._streams:
            raise self._unreachable()
        return [each.channel for each in sorted(self._streams, key=lambda each: each.stopping)]

    def place(self, call: RemoteRequest) -> None:
        if open_streams := [stream for stream in self._streams if not stream.stopping]:
            if call.has_parsed_output:
                able = [stream for stream in open_streams if stream.resumes_parsed_output]
                open_streams = able or open_streams
            call.send(min(open_streams, key=lambda stream: len(stream.calls)))
        else:
            loop = asyncio.get_running_loop()
            self._stranded[call] = loop.call_later(PATIENCE_SECONDS, self._give_up, call)

    def place_soon(self, call: RemoteRequest) -> None:
        def place() -> None:
            self.forget(call)
            self.place(call)

        self._stranded[call] = asyncio.get_running_loop().call_later(_ROOM_SECONDS, place)

    def forget(self, call: RemoteRequest) -> None:
        if timer := self._stranded.pop(call, None):
            timer.cancel()

    async def _ask(self, method: str, request: Message) -> Any:
        call = getattr(InferenceServiceStub(self.channel()), method)
        try:
            return await call(request, metadata=self._metadata, timeout=PATIENCE_SECONDS)
        except grpc.aio.AioRpcError as failed:
            raise Failure.from_call(failed) from None

    def _give_up(self, call: RemoteRequest) -> None:
        self.forget(call)
        call.finish(self._unreachable().end())

    def _unreachable(self) -> Failure:
        return Failure(error.REASON_UNAVAILABLE, f"no control plane is reachable: {self._problem}")

    async def _session(self, channel: grpc.aio.Channel, address: str) -> None:
        stream = ReplicaStream(channel)

        def receive(frame: bytes) -> None:
            stream.receive(frame)
            if stream not in self._streams:
                log.info("connected to the control plane at %s", address)
                self._streams.append(stream)
                for call in list(self._stranded):
                    self.forget(call)
                    self.place(call)

        multiplex: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            "/tokenplane.v1.InferenceService/Multiplex"
        )
        rpc = multiplex(metadata=self._metadata)
        try:
            await first_to_end(exchange(rpc, stream.outbox, receive), stream.fall_silent())
            self._problem = "it fell silent or shut down"
        except grpc.aio.AioRpcError as failed:
            self._problem = Failure.from_call(failed).message
        except DecodeError as problem:
            self._problem = f"malformed frame: {problem}"
        finally:
            if worked := stream in self._streams:
                self._streams.remove(stream)
            for call in list(stream.calls.values()):
                call.move(Failure(error.REASON_UNAVAILABLE, "the control plane was lost"))
        if not worked:
            raise ConnectionError(self._problem)
        log.warning("lost the control plane at %s: %s", address, self._problem)
