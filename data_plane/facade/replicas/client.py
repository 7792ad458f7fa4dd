"""InferenceService over gRPC: one multiplexed stream to each replica, and failover between them."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Any, Self

import grpc
from google.protobuf.message import DecodeError, Message

from data_plane.access.generated import ADMIN_SECRET, find_generated
from data_plane.access.keys import Access, bearer, is_local
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.facade.replicas.directory import RemoteDirectory
from data_plane.facade.replicas.placer import Placer
from data_plane.facade.replicas.request import RemoteRequest
from data_plane.facade.replicas.responses import RemoteResponses
from data_plane.facade.replicas.stream import REPLICA_TIMEOUT_SECONDS, ReplicaStream
from data_plane.runtime.clock import LoopClock
from data_plane.runtime.race import first_to_end
from data_plane.wire.channels import method_of
from data_plane.wire.presence import Presence
from data_plane.wire.replicas import Replicas
from data_plane.wire.stream import exchange
from data_plane.wire.version import WIRE_VERSION
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.identity_pb2 import IdentifyRequest, IdentifyResponse
from tokenplane.v1.identity_pb2_grpc import IdentityServiceStub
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

_GRACE_SECONDS = 0.25

log = logging.getLogger("tokenplane.link")


class RemoteInference:
    """The `Inference` of a standalone facade. Use it as an async context manager."""

    def __init__(
        self, addresses: Sequence[str], access: Access, presence: Presence | None = None
    ) -> None:
        self._replicas = Replicas(addresses, access, self._session)
        self._access = access
        self._is_local = all(map(is_local, ",".join(addresses).split(",")))
        self._presence = presence or Presence()
        self._presence.on_change.append(self._report_presence)
        self.responses = RemoteResponses(self.channels, access)
        self.directory = RemoteDirectory(access, self._identify)
        self._is_connected = asyncio.Event()
        self._placer = Placer(LoopClock())
        self._streams = self._placer.streams
        self._channel_of: dict[ReplicaStream, grpc.aio.Channel] = {}

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._replicas.keep())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        self._placer.close()

    def start(self, request: Request, api_key: str, sink: ClientSink) -> RemoteRequest:
        return self._placer.start(request, api_key, sink)

    def refused(self, reason: error.Reason.ValueType) -> None:
        if self._streams:
            self._streams[0].outbox.control(MultiplexRequest(refusals=[reason]))

    async def models(self, api_key: str | None = None) -> list[Model]:
        replies: list[ListModelsResponse] = await self._call_all(
            "ListModels", ListModelsRequest(), api_key
        )
        models = {model.name: model for reply in reversed(replies) for model in reply.models}
        return [models[name] for name in sorted(models)]

    async def status(self) -> GetStatusResponse:
        """Return the status of a ready replica, preferring the one with the most engines."""
        replies: list[GetStatusResponse] = await self._call_all("GetStatus", GetStatusRequest())
        return max(replies, key=lambda each: (each.ready, each.mixed + each.prefill + each.decode))

    def channel(self) -> grpc.aio.Channel:
        """Return the channel of the longest-connected replica. Raises Failure if there is none."""
        return self.channels()[0]

    def channels(self) -> list[grpc.aio.Channel]:
        """Return all replicas' channels, with those that are shutting down last."""
        if not self._streams:
            raise self._placer.unreachable()
        streams = sorted(self._streams, key=lambda each: each.stopping)
        return [self._channel_of[stream] for stream in streams]

    @property
    def _secret(self) -> str:
        """A facade without secrets uses the generated one, if all its replicas are local."""
        if self._access.facade_credential or not self._is_local:
            return self._access.facade_credential
        return find_generated(ADMIN_SECRET, self._access.settings.state_dir)

    def _report_presence(self) -> None:
        frame = MultiplexRequest(process=self._presence.state, wire_version=WIRE_VERSION)
        for stream in self._streams:
            stream.outbox.control(frame)

    async def _identify(self, credential: str) -> IdentifyResponse:
        """Like a request, this waits for a replica that is restarting."""
        if not self._is_connected.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_connected.wait(), REPLICA_TIMEOUT_SECONDS)
        replies: list[IdentifyResponse] = await self._call_all(
            "Identify", IdentifyRequest(), credential, IdentityServiceStub
        )
        return max(replies, key=lambda each: bool(each.name))

    async def _call_all(
        self,
        method: str,
        request: Message,
        key: str | None = None,
        stub: type = InferenceServiceStub,
    ) -> list[Any]:
        """Call every replica. After the first success, the others get a short grace period."""
        metadata = bearer(self._secret if key is None else key)

        async def call_one(channel: grpc.aio.Channel) -> Any:
            try:
                call = method_of(stub, channel, method)
                return await call(request, metadata=metadata, timeout=REPLICA_TIMEOUT_SECONDS)
            except grpc.aio.AioRpcError as failed:
                return Failure.from_call(failed)
            except Failure as closed:
                return closed

        tasks = [asyncio.create_task(call_one(channel)) for channel in self.channels()]
        try:
            for next_to_end in asyncio.as_completed(tasks):
                if not isinstance(await next_to_end, Failure):
                    await asyncio.wait(tasks, timeout=_GRACE_SECONDS)
                    break
            replies = [task.result() for task in tasks if task.done()]
        finally:
            for task in tasks:
                task.cancel()
        if not (good := [each for each in replies if not isinstance(each, Failure)]):
            raise replies[0]
        return good

    async def _session(self, channel: grpc.aio.Channel, address: str) -> None:
        placer = self._placer
        stream = ReplicaStream(placer.served_changed)

        def receive(frame: bytes) -> None:
            announcement, key_changes = stream.announcement, stream.key_changes
            stream.receive(frame)
            if is_new := stream not in self._channel_of:
                log.info("connected to the control plane at %s", address)
                self._channel_of[stream] = channel
                placer.joined(stream)
                self._is_connected.set()
            if stream.key_changes != key_changes:
                self.directory.changed(any(each.requires_key for each in self._streams))
            if is_new or stream.announcement is not announcement:
                self._presence.replica_connected(stream, stream.announcement)

        multiplex: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            "/tokenplane.v1.InferenceService/Multiplex"
        )
        rpc = multiplex(metadata=bearer(self._secret))
        try:
            await first_to_end(exchange(rpc, stream.outbox, receive), stream.wait_for_timeout())
            placer.problem = "it stopped responding or shut down"
        except grpc.aio.AioRpcError as failed:
            placer.problem = Failure.from_call(failed).message
        except Failure as refusal:
            placer.problem = refusal.message
        except DecodeError as problem:
            placer.problem = f"malformed frame: {problem}"
        finally:
            if worked := stream in self._channel_of:
                placer.lost(stream)
                del self._channel_of[stream]
                if not self._channel_of:
                    self._is_connected.clear()
                self._presence.replica_lost(stream)
        if not worked:
            raise ConnectionError(placer.problem)
        log.warning("lost the control plane at %s: %s", address, placer.problem)
