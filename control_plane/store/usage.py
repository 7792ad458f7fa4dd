"""Saves usage and rate limit state to the store, and loads them after a restart.

Each process writes its own running totals under an id of its own, so writes are idempotent and need
no lock. After an outage, or if the store has lost data, a process writes its totals again.

    table         key                            value (JSON)
    key_usage     DATE/PROCESS/CHUNK             up to 64 rows, as in `teams.usage.Row`
    usage         DATE/[process, team, model]    [requests, prompt, cached, output], from 0.2.0
    month_totals  the month's first DATE         [last day covered, [[account, tokens], ...]]
    buckets       the account                    [limits, request level, token level, Unix time]

`month_totals` is a cache of the charges up to the day before yesterday. With it, a start reads two
days of rows however much usage is stored.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

import msgspec

from control_plane.store.store import Store
from control_plane.teams.calendar import DAY_SECONDS, month_of, name_of
from control_plane.teams.quotas import Quotas
from control_plane.teams.usage import MAX_DAYS, Row
from data_plane.access.callers import Account, Limits
from data_plane.contract.failure import Failure
from data_plane.runtime.background import keep_running

Value = TypeVar("Value")

# Half of the one second that a crash may lose. The write itself has the other half.
_FLUSH_SECONDS = 0.5
# Replicas announce only the spending of accounts that have a limit, and read the rest this often.
_RELOAD_SECONDS = 30.0
_STOP_SECONDS = 2.0
# Decoding or encoding this many chunks holds the event loop for a few milliseconds.
_PAGE = 64
_MONTH_TTL = 32 * DAY_SECONDS

_encode = msgspec.json.encode
_ROWS = msgspec.json.Decoder(list[Row])
_OLD_KEY = msgspec.json.Decoder(tuple[str, str, str])
_OLD_COUNTS = msgspec.json.Decoder(tuple[int, int, int, int])
_MONTH = msgspec.json.Decoder(tuple[int, list[tuple[Account, int]]])
_BUCKETS = msgspec.json.Decoder(tuple[Limits, float, float, float])

log = logging.getLogger("tokenplane.store")


class StoredUsage:
    def __init__(self, store: Store, quotas: Quotas, process: str) -> None:
        """`process` must differ from the id of every earlier and every other process."""
        self.store, self._quotas, self._book, self._process = store, quotas, quotas.book, process
        self._rows, self._old_rows = store.table("key_usage"), store.table("usage")
        self._months, self._buckets = store.table("month_totals"), store.table("buckets")
        #: Why the latest usage is not saved, or "".
        self.write_error = ""
        self._loaded_day: int | None = None
        self._loaded_at = 0.0
        self._has_buckets = False
        #: Set once rows were saved so late that `month_totals` may lack them.
        self._is_month_stale = False
        self._task: asyncio.Task[None] | None = None
        store.on_connect(self._on_connect)

    async def start(self) -> None:
        """Load the spent quotas. If the store is down, that is retried in the background."""
        if self.store.is_durable:
            with contextlib.suppress(Failure):
                await self.load()
            self._task = asyncio.create_task(keep_running(self._keep_saved, self._keep_loaded))

    async def stop(self) -> None:
        if self._task is None:
            return
        self._task.cancel()
        await asyncio.wait([self._task])
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self.flush()
        if self._book.dirty:
            log.warning("the store cannot be written, so this replica's latest usage is lost")

    def _on_connect(self) -> None:
        self._book.mark_all_dirty()
        self._loaded_day = None

    async def _keep_saved(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            try:
                await self.flush()
                self.write_error = ""
            except Failure as failure:
                self.write_error = failure.message

    async def _keep_loaded(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            age = self._quotas.clock.now() - self._loaded_at
            is_old = self.store.is_shared and age > _RELOAD_SECONDS
            if is_old or self._is_month_stale or self._loaded_day != self._book.today():
                with contextlib.suppress(Failure):
                    await self.load()

    # Saving

    async def flush(self) -> None:
        """Write what has changed. If that raises Failure, the next call writes it."""
        await self._save_rows()
        await self._save_buckets()

    async def _save_rows(self) -> None:
        book = self._book
        for _ in range(0, len(book.dirty), _PAGE):
            batch = [book.dirty.pop() for _ in range(min(len(book.dirty), _PAGE))]
            chunks = {self._key_of(*each): _encode(book.chunk(*each)) for each in batch}
            try:
                await self._rows.put(chunks, ttl=MAX_DAYS * DAY_SECONDS)
            except BaseException:
                book.dirty.update(batch)
                raise
            self._is_month_stale |= any(day < book.today() - 1 for day, _ in batch)

    def _key_of(self, day: int, chunk: int) -> str:
        return f"{name_of(day)}/{self._process}/{chunk}"

    async def _save_buckets(self) -> None:
        unsaved, now, wall = self._quotas.unsaved, self._quotas.clock.now(), self._book.wall()
        quotas = [each for each in unsaved if each.requests.size or each.tokens.size]
        unsaved.clear()
        if not quotas:
            return
        levels = {
            _encode(x.limits.account).decode(): _encode((x.limits, *x.levels(now), wall))
            for x in quotas
        }
        ttl = min(max(each.seconds_until_full(now) for each in quotas) + 60, _MONTH_TTL)
        try:
            await self._buckets.put(levels, ttl=ttl)
        except BaseException:
            unsaved.update(quotas)
            raise

    # Loading

    async def load(self) -> None:
        """Count what other and earlier processes have charged. Raises Failure."""
        if not self._has_buckets:
            await self._load_buckets()
        today, is_stale = self._book.today(), self._is_month_stale
        first = month_of(today).start
        cached = None if is_stale else _decoded(_MONTH, await self._months.get(name_of(first)))
        covered, totals = cached if cached and cached[0] < today else (first - 1, [])
        closed, yesterday = Counter(dict(totals)), Counter[Account]()
        elsewhere = Counter[tuple[Account, str]]()
        async for day, process, rows in self._scan(range(covered + 1, today + 1)):
            charges = ((account, row.charged) for row in rows for account in row.accounts)
            if day < today:
                total = closed if day < today - 1 else yesterday
                for account, tokens in charges:
                    total[account] += tokens
            elif process != self._process:
                for account, tokens in charges:
                    elsewhere[account, process] += tokens
        if today != self._book.today():
            return
        self._book.spending.restore(closed + yesterday, elsewhere)
        self._loaded_day, self._loaded_at = today, self._quotas.clock.now()
        self._is_month_stale &= not is_stale
        if covered < today - 2 and closed:
            month = _encode((today - 2, list(closed.items())))
            await self._months.put({name_of(first): month}, ttl=_MONTH_TTL)

    async def _load_buckets(self) -> None:
        async for _, value in self._buckets.items():
            if saved := _decoded(_BUCKETS, value):
                limits, requests, tokens, saved_at = saved
                age, quota = max(self._book.wall() - saved_at, 0), self._quotas.find(limits)
                if quota.limits == limits:
                    quota.lower_to((requests, tokens), age, self._quotas.clock.now())
        self._has_buckets = True

    async def rows(self, days: range) -> AsyncIterator[tuple[int, Sequence[Row]]]:
        """All processes' rows, each batch with its day, in no order. Raises Failure."""
        async for day, _, rows in self._scan(days):
            yield day, rows

    async def _scan(self, days: range) -> AsyncIterator[tuple[int, str, Sequence[Row]]]:
        """Yield a day, a process and some of its rows. This process's own come from memory."""
        numbers, own = {name_of(day): day for day in days}, dict(self._book.by_day)
        first = name_of(days.start)
        async for key, value in self._rows.items(after=first, page=_PAGE):
            date, _, rest = key.partition("/")
            day, process = numbers.get(date), rest.rpartition("/")[0]
            if day is not None and not (process == self._process and day in own):
                yield day, process, _decoded(_ROWS, value) or ()
        async for key, value in self._old_rows.items(after=first):
            date, _, rest = key.partition("/")
            names, counts = _decoded(_OLD_KEY, rest), _decoded(_OLD_COUNTS, value)
            if date in numbers and names and counts and min(counts) >= 0:
                process, team, model = names
                row = Row(team, "", "key", "", "", model, *counts, 0, counts[1] + counts[3])
                yield numbers[date], process, (row,)
        for day in own.keys() & numbers.values():
            yield day, self._process, own[day]
            await asyncio.sleep(0)


def _decoded(decoder: msgspec.json.Decoder[Value], data: bytes | str | None) -> Value | None:
    """None for a missing value, or for one that is damaged, as by an edit by hand."""
    try:
        return None if data is None else decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return None
