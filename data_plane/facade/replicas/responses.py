"""The gRPC client for ResponseService.

Without --store, each replica has its own store. A response is therefore written to two replicas, so
that a conversation survives the loss of one, and is looked up on all of them.
"""

import asyncio
import random
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from data_plane.access.keys import Access, bearer
from data_plane.contract.failure import Failure
from data_plane.facade.replicas.stream import REPLICA_TIMEOUT_SECONDS
from data_plane.wire.channels import method_of
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_UNAUTHENTICATED
from tokenplane.v1.response_pb2 import ResponseName, StoredResponse
from tokenplane.v1.response_pb2_grpc import ResponseServiceStub

_COPIES = 2
# How long to wait for the other replicas after the first success.
_GRACE_SECONDS = 0.5


class RemoteResponses:
    def __init__(self, channels: Callable[[], Sequence[grpc.aio.Channel]], access: Access) -> None:
        """`channels` returns the replicas' channels, or raises Failure if none is connected."""
        self._channels, self._access = channels, access

    async def put(self, api_key: str, response: StoredResponse) -> None:
        channels = random.sample(channels := self._channels(), len(channels))
        try:
            await self._ask(channels[:_COPIES], "PutResponse", response, api_key)
        except Failure as failure:
            # A credential that has just expired is still accepted by the replica that answered.
            if failure.reason != REASON_UNAUTHENTICATED or len(channels) <= _COPIES:
                raise
            await self._ask(channels[_COPIES:], "PutResponse", response, api_key)

    async def get(self, api_key: str, id: str) -> StoredResponse | None:
        found = await self._ask(
            self._channels(), "GetResponse", ResponseName(id=id), api_key, grace=0
        )
        return found[0] if found else None

    async def delete(self, api_key: str, id: str) -> bool:
        """Every replica must answer, since any of them may have a copy."""
        name = ResponseName(id=id)
        replies = await asyncio.gather(
            *(self._ask([each], "DeleteResponse", name, api_key) for each in self._channels())
        )
        return any(replies)

    async def cancel(self, api_key: str, id: str) -> bool:
        return bool(
            await self._ask(self._channels(), "CancelResponse", ResponseName(id=id), api_key)
        )

    async def _ask(
        self,
        channels: Sequence[grpc.aio.Channel],
        method: str,
        message: Message,
        api_key: str,
        grace: float = _GRACE_SECONDS,
    ) -> list[Any]:
        """Call the replicas and return the successful replies. If there are none, raise a failure.

        NOT_FOUND does not count as a failure.
        """
        if not all(each.isascii() and each.isprintable() for each in api_key.split("\n")):
            raise Failure(REASON_UNAUTHENTICATED, "wrong API key; it must be printable ASCII")
        metadata, replies, failures = bearer(api_key or self._access.own_key), [], []

        async def ask(channel: grpc.aio.Channel) -> None:
            try:
                call = method_of(ResponseServiceStub, channel, method)
                replies.append(
                    await call(message, metadata=metadata, timeout=REPLICA_TIMEOUT_SECONDS)
                )
            except grpc.aio.AioRpcError as failed:
                failure = Failure.from_call(failed)
                if failure.reason != REASON_NOT_FOUND:
                    failures.append(failure)
            except Failure as closed:
                failures.append(closed)

        asking = {asyncio.create_task(ask(channel)) for channel in channels}
        try:
            while asking and not replies:
                _, asking = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            if asking and grace:
                await asyncio.wait(asking, timeout=grace)
        finally:
            for task in asking:
                task.cancel()
        if failures and not replies:
            raise failures[0]
        return replies
