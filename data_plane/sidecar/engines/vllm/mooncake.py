"""vLLM's MooncakeConnector. vLLM returns no transfer parameters, so the sidecar builds them."""

from yarl import URL

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.contract.steering import RANK_HEADER
from data_plane.sidecar.handoff.nixl import Nixl
from data_plane.sidecar.handoff.shared import KvConnector, Prefilled, transfer_uuid
from data_plane.sidecar.upstream.client import OtherPort
from data_plane.sidecar.upstream.replies import parse
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED


class Mooncake(Nixl):
    name = "mooncake"
    expiry = KvConnector.expiry

    async def prefill(self, request: UpstreamRequest, leg: Leg) -> Prefilled:
        host, port = self.bootstrap
        ranks = await self._ranks(port)
        if (rank := request.headers.get(RANK_HEADER, "")) not in ranks:
            rank = sorted(ranks)[(leg.handle + request.index) % len(ranks)]
        transfer = {"transfer_id": f"xfer-{transfer_uuid(leg, request)}"}
        request.headers[RANK_HEADER] = rank
        reply = await self.prefill_for_decode(request, transfer)
        ticket = {"do_remote_decode": False, "do_remote_prefill": True} | transfer
        address = URL.build(scheme="http", host=host, port=port)
        where = {"remote_engine_id": ranks[rank], "remote_bootstrap_addr": str(address)}
        return Prefilled(ticket | where, self.usage_of(reply))

    async def _ranks(self, port: int) -> Object:
        """The engine id of each data-parallel rank. Not cached, since a restart changes them."""
        url = URL.build(scheme="http", host=self.upstream.address.url.host or "", port=port)
        try:
            listed = parse(await self.upstream.get(OtherPort(port, "/query")))
            if ranks := {rank: entry["engine_id"] for rank, entry in listed.items()}:
                return ranks
        except (Failure, LookupError, TypeError):
            pass
        message = f"no Mooncake bootstrap server lists an engine at {url}: check --bootstrap-port"
        raise Failure(REASON_ENGINE_FAILED, message)
