"""SGLang's connector: both legs name the same `bootstrap_room` on the prefill engine's server."""

from data_plane.codec.jsontext import Object, dump
from data_plane.contract.steering import RANK_HEADER
from data_plane.sidecar.handoff.concurrent import Concurrent
from data_plane.sidecar.upstream.replies import entries_of
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.profile_pb2 import ROLE_PREFILL, Transfer


class Bootstrap(Concurrent):
    name = "bootstrap"

    def transfers(self, prefill: bool) -> list[Transfer]:
        return [Transfer(method=self.name, together=True, contact=dump(self.contact()).decode())]

    def contact(self) -> Object:
        host, port = self.bootstrap
        return {"bootstrap_host": host, "bootstrap_port": port}

    def pairing_fields(
        self, request: UpstreamRequest, leg: Leg, prefill: Object, decode: Object
    ) -> Object:
        fields = prefill | {"bootstrap_room": (leg.handle + request.index) % (1 << 63)}
        if (rank := self._prefill_rank(request, leg)) is not None:
            fields["disagg_prefill_dp_rank"] = rank
        return fields

    def brings_logprobs(self, request: UpstreamRequest) -> bool:
        body = request.body
        return request.kind == "completion" and bool(body.get("echo") and body.get("logprobs"))

    def ticket_of(self, request: UpstreamRequest, replies: list[Object]) -> Object | None:
        """The prompt's logprobs, without the one generated token, which decode also returns."""
        choices = [choice for reply in replies for choice in entries_of(reply, "choices")]
        logprobs = choices[0].get("logprobs") if choices and self.brings_logprobs(request) else None
        if type(logprobs) is not dict:
            return None
        return {key: column[:-1] for key, column in logprobs.items() if type(column) is list}

    def _prefill_rank(self, request: UpstreamRequest, leg: Leg) -> object:
        """The prefill engine's data-parallel rank, which holds the KV. Both legs must send it."""
        own = request.body.get(self.requests.rank_field)
        if own is not None and RANK_HEADER not in request.headers:
            return own
        if leg.role == ROLE_PREFILL:
            return int(request.headers[RANK_HEADER]) if RANK_HEADER in request.headers else None
        return leg.partner_rank if leg.HasField("partner_rank") else None
