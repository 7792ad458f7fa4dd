"""Keeps the settings and upstreams that were changed by RPC, and restores them after a restart.

A change records what the configuration (file, flags and variables) said about its subject at the
time. It lasts until the configuration says something else, and is then overridden for good:

    file: max_queue = 10      in effect: 10
    RPC:  max_queue = 20      in effect: 20, also after a restart
    file: max_queue = 30      in effect: 30, and `status` says that the change was overridden
    file: max_queue = 10      in effect: 10

An RPC reaches every replica, and each records it against its own configuration. A replica reads the
store when it starts or reconnects. The newer record wins, and those that the store has lost are
written again, so an empty Valkey removes no upstream from a running router.
"""

import asyncio
import hashlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from control_plane.store.store import Store
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_INTERNAL
from tokenplane.v1.overview_pb2 import LiveChange

log = logging.getLogger("tokenplane.config")

_SHOWN_SECONDS = 3600
_RETRY_SECONDS = 1.0
# An ended change is kept so that a replica that missed its end does not write it again.
_ENDED_TTL = 30 * 86_400
_UNLISTED = "-"
_OVERRIDDEN = "the configuration changed afterwards"


class Edit(NamedTuple):
    #: The new value, or None to return to the configured one.
    value: str | None
    #: What `status` shows. Unlike `value`, it never holds a secret.
    summary: str


class Subject(Protocol):
    """A set of named values that RPCs can change."""

    def configured_value(self, name: str) -> str:
        """What the configuration says about `name`, or "" if it does not mention it."""

    def prepare_changes(self, values: Mapping[str, str | None]) -> Callable[[], None]:
        """Validate the values, and return the function that applies them. Raises Failure."""


class _Record(msgspec.Struct, frozen=True):
    kind: str
    name: str
    value: str | None
    summary: str
    #: A hash of `Subject.configured_value`.
    base: str
    time: float
    #: Why the configuration won, if it has.
    overridden: str = ""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}/{self.base}"

    @property
    def has_ended(self) -> bool:
        return self.value is None


class Changes:
    def __init__(self, store: Store, wall: Callable[[], float]) -> None:
        self._store, self._table, self._wall = store, store.table("changes"), wall
        #: By kind. Register them before `start`.
        self.subjects: dict[str, Subject] = {}
        # This replica's latest record for each kind and name.
        self._records: dict[tuple[str, str], _Record] = {}
        self._lock = asyncio.Lock()
        self._needs_retry = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._store.on_connect(self._synchronize_soon)
        await self._synchronize()

    async def run(self) -> None:
        """Repeat a failed exchange with the store, until cancelled."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if self._needs_retry:
                await self._synchronize()

    async def make(self, kind: str, edits: Mapping[str, Edit]) -> None:
        """Store the edits and then apply them, or raise Failure and apply none."""
        # A caller that leaves must not interrupt this between the two steps.
        await asyncio.shield(self._spawn(self._make(kind, edits)))

    def configuration_changed(self) -> None:
        """Undo the changes that the new configuration contradicts."""
        for record in [each for each in self._records.values() if not each.has_ended]:
            if why := self._contradiction(record):
                self._override(record, why)
                self.subjects[record.kind].prepare_changes({record.name: None})()

    def shown(self) -> Iterator[LiveChange]:
        """The changes in effect, and those that were overridden in the last hour."""
        for record in self._records.values():
            is_recent = self._wall() - record.time < _SHOWN_SECONDS
            if not record.has_ended or (record.overridden and is_recent):
                change = LiveChange(summary=record.summary, overridden=record.overridden)
                change.time.FromMilliseconds(round(record.time * 1000))
                yield change

    async def _make(self, kind: str, edits: Mapping[str, Edit]) -> None:
        subject, values = self.subjects[kind], {name: x.value for name, x in edits.items()}
        async with self._lock:
            subject.prepare_changes(values)
            now = self._wall()
            records = [
                _Record(kind, name, edit.value, edit.summary, self._base(kind, name), now)
                for name, edit in edits.items()
            ]
            try:
                await self._write(records)
            except Failure as failure:
                # With the store's own reason, the fan-out would not report this replica.
                raise Failure(REASON_INTERNAL, f"nothing was changed: {failure.message}") from None
            subject.prepare_changes(values)()
            self._records |= {(kind, each.name): each for each in records}

    def _synchronize_soon(self) -> None:
        self._spawn(self._synchronize())

    async def _synchronize(self) -> None:
        async with self._lock:
            self._needs_retry = False
            try:
                stored = {x.key: x async for x in self._read() if x.kind in self.subjects}
                self._adopt(sorted(stored.values(), key=lambda each: (each.time, each.kind)))
                for record in list(self._records.values()):
                    if record.key not in stored or stored[record.key].time < record.time:
                        await self._write([record])
            except Failure:  # The store reports its own failures.
                self._needs_retry = True

    def _adopt(self, records: list[_Record]) -> None:
        """Apply the records that are newer than this replica's own. `records` is oldest first."""
        matching = dict.fromkeys(x for x in records if x.base == self._base(x.kind, x.name))
        news = {(x.kind, x.name): x for x in matching if self._is_news(x)}
        # The values of one RPC may be valid only together.
        for (kind, _), group in itertools.groupby(news.values(), lambda x: (x.kind, x.time)):
            self._restore(kind, list(group))
        for record in records:
            known = self._records.get((record.kind, record.name))
            if record in matching or (known and not known.has_ended) or not self._is_news(record):
                continue
            if record.has_ended:
                self._records[record.kind, record.name] = record
            # Replicas may list different upstreams, so one that lacks it leaves its removal alone.
            elif not (self._store.is_shared and self._base(record.kind, record.name) == _UNLISTED):
                self._override(record, _OVERRIDDEN)

    def _restore(self, kind: str, records: list[_Record]) -> None:
        try:
            self.subjects[kind].prepare_changes({each.name: each.value for each in records})()
        except Failure as failure:
            for record in records:
                self._override(record, failure.message)
        else:
            self._records |= {(kind, each.name): each for each in records}

    def _override(self, record: _Record, why: str) -> None:
        log.warning("a change by RPC no longer applies (%s): %s", record.summary, why)
        ended = replace(record, value=None, time=self._wall(), overridden=why)
        self._records[record.kind, record.name] = ended
        self._synchronize_soon()

    def _is_news(self, record: _Record) -> bool:
        known = self._records.get((record.kind, record.name))
        return known is None or known.time < record.time

    def _contradiction(self, record: _Record) -> str:
        if record.base != self._base(record.kind, record.name):
            return _OVERRIDDEN
        try:
            self.subjects[record.kind].prepare_changes({record.name: record.value})
        except Failure as failure:
            return failure.message
        return ""

    def _base(self, kind: str, name: str) -> str:
        configured = self.subjects[kind].configured_value(name)
        return hashlib.sha256(configured.encode()).hexdigest()[:16] if configured else _UNLISTED

    async def _read(self) -> AsyncIterator[_Record]:
        async for key, value in self._table.items():
            try:
                yield msgspec.json.decode(value, type=_Record)
            except (msgspec.DecodeError, UnicodeError) as problem:
                log.warning("the stored change %r cannot be read: %s", key, problem)

    async def _write(self, records: list[_Record]) -> None:
        ttl = _ENDED_TTL if all(each.has_ended for each in records) else None
        await self._table.put({each.key: msgspec.json.encode(each) for each in records}, ttl=ttl)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
