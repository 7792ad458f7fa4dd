"""Decides which replica forwards an admin command to an engine, so that each engine gets it once.

The coordinating replica orders the replicas, itself first, and sends each the ids of those before
it. A replica forwards the command to its engines that are attached to no earlier replica.

Third-party engines may not report which replicas they are attached to. The coordinator forwards
the command to such engines of its own, and sends hashes of their names for the others to skip.
"""

from collections.abc import Iterable, Sequence

from xxhash import xxh32_digest

from control_plane.fleet.engine import Engine
from control_plane.plane import ControlPlane
from control_plane.services.handlers import Context
from control_plane.services.replicas.peers import Metadata

_EARLIER, _SKIP = "x-earlier", "x-skip-bin"
_HASH_BYTES = 4
# gRPC refuses metadata over 8 KiB.
_MAX_SKIPPED = 1000


def delivery_metadata(plane: ControlPlane, earlier: Sequence[str]) -> Metadata:
    """The coordinator's metadata for the replica that comes after the ids in `earlier`."""
    engines = plane.registry.engines.values()
    unreported = [each.name for each in engines if plane.processes.replicas_of(each) is None]
    hashes = b"".join(xxh32_digest(name.encode()) for name in unreported[:_MAX_SKIPPED])
    return (_EARLIER, ",".join(earlier)), (_SKIP, hashes)


def is_coordinator(context: Context) -> bool:
    return _EARLIER not in dict(context.invocation_metadata() or ())


def assigned_engines(
    plane: ControlPlane, engines: Iterable[Engine], context: Context
) -> list[Engine]:
    """The subset of `engines` to which this replica must forward the command."""
    metadata = dict(context.invocation_metadata() or ())
    earlier = set(str(metadata.get(_EARLIER, "")).split(",")) - {""}
    packed = metadata.get(_SKIP, b"")
    skipped = {packed[at : at + _HASH_BYTES] for at in range(0, len(packed), _HASH_BYTES)}
    return [
        engine
        for engine in engines
        if earlier.isdisjoint(plane.processes.replicas_of(engine) or ())
        and xxh32_digest(engine.name.encode()) not in skipped
    ]
