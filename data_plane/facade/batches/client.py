"""The facade's client of BatchService.

Replicas that share no store each have their own files and batches. So an id is looked up on one
replica after the other, and a list is merged from all of them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from data_plane.access.keys import bearer
from data_plane.contract.failure import Failure
from data_plane.wire.channels import method_of
from tokenplane.v1 import batch_pb2 as pb
from tokenplane.v1.batch_pb2_grpc import BatchServiceStub
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_UNAVAILABLE

#: Returns the replicas' channels, or raises Failure if none is connected.
Channels = Callable[[], Sequence[grpc.aio.Channel]]
_Result = TypeVar("_Result")

_TIMEOUT_SECONDS = 60.0


class BatchClient:
    """Makes one API key's calls. Every method raises Failure."""

    def __init__(self, channels: Channels, api_key: str) -> None:
        self._channels, self._metadata = channels, bearer(api_key)

    async def call(self, method: str, request: Message) -> Any:
        """Call the replica that has the file or batch which `request` names."""
        return await self._on_holder(lambda channel: self._unary(channel, method, request))

    async def call_all(self, method: str, request: Message) -> list[Any]:
        calls = (self._unary(channel, method, request) for channel in self._channels())
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        if replies := [each for each in outcomes if not isinstance(each, BaseException)]:
            return replies
        raise outcomes[0]

    async def upload(self, messages: AsyncIterator[pb.UploadFileRequest]) -> pb.File:
        call = method_of(BatchServiceStub, self._channels()[0], "UploadFile")(
            metadata=self._metadata
        )
        # Early headers mean that the replica refuses the file. The call's status then says why.
        headers = asyncio.create_task(call.initial_metadata())
        try:
            with _as_failure():
                with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                    async for message in messages:
                        if headers.done():
                            break
                        await call.write(message)
                    await call.done_writing()
                reply: pb.UploadFileResponse = await call
                return reply.file
        finally:
            headers.cancel()
            call.cancel()

    async def download(self, id: str) -> tuple[pb.File, AsyncIterator[bytes]]:
        async def find(channel: grpc.aio.Channel) -> tuple[pb.File, AsyncIterator[bytes]]:
            reply = await self._unary(channel, "GetFile", pb.GetFileRequest(id=id))
            return reply.file, self._content(channel, id)

        return await self._on_holder(find)

    async def _content(self, channel: grpc.aio.Channel, id: str) -> AsyncIterator[bytes]:
        method = method_of(BatchServiceStub, channel, "DownloadFile")
        call = method(pb.DownloadFileRequest(id=id), metadata=self._metadata)
        try:
            with _as_failure():
                async for reply in call:
                    yield reply.data
        finally:
            call.cancel()

    async def _unary(self, channel: grpc.aio.Channel, method: str, request: Message) -> Any:
        with _as_failure():
            call = method_of(BatchServiceStub, channel, method)
            return await call(request, metadata=self._metadata, timeout=_TIMEOUT_SECONDS)

    async def _on_holder(self, ask: Callable[[grpc.aio.Channel], Awaitable[_Result]]) -> _Result:
        """Any other failure ends the search, because that call may have taken effect."""
        *others, last = self._channels()
        for channel in others:
            try:
                return await ask(channel)
            except Failure as failure:
                if failure.reason != REASON_NOT_FOUND:
                    raise
        return await ask(last)


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as failed:
        if failed.code() == grpc.StatusCode.CANCELLED:
            raise Failure(REASON_UNAVAILABLE, "the control plane ended the call") from None
        raise Failure.from_call(failed) from None
