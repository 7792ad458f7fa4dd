"""The hand-off part of a dialect: which KV connectors an engine supports."""

from typing import ClassVar

from data_plane.contract.failure import StartupError
from data_plane.sidecar.handoff.shared import KvConnector
from data_plane.sidecar.parts.discovery import Discovery, Part, Registration
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import UpstreamRequest


class HandOff(Part):
    #: The connectors that --kv-transfer can select. The first is the default.
    connectors: ClassVar[tuple[type[KvConnector], ...]] = ()

    def __init__(self, discovery: Discovery, requests: RequestFormat, replies: ReplyFormat) -> None:
        super().__init__(discovery)
        self._requests, self._replies = requests, replies

    def connector(self, registration: Registration | None) -> KvConnector:
        """Create the connector of a prefill or decode engine. Raises StartupError."""
        return self._selected()(self._requests, self._replies)

    def needs_one_engine(self, request: UpstreamRequest) -> bool:
        """Whether a hand-off, which sends one request per choice, would change the answer."""
        return False

    def _selected(self) -> type[KvConnector]:
        dialect, by_name = self.discovery.dialect, {each.name: each for each in self.connectors}
        if not by_name:
            raise StartupError(f"{dialect} cannot move KV: attach it without --role")
        name = self.upstream.settings.kv_transfer or self.connectors[0].name
        if name not in by_name:
            known = " or ".join(by_name)
            raise StartupError(f"{dialect} does not move KV by {name}: use --kv-transfer {known}")
        return by_name[name]
