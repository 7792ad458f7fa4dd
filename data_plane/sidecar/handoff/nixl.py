"""vLLM's NixlConnector: decode pulls the KV with the `kv_transfer_params` from prefill's reply."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from data_plane.codec.jsontext import Object
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.handoff.shared import KvConnector, Prefilled
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.engine_pb2 import Leg

_REMOTE_KEYS = ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")


class Nixl(KvConnector):
    name = "nixl"
    expiry = 30.0  # vLLM's kv_lease_duration, after which it frees the blocks.

    async def prefill(self, request: UpstreamRequest, leg: Leg) -> Prefilled:
        reply = await self.prefill_for_decode(request, dict.fromkeys(_REMOTE_KEYS))
        return Prefilled(reply.get("kv_transfer_params") or None, self.usage_of(reply))

    async def prefill_for_decode(self, request: UpstreamRequest, params: Object) -> Object:
        params = {"do_remote_decode": True, "do_remote_prefill": False} | params
        return await self.one_token(request, {"kv_transfer_params": params, "ignore_eos": True})

    @asynccontextmanager
    async def decode(
        self, attempt: Attempt, request: UpstreamRequest, leg: Leg, ticket: Object | None
    ) -> AsyncIterator[None]:
        if ticket is None:
            attempt.ending.kv_failed = True
        else:
            request.body["kv_transfer_params"] = ticket
        yield
