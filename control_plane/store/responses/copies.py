"""One replica's stored responses: those in the store, and its copies in memory.

A response that the store does not accept is pending. It is served from memory, and written when the
store recovers. With a shared store, the replica also keeps a copy of every response that it wrote,
to serve during an outage. Such a copy is valid only for COPY_SECONDS after the store last answered,
because soon after that the other replicas stop waiting for this one to confirm a deletion.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping

import msgspec

from control_plane.settings import ControlSettings
from control_plane.store.backends import backend
from control_plane.store.backends.memory import MemoryBackend
from control_plane.store.responses.retention import BoundedChains
from control_plane.store.responses.tombstones import Name, Tombstones
from control_plane.store.store import Store
from data_plane.contract.failure import Failure
from data_plane.runtime.background import keep_running
from data_plane.runtime.clock import Clock
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE, REASON_UNAVAILABLE
from tokenplane.v1.response_pb2 import StoredResponse

#: Must be less than the time for which a silent replica stays known to the others.
COPY_SECONDS = 45.0
# The longest that a client's request waits for the store.
_WAIT_SECONDS = 3.0
_MAX_PENDING = 100_000
_BATCH = 100


class ResponseCopies:
    def __init__(self, store: Store, clock: Clock, settings: Callable[[], ControlSettings]) -> None:
        def max_age() -> float:
            return settings().store_max_age

        self.is_shared, self._max_age = store.is_shared, max_age
        self.tombstones = Tombstones(clock, max_age)
        self.memory = BoundedChains(
            Store(MemoryBackend()), max_age, lambda: settings().store_memory_mb, "--store-memory-mb"
        )
        self.stored = (
            BoundedChains(store, max_age, lambda: settings().store_max_mb, "--store-max-mb")
            if store.is_durable
            else None
        )
        #: The tombstones of responses of which another replica's database may still have a copy.
        self._saved_tombstones = store.table("response_deletions")
        self.on_tombstones_loaded: Callable[[], None] = lambda: None
        self._pending: dict[Name, None] = {}
        self._unwritten_tombstones: set[Name] = set()
        self._has_reconnected = False
        self._answered_at = time.monotonic()
        store.on_connect(self._on_connect)

    async def put(self, owner: str, response: StoredResponse) -> None:
        """Raises Failure unless the store has it. It may be served from memory even then."""
        name, now = (owner, response.id), time.time()
        if self.stored is None:
            await self._keep(name, response, now)
        elif name not in self.tombstones:
            try:
                async with _bounded_wait():
                    await self.stored.put(owner, response, now)
            except Failure as failure:
                if failure.reason != REASON_TOO_LARGE:
                    await self._keep(name, response, now)
                    self._pending[name] = None
                    if len(self._pending) > _MAX_PENDING:
                        del self._pending[next(iter(self._pending))]
                raise
            if self.is_shared:
                with contextlib.suppress(Failure):
                    await self._keep(name, response, now)

    async def get(self, name: Name) -> StoredResponse | None:
        """Raises Failure if only the store could have it, and cannot be read."""
        found, problem = None, None
        if self.stored and name not in self._pending:
            try:
                async with _bounded_wait():
                    found = await self.stored.get(name)
            except Failure as failure:
                problem = failure
        if found and not found[0].id:
            await self.memory.remove([name])
            return None
        if not found and (name in self._pending or not self._are_copies_stale()):
            found = await self.memory.get(name)
        if name in self.tombstones:
            return None
        if problem and not found:
            raise problem
        return found[0] if found else None

    async def forget(self, names: Mapping[Name, float], *, only_if_stored: bool) -> list[Name]:
        """Delete the copies that only this replica has, and return which there were.

        `names` gives each response's `copied_at`. Raises Failure if a copy may remain.
        """
        found = await self.memory.copies(list(names))
        if not only_if_stored:
            self.add_tombstones({name: names[name] for name in names if name not in found})
        self.add_tombstones(found)
        await self.memory.remove(list(found))
        if self.stored and not self.is_shared:
            async with self._deleting(found):
                found |= await self.stored.copies(list(names))
                self.add_tombstones(found)
                self._unwritten_tombstones.update(found)
                await self._write_tombstones(self._unwritten_tombstones.intersection(names))
        return list(found)

    async def delete_shared(self, name: Name) -> bool:
        """Return whether the shared store had the response. Raises Failure if it may still."""
        assert self.stored
        found: dict[Name, float] = {}
        async with self._deleting(found):
            found |= await self.stored.copies([name])
            self.add_tombstones(found)
            if name in self.tombstones:
                await self._write_tombstones([name])
        return bool(found)

    def add_tombstones(self, copied_at: Mapping[Name, float]) -> None:
        for name, moment in copied_at.items():
            if self.stored and name not in self.tombstones:
                self._unwritten_tombstones.add(name)
            self.tombstones.add(name, moment)

    async def run(self) -> None:
        """Apply the retention limits and write what is pending, until cancelled."""
        work = [self.stored.run, self._synchronize] if self.stored else []
        await keep_running(self.memory.run, *work)

    async def close(self) -> None:
        """Make a last attempt to write what is pending."""
        with contextlib.suppress(Failure):
            async with _bounded_wait():
                await self._flush()

    async def _flush(self) -> None:
        """Write the pending tombstones and responses. Raises Failure."""
        if not self.stored:
            return
        while names := list(itertools.islice(self._unwritten_tombstones, _BATCH)):
            await self._write_tombstones(names)
        while name := next(iter(self._pending), None):
            # Move it to the end first, so that one that does not fit holds up no other.
            self._pending[name] = self._pending.pop(name)
            if copy := await self.memory.get(name):
                await self.stored.put(name[0], *copy)
            self._pending.pop(name, None)
            if not self.is_shared:
                await self.memory.remove([name])
            await asyncio.sleep(0)

    async def _synchronize(self) -> None:
        while True:
            if self._are_copies_stale():
                await self.memory.keep_only(self._pending)
                self._answered_at = time.monotonic()
            with contextlib.suppress(Failure):  # The store has reported it.
                if self.is_shared:
                    await self._saved_tombstones.get("")
                    self._answered_at = time.monotonic()
                elif self._has_reconnected:
                    async for key, copied_at in self._saved_tombstones.items():
                        self.tombstones.add(msgspec.json.decode(key, type=Name), float(copied_at))
                    self._has_reconnected = False
                    self.on_tombstones_loaded()
                await self._flush()
            await asyncio.sleep(backend.TICK_SECONDS)

    def _on_connect(self) -> None:
        """The store may have come back from an older snapshot."""
        self._has_reconnected = True
        self._unwritten_tombstones.update(self.tombstones)

    def _are_copies_stale(self) -> bool:
        return self.is_shared and time.monotonic() - self._answered_at > COPY_SECONDS

    async def _keep(self, name: Name, response: StoredResponse, stored_at: float) -> None:
        if name not in self.tombstones:
            await self.memory.put(name[0], response, stored_at)

    async def _write_tombstones(self, names: Iterable[Name]) -> None:
        assert self.stored
        await self.stored.remove(names := list(names), leave_tombstones=True)
        copied = {
            msgspec.json.encode(name).decode(): b"%f" % deletion.copied_at
            for name in names
            if (deletion := self.tombstones.get(name)) and deletion.copied_at
        }
        if copied and not self.is_shared:
            await self._saved_tombstones.put(copied, ttl=self._max_age())
        self._unwritten_tombstones.difference_update(names)

    @contextlib.asynccontextmanager
    async def _deleting(self, found: Iterable[Name]) -> AsyncIterator[None]:
        try:
            async with _bounded_wait():
                yield
        except Failure as failure:
            for name in found:
                self.tombstones.add(name, 0).is_unconfirmed = True
            message = f"the store did not delete it: {failure.message}"
            raise Failure(REASON_UNAVAILABLE, message) from None


@contextlib.asynccontextmanager
async def _bounded_wait() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_WAIT_SECONDS):
            yield
    except TimeoutError:
        raise Failure(REASON_UNAVAILABLE, "the store did not answer in time") from None
