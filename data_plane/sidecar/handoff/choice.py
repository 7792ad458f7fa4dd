"""Which KV connector an engine uses."""

from data_plane.contract.failure import StartupError
from data_plane.sidecar.dialects.openai import Dialect
from data_plane.sidecar.handoff.bootstrap import Bootstrap
from data_plane.sidecar.handoff.fastdeploy import Flat, Nested
from data_plane.sidecar.handoff.mooncake import Mooncake
from data_plane.sidecar.handoff.nixl import Nixl
from data_plane.sidecar.handoff.shared import KvConnector
from data_plane.sidecar.handoff.slots import Slots
from data_plane.sidecar.registration import Registration

HAND_OFFS = (KvConnector, Nixl, Mooncake, Bootstrap, Slots)


def choose_connector(dialect: Dialect, registration: Registration | None) -> KvConnector:
    """For a prefill or decode engine."""
    if not dialect.connectors:
        raise StartupError(f"{dialect.name} cannot move KV: attach it without --role")
    asked = dialect.upstream.settings.kv_transfer
    name = asked or dialect.connectors[0]
    if name not in dialect.connectors:
        known = " or ".join(dialect.connectors)
        raise StartupError(f"{dialect.name} does not move KV by {name}: use --kv-transfer {known}")
    if name not in (Flat.name, Nested.name):
        return next(each for each in HAND_OFFS if each.name == name)(dialect)
    if registration is None:
        raise StartupError(
            "a FastDeploy prefill or decode engine tells its KV ports only to /register: "
            "start it with --router, and `tokenplane serve` with --allow-register"
        )
    nested = asked == Nested.name if asked else registration.tp_size is None
    return Nested(dialect, registration) if nested else Flat(dialect, registration)
