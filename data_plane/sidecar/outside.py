"""The sidecar of a paid external provider.

Every token costs money, so this sidecar never generates except for a client, and it probes rarely.
`engines/outside` has the dialect.
"""

from typing import cast

from msgspec.structs import replace

from data_plane.contract.failure import Failure, StartupError
from data_plane.runtime.budget import Budget
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.engine import Sidecar
from data_plane.sidecar.engines import outside
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.http.connector import Resolver, resolve
from data_plane.sidecar.settings import SidecarSettings
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Profile

_PROBE_SECONDS, _RECOVERY_SECONDS = 60.0, 5.0


class OutsideSidecar(Sidecar):
    def __init__(
        self,
        url: str,
        settings: SidecarSettings,
        link: LinkSettings,
        *,
        resolver: Resolver = resolve,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(url, _with_rare_probes(settings), link, None, resolver, budget)
        self._dialect = Dialect(outside.SPEC, self._upstream)
        self._discovery = cast(outside.OutsideDiscovery, self._dialect.discovery)
        self._discovery.served_names = link.served_model_name
        self._stores_responses = False
        self._monitor.recovery_seconds = _RECOVERY_SECONDS

    def configure(self, settings: SidecarSettings, link: LinkSettings) -> None:
        super().configure(_with_rare_probes(settings), link)
        self._discovery.served_names = link.served_model_name

    async def describe(self) -> Profile:
        """If the service is down, join without models instead of polling it until it is up."""
        try:
            await self._probe()
        except (Failure, StartupError) as problem:
            self._monitor.set_failure(Failure(REASON_ENGINE_FAILED, str(problem)))
        return self._current_profile()

    async def discover(self) -> None:
        await self._discovery.refresh()
        self._needs_discovery = False
        self._report_profile()

    async def generate(self, attempt: Attempt) -> None:
        if attempt.request.HasField("relay"):
            attempt.request.relay.ClearField("cache_salt")
        await super().generate(attempt)

    async def check(self) -> None:
        await self._probe()


def _with_rare_probes(settings: SidecarSettings) -> SidecarSettings:
    return replace(settings, probe_interval=max(settings.probe_interval, _PROBE_SECONDS))
