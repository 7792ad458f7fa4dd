"""The sidecars that run inside the router. Nothing that their engines do may end its process."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from data_plane.contract.failure import Failure, StartupError
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.engine import Sidecar
from data_plane.sidecar.settings import SidecarSettings
from data_plane.wire.stream import Dialer
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Profile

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


class ListedEngine:
    """Keeps the engine at one URL in the fleet. Bad settings raise StartupError at once."""

    def __init__(
        self,
        url: str,
        settings: SidecarSettings,
        link: LinkSettings,
        process: ProcessSettings,
        dialer: Dialer,
        budget: Budget,
    ) -> None:
        self._url = url
        self._new_host: Callable[[], EngineHost] = lambda: EngineHost(
            PatientSidecar(url, settings, link, budget=budget), link, process=process, dialer=dialer
        )
        self._host = self._new_host()
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        said = ""
        while not self._stopped.is_set():
            try:
                self._host = self._new_host() if said else self._host
                await self._host.run()
            except Exception as problem:
                if said != (said := repr(problem)):
                    log.warning("%s is out, and will be tried again: %r", self._url, str(problem))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), _RESTART_SECONDS)

    def stop(self) -> None:
        self._stopped.set()
        self._host.stop()
