"""The one bound on the memory that requests take in a process.

Each part of the process charges what it keeps of a request, and gets a refusal if that does not
fit. No owner can take it all: what an owner holds already may be at most four times what would be
left, so about a fifth stays free for the others. Large requests are an owner apart from small ones.

The bytes that wait for a client who does not read cannot be refused. When they crowd out requests,
the clients that have been behind for longest are cut off.
"""

import logging
import time
from collections.abc import Callable, Hashable

from data_plane.contract.failure import Failure
from data_plane.runtime.settings import ProcessSettings
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT, REASON_TOO_LARGE

log = logging.getLogger("tokenplane.process")

#: What the hops behind a client hold for it, once it has stopped reading.
UNDER_WAY_BYTES = 512 << 10
_DEFAULT_BYTES, _DEFAULT_BODIES = 256 << 20, 4
_HELD_PER_FREE = 4
_LARGE_CHARGE = 4 << 20
# Clients are cut off while the budget is this full, and their bytes are this much of it.
_TIGHT, _UNSENT_SHARE = 0.75, 0.25
_WARNING_SECONDS = 10.0


class Budget:
    def __init__(self, settings: ProcessSettings) -> None:
        default = max(_DEFAULT_BYTES, _DEFAULT_BODIES * settings.max_body_bytes)
        self.limit = settings.max_buffered_bytes or default
        self.used = 0
        self._held: dict[Hashable, int] = {}
        #: For each client that is behind, the longest first: its bytes, and how to cut it off.
        self._unsent: dict[Hashable, tuple[int, Callable[[], object]]] = {}
        self._warned_at = -_WARNING_SECONDS

    def held_by(self, owner: Hashable) -> int:
        return self._held.get(owner, 0)

    def add(self, owner: Hashable, size: int) -> None:
        """Count without asking. A negative size gives bytes back."""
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

    def set_unsent(self, client: Hashable, size: int, cut_off: Callable[[], object]) -> None:
        self.add(Budget, size - self._unsent.get(client, (0,))[0])
        self._unsent[client] = size, cut_off
        while (
            self.used > _TIGHT * self.limit
            and self.held_by(Budget) > _UNSENT_SHARE * self.limit
            and len(self._unsent) > 1
        ):
            _, cut_off = self._unsent[longest := next(iter(self._unsent))]
            self.clear_unsent(longest)
            cut_off()

    def clear_unsent(self, client: Hashable) -> None:
        if client in self._unsent:
            self.add(Budget, -self._unsent.pop(client)[0])


class Charge:
    """What one request has of a budget. `owner` stands for its caller and class."""

    __slots__ = ("_budget", "_owner", "size")

    def __init__(self, budget: Budget, owner: Hashable) -> None:
        self._budget, self._owner, self.size = budget, owner, 0

    def resize(self, size: int) -> None:
        """Raises Failure if it is to grow, and that does not fit. 0 gives all back."""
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
