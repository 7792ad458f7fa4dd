"""The requests that are refused because they crash engines. Only their hashes are kept.

A replica tells its entries to the engines, which keep them and tell the other replicas.
"""

from collections.abc import Callable, Iterable

from google.protobuf.message import Message
from xxhash import xxh3_128

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Registry
from control_plane.routing.demand import Demand
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.contract.poison import PoisonTable
from data_plane.runtime.clock import Clock
from tokenplane.v1.engine_pb2 import AttachResponse
from tokenplane.v1.error_pb2 import REASON_POISON
from tokenplane.v1.poison_pb2 import PoisonRequest

# The prompt is hashed as routing reads it, which is the same for typed messages and for JSON. The
# other fields here differ between sendings of one request, and do not change the engine's work.
_LEFT_OUT = frozenset(
    (
        *("messages", "prompts", "inputs", "prompt", "model", "resume", "spelling"),
        *("stream_options", "user", "seed", "headers", "content_type"),
    )
)


def hash_of(demand: Demand) -> str:
    request = demand.request
    # A form has a new one each time that it is sent.
    boundary = request.relay.content_type.partition("boundary=")[2].partition(";")[0].strip('"')
    digest = xxh3_128(repr((demand.public_name, demand.prompt_hash, demand.prompt_tokens)).encode())

    def add(message: Message) -> None:
        for field, value in message.ListFields():
            if field.name == "sampling":
                add(value)
            elif field.name == "body" and boundary:
                digest.update(value.replace(boundary.encode(), b""))
            elif field.name not in _LEFT_OUT:
                digest.update(b"\0%d\0" % field.number)
                digest.update(value if isinstance(value, bytes) else str(value).encode())

    add(getattr(request, request.WhichOneof("body") or ""))
    return digest.hexdigest()


class Poison:
    """`on_new` is told of new entries."""

    def __init__(
        self,
        registry: Registry,
        clock: Clock,
        settings: Callable[[], ControlSettings],
        on_new: Callable[[list[PoisonRequest]], None],
    ) -> None:
        self._registry, self._settings, self._on_new = registry, settings, on_new
        self._table = PoisonTable(clock.now)
        #: False while no request needs to be hashed.
        self.has_entries = False

    def listed(self) -> list[PoisonRequest]:
        listed = [entry for entry in self._table.entries() if self._is_in_force(entry)]
        self.has_entries = bool(listed)
        return listed

    def refusal(self, hash: str) -> Failure | None:
        if (entry := self._table.get(hash)) is None or not self._is_in_force(entry):
            return None
        return Failure(
            REASON_POISON,
            f"this request has crashed {len(entry.engines)} engines, and is not run again; "
            f"change it, or have an operator run `tokenplane poison clear {hash}`",
        )

    def add(self, hash: str, model: str, engines: Iterable[str]) -> None:
        self._announce([PoisonRequest(hash=hash, model=model, engines=engines)])

    def clear(self, hashes: Iterable[str]) -> None:
        self._announce([PoisonRequest(hash=hash, cleared=True) for hash in hashes])

    def take(self, entries: Iterable[PoisonRequest]) -> None:
        """From an engine. Others may not have heard of them."""
        if news := self._table.merge(entries):
            self._spread(news)

    def engine_joined(self, engine: Engine) -> None:
        if entries := self._table.entries():
            engine.link.outbox.control(AttachResponse(poison=entries))

    def _announce(self, entries: list[PoisonRequest]) -> None:
        for entry in entries:
            if (known := self._table.get(entry.hash)) is not None:
                entry.version = min(known.version + 1, 2**32 - 1)
        self._spread(self._table.merge(entries))

    def _spread(self, news: list[PoisonRequest]) -> None:
        for engine in self._registry.engines.values():
            engine.link.outbox.control(AttachResponse(poison=news))
        if self.listed():
            self._on_new([entry for entry in news if self._is_in_force(entry)])

    def _is_in_force(self, entry: PoisonRequest) -> bool:
        return not entry.cleared and entry.age.ToNanoseconds() / 1e9 < self._settings().poison_time
