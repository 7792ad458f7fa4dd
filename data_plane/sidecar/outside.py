"""The sidecar of an outside service, where every token costs money.

It is never asked to generate but for a client. Its models' names begin with OUTSIDE_PREFIX, so that
only a route leads to them.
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
        super().__init__(url, _seldom(settings), link, None, resolver, budget)
        self._dialect = Dialect(outside.SPEC, self._upstream)
        self._discovery = cast(outside.OutsideDiscovery, self._dialect.discovery)
        self._discovery.served_names = link.served_model_name
        self._stores_responses = False
        self._monitor.recovery_seconds = _RECOVERY_SECONDS

    def configure(self, settings: SidecarSettings, link: LinkSettings) -> None:
        super().configure(_seldom(settings), link)
        self._discovery.served_names = link.served_model_name

    async def describe(self) -> Profile:
        """One that is down joins without a model, and is not asked four times a second."""
        try:
            await self._probe()
        except (Failure, StartupError) as problem:
            self._monitor.declare(Failure(REASON_ENGINE_FAILED, str(problem)))
        return self._current_profile()

    async def meet(self) -> None:
        await self._discovery.refresh()
        self._was_away = False
        self._report_profile()

    async def generate(self, attempt: Attempt) -> None:
        if attempt.request.HasField("relay"):
            attempt.request.relay.ClearField("cache_salt")
        await super().generate(attempt)

    async def check(self) -> None:
        await self._probe()


def _seldom(settings: SidecarSettings) -> SidecarSettings:
    return replace(settings, probe_interval=max(settings.probe_interval, _PROBE_SECONDS))
