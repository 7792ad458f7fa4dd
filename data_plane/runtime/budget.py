"""The memory budget for all requests in a process.

Each component charges the budget for the request data that it retains, and the request is rejected
if the charge does not fit. For fairness, an owner's charge may grow only while its current usage is
at most four times what would stay free. That keeps about a fifth of the budget for other owners. An
owner's large requests are accounted separately from its small ones.

Output buffered for a slow client cannot be rejected. When it crowds out requests, the clients that
have lagged the longest are disconnected.
"""

import logging
import time
from collections.abc import Callable, Hashable

from data_plane.contract.failure import Failure
from data_plane.runtime.settings import ProcessSettings
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT, REASON_TOO_LARGE

log = logging.getLogger("tokenplane.process")

# The output still in flight in the upstream hops when a client stops reading.
IN_FLIGHT_BYTES = 512 << 10
_DEFAULT_BYTES, _DEFAULT_BODIES = 256 << 20, 4
_HELD_PER_FREE = 4
_LARGE_CHARGE = 4 << 20
# Slow clients are disconnected while both the total usage and their share exceed these fractions.
_PRESSURE_THRESHOLD, _UNSENT_SHARE = 0.75, 0.25
_WARNING_SECONDS = 10.0


class Budget:
    def __init__(self, settings: ProcessSettings) -> None:
        default = max(_DEFAULT_BYTES, _DEFAULT_BODIES * settings.max_body_bytes)
        self.limit = settings.max_buffered_bytes or default
        self.used = 0
        self._held: dict[Hashable, int] = {}
        # Per slow client, oldest first: its unsent bytes and a callback that disconnects it.
        self._unsent: dict[Hashable, tuple[int, Callable[[], object]]] = {}
        self._warned_at = -_WARNING_SECONDS

    def held_by(self, owner: Hashable) -> int:
        return self._held.get(owner, 0)

    def add(self, owner: Hashable, size: int) -> None:
        """Adjust an owner's usage without checking the limit. A negative size releases memory."""
        self.used += size
        if held := self._held.get(owner, 0) + size:
            self._held[owner] = held
        else:
            self._held.pop(owner, None)

    def too_large(self, size: int) -> Failure:
        why = f"the request would take {size:,} bytes of memory, and all together may take"
        return Failure(REASON_TOO_LARGE, f"{why} {self.limit:,} (--max-buffered-bytes)")

    def spent(self) -> Failure:
        why = f"requests take {self.used:,} of {self.limit:,} bytes (--max-buffered-bytes)"
        if (now := time.monotonic()) - self._warned_at > _WARNING_SECONDS:
            self._warned_at = now
            log.warning("requests are refused for lack of memory: %s", why)
        return Failure(REASON_OVER_LIMIT, f"no memory is left for this request: {why}")

    def set_unsent(self, client: Hashable, size: int, disconnect: Callable[[], object]) -> None:
        self.add(Budget, size - self._unsent.get(client, (0,))[0])
        self._unsent[client] = size, disconnect
        while (
            self.used > _PRESSURE_THRESHOLD * self.limit
            and self.held_by(Budget) > _UNSENT_SHARE * self.limit
            and len(self._unsent) > 1
        ):
            _, disconnect = self._unsent[oldest := next(iter(self._unsent))]
            self.clear_unsent(oldest)
            disconnect()

    def clear_unsent(self, client: Hashable) -> None:
        if client in self._unsent:
            self.add(Budget, -self._unsent.pop(client)[0])


class Charge:
    """One request's share of the budget. `owner` identifies its caller and priority class."""

    __slots__ = ("_budget", "_owner", "size")

    def __init__(self, budget: Budget, owner: Hashable) -> None:
        self._budget, self._owner, self.size = budget, owner, 0

    def resize(self, size: int) -> None:
        """Set the charge; 0 releases it. Raises Failure if an increase does not fit."""
        budget, before = self._budget, self.size
        was, owner = self._owner_at(before), self._owner_at(size)
        if size > before:
            if size > budget.limit:
                raise budget.too_large(size)
            left = budget.limit - budget.used - size + before
            if budget.held_by(owner) - before * (was == owner) > _HELD_PER_FREE * left:
                raise budget.spent()
        if was != owner:
            budget.add(was, -before)
            before = 0
        budget.add(owner, size - before)
        self.size = size

    def _owner_at(self, size: int) -> Hashable:
        return (self._owner, "large") if size >= _LARGE_CHARGE else self._owner
