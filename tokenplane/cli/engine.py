"""`tokenplane engine` and `tokenplane attach`: one engine, joined to the fleet by the SDK."""

from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.engine import Engine
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.settings import SidecarSettings
from data_plane.simulated.settings import SimulatedSettings
from tokenplane.cli.configuration import Configuration
from tokenplane.cli.lifetime import Lifetime
from tokenplane.cli.settings import AttachSettings, EngineSettings


async def engine(config: Configuration, lifetime: Lifetime) -> None:
    if config.get(EngineSettings).simulated:
        from data_plane.simulated.engine import SimulatedEngine

        await _host(SimulatedEngine(config.get(SimulatedSettings)), config, lifetime)
    else:
        await _host(_embedded(config), config, lifetime)


async def attach(config: Configuration, lifetime: Lifetime) -> None:
    from data_plane.sidecar.engine import Sidecar

    url = config.get(AttachSettings).url
    settings, link = config.get(SidecarSettings), config.get(LinkSettings)
    await _host(Sidecar(url, settings, link, budget=lifetime.budget), config, lifetime)


def _embedded(config: Configuration) -> Engine:
    try:
        from data_plane.embedded.engine import EmbeddedEngine
    except ModuleNotFoundError as missing:
        raise StartupError(
            f"the embedded engine needs {missing.name}; install Tokenplane with its extra "
            "(pip install '.[engine]' in the checkout, or 'tokenplane[engine] @ git+URL'), "
            "or give --simulated"
        ) from None
    return EmbeddedEngine(
        config.get(EmbeddedSettings), config.get(LinkSettings), config.get(AccessSettings)
    )


async def _host(engine: Engine, config: Configuration, lifetime: Lifetime) -> None:
    access = config.get(AccessSettings)
    Access(access)  # Names a secret that no header could carry.
    host = EngineHost(engine, config.get(LinkSettings), access, config.get(ProcessSettings))
    running = lifetime.keep(host.run())
    running.add_done_callback(lambda _: lifetime.stop())
    lifetime.started()
    await lifetime.stopping()
    host.stop()
    await running
