"""The store: ordered tables from text keys to bytes, and channels between replicas.

    keys = store.table("keys")
    await keys.put({"alice": record})
    async for name, record in keys.items():
        ...

A write that returns is stored. Any operation may raise Failure (REASON_UNAVAILABLE) with the cause.
A write that raised, or was cancelled, may still have been stored, but never in part.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

from control_plane.store.backends.backend import Backend, Commit, Range, Value

PAGE = 1000
# Sorts after every character that a key may contain.
_LAST = "\U0010ffff"


class Table:
    def __init__(self, backend: Backend, name: str, is_private: bool) -> None:
        self._backend, self._name, self._is_private = backend, name, is_private

    async def get(self, key: str) -> bytes | None:
        return (await self._backend.read(self._name, [key]))[0]

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for start in range(0, len(keys), PAGE):
            values += await self._backend.read(self._name, keys[start : start + PAGE])
        return values

    async def put(
        self,
        changes: Mapping[str, bytes | None],
        *,
        ttl: float | None = None,
        expected: Mapping[str, bytes | None] | None = None,
    ) -> bool:
        """Write all of `changes` atomically. None deletes a key; others expire in `ttl` seconds.

        With `expected` this is a compare-and-set: unless each of those keys has that value (None
        for absent), it writes nothing and returns False.
        """
        values = {
            key: None if data is None else Value(data, ttl, self._is_private)
            for key, data in changes.items()
        }
        return await self.commit(values, expected or {})

    async def commit(
        self, changes: Mapping[str, Value | int | None], expected: Mapping[str, bytes | None]
    ) -> bool:
        """The general form of `put`, with counters and an expiry for each value. See `Commit`."""
        return await self._backend.commit(Commit(self._name, changes, expected))

    async def delete(self, keys: Iterable[str]) -> None:
        await self.put(dict.fromkeys(keys))

    async def delete_prefix(self, prefix: str) -> None:
        """Delete in small steps, so that other writes are not delayed. This is not atomic."""
        while keys := await self.keys(prefix, limit=16):
            await self.delete(keys)

    async def keys(
        self, prefix: str = "", *, after: str = "", limit: int = PAGE, reverse: bool = False
    ) -> list[str]:
        """One page of the keys with `prefix`, in order. `after` is the previous page's last key."""
        start, stop = prefix, prefix + _LAST
        if after:
            start, stop = (start, min(stop, after)) if reverse else (max(start, after + "\0"), stop)
        return await self._backend.keys(Range(self._name, start, stop, limit, reverse))

    async def items(
        self, prefix: str = "", *, after: str = "", page: int = PAGE, reverse: bool = False
    ) -> AsyncIterator[tuple[str, bytes]]:
        """The keys with `prefix` and their values, in order, read `page` at a time."""
        while keys := await self.keys(prefix, after=after, limit=page, reverse=reverse):
            for key, value in zip(keys, await self.get_many(keys), strict=True):
                if value is not None:
                    yield key, value
            if len(keys) < page:
                return
            after = keys[-1]

    def watch(self, listener: Callable[[Sequence[str]], None]) -> None:
        """Call `listener` with the keys of each write by a replica that watches this table.

        That includes this replica. Expiry is not reported, nor is a write made while this replica
        was disconnected: see `Store.on_connect`.
        """
        self._backend.watchers[self._name].append(listener)


class Store:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def is_shared(self) -> bool:
        """Whether other replicas can use the same tables and channels."""
        return self.backend.kind == "valkey"

    @property
    def location(self) -> str:
        """SQLite's file, or Valkey's URL without its password. It is known once `open` returns."""
        return self.backend.location

    @property
    def is_durable(self) -> bool:
        return self.backend.kind != "memory"

    @property
    def error(self) -> str:
        """What currently fails and why, or "" while everything works."""
        activities = {cause: name for name, cause in reversed(self.backend.problems.items())}
        return "; ".join(f"it cannot {name}: {cause}" for cause, name in activities.items())

    async def open(self) -> None:
        """Wait for the first attempt to connect. A failure is reported in `error`, not raised."""
        await self.backend.open()

    async def close(self) -> None:
        await self.backend.close()

    def table(self, name: str, *, is_private: bool = False) -> Table:
        """`name` consists of lower-case letters and underscores.

        Set `is_private` for prompts and answers, so that deleting them leaves no trace in SQLite's
        file. That takes about 700 more bytes per value.
        """
        return Table(self.backend, name, is_private)

    def on_connect(self, listener: Callable[[], None]) -> None:
        """Call `listener` when the store has opened, and again after each reconnection.

        Messages and changes may have been missed by then, and the data may be older or gone.
        """
        self.backend.connect_listeners.append(listener)

    def subscribe(self, channel: str, listener: Callable[[bytes], None]) -> None:
        """Call `listener` with each message on `channel`, including this replica's own."""
        self.backend.subscribers[channel].append(listener)

    async def publish(self, channel: str, message: bytes) -> None:
        """Send `message` to the replicas that are connected now. It is not stored."""
        await self.backend.publish(channel, message)
