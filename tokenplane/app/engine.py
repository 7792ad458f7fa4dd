"""`tokenplane engine` and `tokenplane attach`: run one engine and attach it to the fleet."""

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
from data_plane.wire.presence import Presence
from tokenplane.app.lifetime import Lifetime
from tokenplane.app.parent_pipe import Parent
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import AttachSettings, EngineSettings, ReadinessSettings


async def engine(config: Configuration, lifetime: Lifetime) -> None:
    if config.get(EngineSettings).simulated:
        from data_plane.simulated.engine import SimulatedEngine

        await _run(SimulatedEngine(config.get(SimulatedSettings)), config, lifetime)
    else:
        await _run(_embedded_engine(config, lifetime.access), config, lifetime)


async def attach(config: Configuration, lifetime: Lifetime) -> None:
    from data_plane.sidecar.engine import Sidecar
    from data_plane.sidecar.outside import OutsideSidecar
    from data_plane.sidecar.upstream.address import Address
    from data_plane.sidecar.upstream.client import Upstream

    url = config.get(AttachSettings).url
    settings, link = config.get(SidecarSettings), config.get(LinkSettings)
    sidecar_class = OutsideSidecar if settings.dialect == OUTSIDE else Sidecar
    sidecar = sidecar_class(url, settings, link, budget=lifetime.budget)

    def prepare(new: Configuration, _: set[str]) -> Callable[[], None]:
        # Constructing the client validates the API key and the certificate files.
        Upstream(Address.parse(url), new.get(SidecarSettings))
        return partial(sidecar.configure, new.get(SidecarSettings), new.get(LinkSettings))

    lifetime.reloader.subscribe([SidecarSettings, LinkSettings], prepare)
    await _run(sidecar, config, lifetime)


def _embedded_engine(config: Configuration, access: Access) -> Engine:
    try:
        from data_plane.embedded.engine import EmbeddedEngine
    except ModuleNotFoundError as missing:
        raise StartupError(
            f"the embedded engine needs {missing.name}; install Tokenplane with its extra "
            "(pip install '.[engine]' in the checkout, or 'tokenplane[engine] @ git+URL'), "
            "or use --simulated"
        ) from None
    return EmbeddedEngine(config.get(EmbeddedSettings), config.get(LinkSettings), access)


async def _run(engine: Engine, config: Configuration, lifetime: Lifetime) -> None:
    link, process = config.get(LinkSettings), config.get(ProcessSettings)
    host = EngineHost(engine, link, lifetime.access, process, presence=lifetime.presence)
    lifetime.reloader.subscribe(
        [LinkSettings], lambda new, _: partial(host.configure, new.get(LinkSettings))
    )
    if path := config.get(ReadinessSettings).ready_file:
        _maintain_ready_file(Path(path), lifetime)
    if parent := lifetime.parent:
        _report_when_attached(parent, lifetime.presence)
    running = lifetime.spawn(host.run())
    running.add_done_callback(lambda _: lifetime.stop())
    lifetime.started()
    await lifetime.wait_for_stop()
    host.stop()
    await running


def _report_when_attached(parent: Parent, presence: Presence) -> None:
    def report() -> None:
        if presence.state.replicas:
            parent.report_ready()

    presence.on_change.append(report)


def _maintain_ready_file(path: Path, lifetime: Lifetime) -> None:
    """Make the file exist exactly while the engine is attached to at least one replica."""

    def update() -> None:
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
    lifetime.presence.on_change.append(update)
    lifetime.cleanup.callback(path.unlink, missing_ok=True)
