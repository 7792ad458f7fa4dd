"""Any OpenAI-compatible server that is not recognised as a specific engine (`--dialect openai`)."""

from data_plane.contract.failure import Failure
from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.handoff.bootstrap import Bootstrap
from data_plane.sidecar.handoff.nixl import Nixl
from data_plane.sidecar.handoff.shared import KvConnector
from data_plane.sidecar.handoff.support import HandOff
from data_plane.sidecar.parts.discovery import Discovery
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED


class GenericDiscovery(Discovery):
    may_block = True

    async def check_health(self) -> None:
        """A server without /health is healthy if it lists its models."""
        try:
            await super().check_health()
        except Failure as failure:
            if failure.reason != REASON_UNSUPPORTED:
                raise
            await self.upstream.get("/v1/models")


class GenericHandOff(HandOff):
    connectors = (KvConnector, Nixl, Bootstrap)


SPEC = DialectSpec("openai", discovery=GenericDiscovery, handoff=GenericHandOff)
