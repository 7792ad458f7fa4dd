"""Stores a response before sending its last bytes, so the client can refer to it immediately."""

import asyncio
import logging

from starlette.types import Receive, Send

from data_plane.apis.api import Writer
from data_plane.contract.failure import Failure
from data_plane.contract.inference import RequestHandle
from data_plane.contract.responses import Responses
from data_plane.facade.cork import Corked
from data_plane.facade.reply import Reply
from tokenplane.v1.response_pb2 import StoredResponse

log = logging.getLogger("tokenplane.facade")


class StoringReply(Reply):
    __slots__ = ("_api_key", "_responses", "_storing", "_writer")

    def __init__(
        self, send: Send, corked: Corked | None, writer: Writer, responses: Responses, api_key: str
    ) -> None:
        super().__init__(send, corked)
        self._writer, self._responses, self._api_key = writer, responses, api_key
        self._storing: asyncio.Task[None] | None = None

    def end(self, body: bytes) -> None:
        if (record := self._writer.record()) is None:
            super().end(body)
        else:
            self._storing = asyncio.create_task(self._store(record, body))

    async def wait(self, receive: Receive, handle: RequestHandle) -> None:
        await super().wait(receive, handle)
        if self._storing is not None:
            await self._storing

    async def _store(self, record: StoredResponse, body: bytes) -> None:
        try:
            await self._responses.put(self._api_key, record)
        except Failure as failure:
            log.warning("response %s is answered but not stored: %r", record.id, failure.message)
        finally:
            super().end(body)
