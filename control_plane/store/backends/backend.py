"""The operations that a database implements to hold the store. Other code uses `Store`."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE

#: How often a backend removes expired values and checks whether a failure has ended.
TICK_SECONDS = 0.5

log = logging.getLogger("tokenplane.store")


class Value(NamedTuple):
    data: bytes
    #: The seconds until the value expires, or None to keep it.
    ttl: float | None = None
    #: Whether it holds users' content, of which no trace may remain after deletion or expiry.
    is_private: bool = False


class Commit(NamedTuple):
    """One atomic write to a table."""

    table: str
    #: None deletes a key. An int is added to a decimal counter, which is absent while not positive.
    changes: Mapping[str, Value | int | None]
    #: The values that these keys must have, or else nothing is written. None means absent.
    expected: Mapping[str, bytes | None]


class Range(NamedTuple):
    """Up to `limit` keys with `start <= key < stop`, in code point order or its reverse."""

    table: str
    start: str
    stop: str
    limit: int
    reverse: bool


class Backend(ABC):
    """A database. An operation that fails raises Failure with REASON_UNAVAILABLE."""

    #: "sqlite", "valkey" or "memory".
    kind: str

    def __init__(self) -> None:
        #: The current cause of each failing activity, such as "read" or "write".
        self.problems: dict[str, str] = {}
        self.failed_operations = 0
        self.subscribers: defaultdict[str, list[Callable[[bytes], None]]] = defaultdict(list)
        self.watchers: defaultdict[str, list[Callable[[Sequence[str]], None]]] = defaultdict(list)
        self.connect_listeners: list[Callable[[], None]] = []

    @property
    def location(self) -> str:
        """Where the data is, without any password."""
        return self.kind

    @abstractmethod
    async def open(self) -> None:
        """Try to connect once. After a failure, keep trying in the background."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def read(self, table: str, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def commit(self, commit: Commit) -> bool:
        """Return False if an expected value differs. Otherwise notify every replica's watchers."""

    @abstractmethod
    async def keys(self, span: Range) -> list[str]: ...

    async def publish(self, channel: str, message: bytes) -> None:
        """Deliver `message` to every replica's subscribers."""
        notify(self.subscribers.get(channel, ()), message)

    def failed(self, activity: str, cause: str) -> Failure:
        """Record that `activity` is failing, and return the error for the caller."""
        self.failed_operations += 1
        if cause not in self.problems.values():
            log.warning("the store cannot %s: %s", activity, cause)
        self.problems[activity] = cause
        return Failure(REASON_UNAVAILABLE, f"the store cannot {activity}: {cause}")

    def succeeded(self, activity: str) -> None:
        if self.problems.pop(activity, None):
            log.info("the store can %s again", activity)


def counted(current: bytes | None, amount: int) -> Value | None:
    """A counter's value after adding `amount`."""
    total = int(current or 0) + amount
    return Value(b"%d" % total) if total > 0 else None


def notify(listeners: Sequence[Callable[..., None]], *arguments: object) -> None:
    """Call each listener. One that raises must not fail a write that is already stored."""
    for listener in listeners:
        try:
            listener(*arguments)
        except Exception:
            log.exception("a listener of the store failed")
