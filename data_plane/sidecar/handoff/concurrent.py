"""KV connectors that send both engines the same body at once, and let them coordinate directly."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from data_plane.codec.jsontext import Object
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.handoff.shared import KvConnector, Prefilled
from data_plane.sidecar.upstream.events import DONE, EventSplitter, data_of
from data_plane.sidecar.upstream.replies import entries_of, parse, raise_if_error
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.engine_pb2 import Leg


class Concurrent(KvConnector, ABC):
    together = True
    works_alone = False

    @abstractmethod
    def contact(self) -> Object:
        """The connection details that the partner engine needs."""

    @abstractmethod
    def pairing_fields(
        self, request: UpstreamRequest, leg: Leg, prefill: Object, decode: Object
    ) -> Object:
        """The fields that both legs add to the body, given the two engines' contacts."""

    async def prefill(self, request: UpstreamRequest, leg: Leg) -> Prefilled:
        replies = await self.prefill_replies(request, leg)
        counts = next(filter(None, map(self.usage_of, reversed(replies))), {})
        return Prefilled(self.ticket_of(request, replies), counts)

    def ticket_of(self, request: UpstreamRequest, replies: list[Object]) -> Object | None:
        """The data from the prefill engine's reply that the decode leg needs."""
        return None

    async def prefill_replies(self, request: UpstreamRequest, leg: Leg) -> list[Object]:
        """Run the prefill leg, and return its stream events, its reply, or its batch of replies.

        The reply is read to its end, since disconnecting would abort the transfer.
        """
        body = request.body | self.pairing_fields(
            request, leg, self.contact(), parse(leg.partner.encode())
        )
        async with self.upstream.send(request, body, leg=True) as reply:
            splitter = EventSplitter(self.upstream.settings.max_reply_bytes)
            replies = []
            # Raise an error as soon as it arrives, so that the decode leg does not keep waiting.
            while data := await reply.read_some():
                for event in splitter.feed(data):
                    replies += _replies_in(event)
            return replies + _replies_in(bytes(splitter.rest))

    @asynccontextmanager
    async def decode(
        self, attempt: Attempt, request: UpstreamRequest, leg: Leg, ticket: Object | None
    ) -> AsyncIterator[None]:
        request.body |= self.pairing_fields(
            request, leg, parse(leg.partner.encode()), self.contact()
        )
        yield


def _replies_in(event: bytes) -> list[Object]:
    if event.startswith(b"["):
        return entries_of(parse(b'{"batch":%b}' % event), "batch")
    if not (data := data_of(event)) or data == DONE:
        return []
    value = parse(data)
    raise_if_error(value, data)
    return [value]
