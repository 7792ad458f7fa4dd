"""The base KV connector: generate one token on the prefill engine, then run the request on decode.

That is all that engines with a shared KV store need. The other connectors extend it.
"""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import ClassVar, NamedTuple

from data_plane.codec.jsontext import Object
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.replies import parse, raise_if_error
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.profile_pb2 import Transfer


class Prefilled(NamedTuple):
    #: The KV transfer parameters for the decode engine's sidecar, if any KV is held for it.
    ticket: Object | None
    usage: Object


class KvConnector:
    """Runs one leg (prefill or decode) of a request that has one prompt and one sample."""

    name: ClassVar[str] = "shared"
    #: Whether both legs must run at the same time.
    together: ClassVar[bool] = False
    #: Whether an engine that is set up for this connector can also serve a whole request.
    works_alone: ClassVar[bool] = True
    #: How long a ticket stays valid, in seconds.
    expiry: ClassVar[float] = 60.0

    def __init__(self, requests: RequestFormat, replies: ReplyFormat) -> None:
        self.requests, self._replies = requests, replies
        self.discovery, self.upstream = requests.discovery, requests.upstream

    def transfers(self, prefill: bool) -> list[Transfer]:
        return [Transfer(method=self.name, together=self.together)]

    async def prefill(self, request: UpstreamRequest, leg: Leg) -> Prefilled:
        reply = await self.one_token(request)
        return Prefilled(None, self.usage_of(reply))

    @asynccontextmanager
    async def decode(
        self, attempt: Attempt, request: UpstreamRequest, leg: Leg, ticket: Object | None
    ) -> AsyncIterator[None]:
        """Make `request` use the prefill leg's KV. The caller sends it inside the block."""
        yield

    def brings_logprobs(self, request: UpstreamRequest) -> bool:
        """Whether the ticket carries the prompt's logprobs, which the decode engine lacks."""
        return False

    async def release(self, tickets: list[Object], picked_up: bool) -> bool:
        """Free the KV of these tickets, and return whether it is gone.

        If the engine has no route for that, KV that was not picked up stays until the engine's
        timeout.
        """
        return picked_up

    async def one_token(self, request: UpstreamRequest, fields: Object | None = None) -> Object:
        """Compute the prompt by generating one token.

        Stop conditions are removed, since some connectors transfer KV only if the answer ends on
        length.
        """
        body = request.body | {"stream": False, "max_tokens": 1} | (fields or {})
        for key in ("stream_options", "stop", "stop_token_ids", "return_token_ids"):
            body.pop(key, None)
        for key in (*self.requests.limit_keys, "min_tokens"):
            if body.get(key):
                body[key] = 1
        async with self.upstream.send(request, body, leg=True) as reply:
            data = await self.upstream.read(reply)
        value = parse(data)
        raise_if_error(value, data)
        return value

    def usage_of(self, reply: Object) -> Object:
        return self._replies.usage_of(reply) or {}

    @property
    def bootstrap(self) -> tuple[str, int]:
        """The host and port at which decode engines connect to this prefill engine."""
        settings = self.upstream.settings
        host = settings.bootstrap_host or self.upstream.address.public_host
        return host, settings.bootstrap_port or self.discovery.bootstrap_port or 8998


def transfer_uuid(leg: Leg, request: UpstreamRequest) -> uuid.UUID:
    """An id that both legs compute independently, and that is unique to the pair and choice."""
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{leg.handle}.{request.index}")
