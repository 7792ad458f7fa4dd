"""Which hand-off an engine uses."""

from data_plane.sidecar.dialects.openai import Dialect
from data_plane.sidecar.handoffs.bootstrap import Bootstrap
from data_plane.sidecar.handoffs.fastdeploy import Flat, Nested
from data_plane.sidecar.handoffs.mooncake import Mooncake
from data_plane.sidecar.handoffs.nixl import Nixl
from data_plane.sidecar.handoffs.shared import HandOff
from data_plane.sidecar.handoffs.slots import Slots
from data_plane.sidecar.registration import Registration
from data_plane.transport.failure import StartupError

HAND_OFFS = (HandOff, Nixl, Mooncake, Bootstrap, Slots)


def choose_hand_off(dialect: Dialect, registration: Registration | None) -> HandOff:
    """For a prefill or decode engine."""
    if not dialect.hand_offs:
        raise StartupError(f"{dialect.name} cannot move KV: attach it without --role")
    asked = dialect.upstream.settings.kv_transfer
    name = asked or dialect.hand_offs[0]
    if name not in dialect.hand_offs:
        known = " or ".join(dialect.hand_offs)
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
