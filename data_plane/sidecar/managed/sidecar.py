"""The sidecars that run inside the router. Nothing that their engines do may end its process."""

import asyncio
import contextlib
import logging

from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.names import OUTSIDE
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.host import EngineHost
from data_plane.sidecar.engine import Sidecar
from data_plane.sidecar.http.connector import Resolver, resolve
from data_plane.sidecar.managed.resolved import ResolvedUpstream
from data_plane.sidecar.outside import OutsideSidecar
from data_plane.wire.stream import Dialer
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Profile
from tokenplane.v1.upstream_pb2 import UpstreamStatus

log = logging.getLogger("tokenplane.sidecar")

_RESTART_SECONDS = 5.0


class PatientSidecar(Sidecar):
    """Where `attach` would exit, this joins without a model, and says why the engine is out."""

    async def describe(self) -> Profile:
        try:
            return await super().describe()
        except StartupError as problem:
            self._was_away = True
            self._monitor.declare(Failure(REASON_ENGINE_FAILED, str(problem)))
            return Profile(name=self._upstream.address.engine_name)


class ManagedSidecar:
    """Keeps the engine at one URL in the fleet. Bad settings raise StartupError at once."""

    def __init__(
        self,
        listing: ResolvedUpstream,
        process: ProcessSettings,
        dialer: Dialer,
        budget: Budget,
        resolver: Resolver = resolve,
    ) -> None:
        self.listing = listing
        self._process, self._dialer, self._budget, self._resolver = (
            process,
            dialer,
            budget,
            resolver,
        )
        self._stopped = asyncio.Event()
        self._problem = ""
        self._renew()

    def status(self) -> UpstreamStatus:
        reason = (
            self._problem
            or self._sidecar.trouble
            or ("" if self._host.has_attached else "it is joining")
        )
        state = "draining" if self._stopped.is_set() else "down" if reason else "up"
        url, _, link = self.listing
        return UpstreamStatus(url=url, engine=link.name, state=state, reason=reason)

    def configure(self, listing: ResolvedUpstream) -> None:
        self.listing = listing
        self._sidecar.configure(listing.settings, listing.link)
        self._host.configure(listing.link)

    async def run(self) -> None:
        said = ""
        while not self._stopped.is_set():
            try:
                if self._problem:
                    self._renew()
                await self._host.run()
            except Exception as problem:
                self._problem = str(problem) or repr(problem)
                if said != (said := self._problem):
                    log.warning("%s is out, and will be tried again: %r", self.listing.url, said)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), _RESTART_SECONDS)

    def stop(self, grace: float | None = None) -> None:
        self._stopped.set()
        self._host.stop(grace)

    def _renew(self) -> None:
        url, settings, link = self.listing
        kind = OutsideSidecar if settings.dialect == OUTSIDE else PatientSidecar
        self._sidecar = kind(url, settings, link, resolver=self._resolver, budget=self._budget)
        self._host = EngineHost(self._sidecar, link, process=self._process, dialer=self._dialer)
        self._problem = ""
