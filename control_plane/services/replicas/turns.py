"""Which replica passes a command on to an engine, so that each engine gets it once.

The replicas stand in a row, with the one that took the call first. Each tells those of its engines
that are attached to no replica before it. Some engines do not say where they are attached, so the
first replica lists those among its own.
"""

from collections.abc import Iterable, Sequence

from xxhash import xxh32_digest

from control_plane.fleet.engine import Engine
from control_plane.plane import ControlPlane
from control_plane.services.handlers import Context
from control_plane.services.replicas.peers import Metadata

_EARLIER, _TOLD = "x-earlier", "x-told-bin"
_HASH_BYTES = 4
# Peers refuse metadata past 8 KiB.
_MOST_TOLD = 1000


def turn_after(plane: ControlPlane, earlier: Sequence[str]) -> Metadata:
    engines = plane.registry.engines.values()
    silent = [each.name for each in engines if plane.processes.replicas_of(each) is None]
    told = b"".join(xxh32_digest(name.encode()) for name in silent[:_MOST_TOLD])
    return (_EARLIER, ",".join(earlier)), (_TOLD, told)


def is_first(context: Context) -> bool:
    return _EARLIER not in dict(context.invocation_metadata() or ())


def left_to_tell(plane: ControlPlane, engines: Iterable[Engine], context: Context) -> list[Engine]:
    metadata = dict(context.invocation_metadata() or ())
    earlier, packed = (
        set(str(metadata.get(_EARLIER, "")).split(",")) - {""},
        metadata.get(_TOLD, b""),
    )
    told = {packed[at : at + _HASH_BYTES] for at in range(0, len(packed), _HASH_BYTES)}
    return [
        engine
        for engine in engines
        if earlier.isdisjoint(plane.processes.replicas_of(engine) or ())
        and xxh32_digest(engine.name.encode()) not in told
    ]
