"""`tokenplane engine` and `tokenplane attach`: one engine, joined to the fleet by the SDK."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from data_plane.access.keys import Access
from data_plane.contract.failure import StartupError
from data_plane.contract.names import OUTSIDE
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.engine import Engine
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.settings import SidecarSettings
from data_plane.simulated.settings import SimulatedSettings
from tokenplane.app.lifetime import Lifetime
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import AttachSettings, EngineSettings, ReadinessSettings


async def engine(config: Configuration, lifetime: Lifetime) -> None:
    if config.get(EngineSettings).simulated:
        from data_plane.simulated.engine import SimulatedEngine

        await _host(SimulatedEngine(config.get(SimulatedSettings)), config, lifetime)
    else:
        await _host(_embedded(config, lifetime.access), config, lifetime)


async def attach(config: Configuration, lifetime: Lifetime) -> None:
    from data_plane.sidecar.engine import Sidecar
    from data_plane.sidecar.outside import OutsideSidecar
    from data_plane.sidecar.upstream.address import Address
    from data_plane.sidecar.upstream.client import Upstream

    url = config.get(AttachSettings).url
    settings, link = config.get(SidecarSettings), config.get(LinkSettings)
    kind = OutsideSidecar if settings.dialect == OUTSIDE else Sidecar
    sidecar = kind(url, settings, link, budget=lifetime.budget)

    def prepare(new: Configuration, _: set[str]) -> Callable[[], None]:
        Upstream(Address.parse(url), new.get(SidecarSettings))  # It checks the key and the files.
        return partial(sidecar.configure, new.get(SidecarSettings), new.get(LinkSettings))

    lifetime.reloader.subscribe([SidecarSettings, LinkSettings], prepare)
    await _host(sidecar, config, lifetime)


def _embedded(config: Configuration, access: Access) -> Engine:
    try:
        from data_plane.embedded.engine import EmbeddedEngine
    except ModuleNotFoundError as missing:
        raise StartupError(
            f"the embedded engine needs {missing.name}; install Tokenplane with its extra "
            "(pip install '.[engine]' in the checkout, or 'tokenplane[engine] @ git+URL'), "
            "or give --simulated"
        ) from None
    return EmbeddedEngine(config.get(EmbeddedSettings), config.get(LinkSettings), access)


async def _host(engine: Engine, config: Configuration, lifetime: Lifetime) -> None:
    link, process = config.get(LinkSettings), config.get(ProcessSettings)
    host = EngineHost(engine, link, lifetime.access, process, presence=lifetime.presence)
    lifetime.reloader.subscribe(
        [LinkSettings], lambda new, _: partial(host.configure, new.get(LinkSettings))
    )
    if path := config.get(ReadinessSettings).ready_file:
        _keep_ready_file(Path(path), lifetime)
    running = lifetime.keep(host.run())
    running.add_done_callback(lambda _: lifetime.stop())
    lifetime.started()
    await lifetime.stopping()
    host.stop()
    await running


def _keep_ready_file(path: Path, lifetime: Lifetime) -> None:
    def show() -> None:
        with contextlib.suppress(OSError):
            if lifetime.presence.state.replicas:
                path.touch()
            else:
                path.unlink()

    try:
        path.touch()
        path.unlink()
    except OSError as problem:
        raise StartupError(f"cannot write the --ready-file {path}: {problem.strerror}") from None
    lifetime.presence.on_change.append(show)
    lifetime.cleanup.callback(path.unlink, missing_ok=True)
