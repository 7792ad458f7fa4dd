"""`SpareCapacity`: the fleet's capacity for background work, kept current from events."""

import math

from control_plane.admission.facts import Operation
from control_plane.fleet.engine import Engine
from control_plane.routing.background.lease import BackgroundLease
from control_plane.routing.background.spare import Spare
from control_plane.routing.bitset import TargetSet
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease
from control_plane.routing.target import Target
from control_plane.routing.targets import Targets
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_BUSY
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_PREFILL, Role


class SpareCapacity:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._spares: dict[Target, Spare] = {}
        #: The targets on which no background attempt may start now.
        self.closed: TargetSet = 0
        #: The number of this replica's background leases, including the pinned ones.
        self.leases = 0
        #: The round-robin positions of background work, which must not move the interactive ones.
        self.last_picks: dict[tuple[str, Role.ValueType], int] = {}

    def of(self, target: Target) -> Spare:
        if (spare := self._spares.get(target)) is None:
            spare = self._spares[target] = Spare(target)
        return spare

    def occupied(self) -> list[Spare]:
        return [spare for spare in self._spares.values() if spare.leases]

    def attempts_on(self, target: Target) -> int:
        return len(spare.leases) if (spare := self._spares.get(target)) else 0

    def slots(self, engine: Engine) -> int:
        """How many attempts the engine runs at once, or 0 if that is not known."""
        spares = map(self._spares.get, self._targets.by_engine.get(engine, ()))
        learned = sum(each.slots.count if each else math.inf for each in spares)
        return engine.capacity or (0 if learned == math.inf else int(learned))

    def advance(self, now: float) -> None:
        """Apply the passage of time to every target."""
        self._spares = {key: x for key, x in self._spares.items() if key.attached or x.leases}
        self.closed = 0
        for target in self._targets.by_number.values():
            self.of(target).advance(now)
            self.refresh(target, now)

    def refresh(self, target: Target, now: float) -> None:
        if target.attached:
            is_open = self.of(target).is_open(now)
            self.closed = self.closed & ~target.bit if is_open else self.closed | target.bit

    # Background attempts

    def lease(self, target: Target, demand: Demand, role: Role.ValueType, now: float) -> Lease:
        lease = BackgroundLease(target, demand, role, now)
        self.leases += 1
        self.last_picks[demand.pool.name, role] = target.number
        self.of(target).add(lease, now)
        return lease

    def pin(self, lease: BackgroundLease, now: float) -> None:
        """Count an attempt that cannot be preempted as ordinary load."""
        self.of(lease.target).remove(lease, now)
        lease.pin()
        self._targets.refresh(lease.target, now)

    # Attempts of either class. They are reported only while there is background work.

    def prefilled(self, lease: Lease, now: float) -> None:
        if isinstance(lease, BackgroundLease):
            self.of(lease.target).started(lease, now)
        else:
            self.of(lease.target).interactive_started(lease, now)
        self.refresh(lease.target, now)

    def released(self, lease: Lease, outcome: Usage | Failure, now: float) -> None:
        """Call it after the lease has ended."""
        spare = self.of(lease.target)
        if isinstance(outcome, Usage) and _ends_with_prefill(lease):
            self.prefilled(lease, now)
        if isinstance(lease, BackgroundLease):
            self.leases -= 1
            if not lease.is_pinned:
                spare.remove(lease, now)
            if isinstance(outcome, Failure) and outcome.reason == REASON_BUSY:
                spare.answered_busy(outcome.retry_after, now)
        else:
            spare.interactive_ended(now)
        self.refresh(lease.target, now)

    def load_changed(self, engine: Engine, now: float) -> None:
        loads = engine.load.ranks or [engine.load]
        for target, load in zip(self._targets.by_engine.get(engine, ()), loads, strict=False):
            self.of(target).note_load(load, now)


def _ends_with_prefill(lease: Lease) -> bool:
    return lease.role == ROLE_PREFILL or lease.demand.facts.operation is Operation.EMBED
