"""A sidecar inside the router's process. No engine failure may make that process exit."""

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
from data_plane.wire.pipe import PipeOpener
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Profile
from tokenplane.v1.upstream_pb2 import UpstreamStatus

log = logging.getLogger("tokenplane.sidecar")

_RESTART_SECONDS = 5.0


class NonExitingSidecar(Sidecar):
    """On an error that would make `attach` exit, joins without models and reports the error."""

    async def describe(self) -> Profile:
        try:
            return await super().describe()
        except StartupError as problem:
            self._needs_discovery = True
            self._monitor.set_failure(Failure(REASON_ENGINE_FAILED, str(problem)))
            return Profile(name=self._upstream.address.engine_name)


class ManagedSidecar:
    """Runs the sidecar of one upstream, and restarts it after any error.

    The constructor raises StartupError for invalid settings.
    """

    def __init__(
        self,
        upstream: ResolvedUpstream,
        process: ProcessSettings,
        open_stream: PipeOpener,
        budget: Budget,
        resolver: Resolver = resolve,
    ) -> None:
        self.upstream = upstream
        self._process, self._open_stream, self._budget, self._resolver = (
            process,
            open_stream,
            budget,
            resolver,
        )
        self._stopped = asyncio.Event()
        self._problem = ""
        self._create_sidecar()

    def status(self) -> UpstreamStatus:
        reason = (
            self._problem
            or self._sidecar.unavailable_reason
            or ("" if self._host.has_attached else "it is joining")
        )
        state = "draining" if self._stopped.is_set() else "down" if reason else "up"
        url, _, link = self.upstream
        return UpstreamStatus(url=url, engine=link.name, state=state, reason=reason)

    def configure(self, upstream: ResolvedUpstream) -> None:
        self.upstream = upstream
        self._sidecar.configure(upstream.settings, upstream.link)
        self._host.configure(upstream.link)

    async def run(self) -> None:
        logged = ""
        while not self._stopped.is_set():
            try:
                if self._problem:
                    self._create_sidecar()
                await self._host.run()
            except Exception as problem:
                self._problem = str(problem) or repr(problem)
                if logged != (logged := self._problem):
                    log.warning(
                        "the sidecar of %s failed and will be restarted: %r",
                        self.upstream.url,
                        logged,
                    )
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), _RESTART_SECONDS)

    def stop(self, grace: float | None = None) -> None:
        self._stopped.set()
        self._host.stop(grace)

    def _create_sidecar(self) -> None:
        url, settings, link = self.upstream
        kind = OutsideSidecar if settings.dialect == OUTSIDE else NonExitingSidecar
        self._sidecar = kind(url, settings, link, resolver=self._resolver, budget=self._budget)
        self._host = EngineHost(
            self._sidecar, link, process=self._process, open_stream=self._open_stream
        )
        self._problem = ""
