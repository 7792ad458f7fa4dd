"""Stores a response before sending its last bytes, so the client can refer to it immediately.

A response that cannot be stored is still sent, with `"store": false`.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from starlette.types import Receive, Send

from data_plane.apis.api import Writer
from data_plane.codec.jsontext import dump, load_field
from data_plane.contract.failure import Failure
from data_plane.contract.inference import RequestHandle
from data_plane.contract.responses import Responses
from data_plane.facade.cork import Corked
from data_plane.facade.headers import HeaderList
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
        self._store_and_send(body, super().end)

    def whole(self, status: int, headers: HeaderList, content_type: bytes, body: bytes) -> None:
        self._store_and_send(body, partial(super().whole, status, headers, content_type))

    async def wait(self, receive: Receive, handle: RequestHandle) -> None:
        await super().wait(receive, handle)
        if self._storing is not None:
            await self._storing

    def _store_and_send(self, body: bytes, send: Callable[[bytes], None]) -> None:
        if self._storing is None and (record := self._writer.record()):
            self._storing = asyncio.create_task(self._store(record, body, send))
        else:
            send(body)

    async def _store(
        self, record: StoredResponse, body: bytes, send: Callable[[bytes], None]
    ) -> None:
        try:
            await self._responses.put(self._api_key, record)
        except Failure as failure:
            log.warning("response %s is answered but not stored: %r", record.id, failure.message)
            unstored = dump(load_field(record.response_json, "response") | {"store": False})
            body = body.replace(record.response_json, unstored)
        finally:
            send(body)
