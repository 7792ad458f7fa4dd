"""The list of poison requests: those that are refused because they crash engines.

Only their fingerprints are kept. A replica sends its entries to the engines, which store them and
pass them on to the other replicas.
"""

from collections.abc import Callable, Iterable

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Registry
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.contract.poison import PoisonTable
from data_plane.runtime.clock import Clock
from tokenplane.v1.engine_pb2 import AttachResponse
from tokenplane.v1.error_pb2 import REASON_POISON
from tokenplane.v1.poison_pb2 import PoisonRequest


class PoisonList:
    """`on_new` is called with the entries that have come into force, from any replica."""

    def __init__(
        self,
        registry: Registry,
        clock: Clock,
        settings: Callable[[], ControlSettings],
        on_new: Callable[[list[PoisonRequest]], None],
    ) -> None:
        self._registry, self._settings, self._on_new = registry, settings, on_new
        self._table = PoisonTable(clock.now)
        #: While this is False, no request needs to be fingerprinted.
        self.has_entries = False

    def listed(self) -> list[PoisonRequest]:
        listed = [entry for entry in self._table.entries() if self._is_in_force(entry)]
        self.has_entries = bool(listed)
        return listed

    def refusal(self, fingerprint: str) -> Failure | None:
        if (entry := self._table.get(fingerprint)) is None or not self._is_in_force(entry):
            return None
        return Failure(
            REASON_POISON,
            f"this request has crashed {len(entry.engines)} engines, and is not run again; "
            f"change it, or have an operator run `tokenplane poison clear {fingerprint}`",
        )

    def add(self, fingerprint: str, model: str, engines: Iterable[str]) -> None:
        self._publish([PoisonRequest(hash=fingerprint, model=model, engines=engines)])

    def clear(self, fingerprints: Iterable[str]) -> None:
        self._publish([PoisonRequest(hash=each, cleared=True) for each in fingerprints])

    def merge(self, entries: Iterable[PoisonRequest]) -> None:
        """Adopt the entries that an engine reports, and forward the new ones to all engines."""
        if new := self._table.merge(entries):
            self._broadcast(new)

    def engine_joined(self, engine: Engine) -> None:
        if entries := self._table.entries():
            engine.link.outbox.control(AttachResponse(poison=entries))

    def _publish(self, entries: list[PoisonRequest]) -> None:
        for entry in entries:
            if (known := self._table.get(entry.hash)) is not None:
                entry.version = min(known.version + 1, 2**32 - 1)
        self._broadcast(self._table.merge(entries))

    def _broadcast(self, new: list[PoisonRequest]) -> None:
        for engine in self._registry.engines.values():
            engine.link.outbox.control(AttachResponse(poison=new))
        if self.listed():
            self._on_new([entry for entry in new if self._is_in_force(entry)])

    def _is_in_force(self, entry: PoisonRequest) -> bool:
        return not entry.cleared and entry.age.ToNanoseconds() / 1e9 < self._settings().poison_time
