"""Usage and spent quotas across processes that use one store, on a wall clock that tests move."""

import itertools
from types import SimpleNamespace

import pytest

from control_plane.services.replicas import merge
from control_plane.services.usage import UsageReports
from control_plane.store.backends.memory import MemoryBackend
from control_plane.store.store import Store
from control_plane.store.usage import StoredUsage
from control_plane.teams.calendar import DAY_SECONDS, name_of
from data_plane.access.callers import key_caller, subject_caller
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings, TeamSettings
from data_plane.contract.failure import Failure
from tests.routing.rig import Rig, ask
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND
from tokenplane.v1.usage_pb2 import GetUsageRequest

MARCH_1 = 59
_ids = itertools.count()


class Flaky(MemoryBackend):
    """Stands in for a durable backend, counts the rows that are read, and can be made to fail."""

    kind = "valkey"
    failing = ()
    rows_read = 0

    async def read(self, table, keys):
        if "read" in self.failing:
            raise self.failed("read", "it is broken")
        self.rows_read += len(keys) * (table == "key_usage")
        return await super().read(table, keys)

    async def commit(self, commit):
        if "write" in self.failing:
            raise self.failed("write", "it is full")
        return await super().commit(commit)


class Process:
    """A router without its servers. It is never stopped cleanly, as after kill -9."""

    def __init__(self, store, wall, *keys, **team):
        keys = keys or ("name=ann,key=a,team=t", "name=bob,key=b,team=t")
        self.access = Access(AccessSettings(keys, (TeamSettings("t", **team),)))
        self.rig = Rig("a")
        self.rig.plane.usage.wall = lambda: wall[0]
        self.stored = StoredUsage(store, self.rig.plane.quotas, f"process-{next(_ids)}")
        self.reports = UsageReports(self.rig.plane.usage, self.stored, self.access)

    async def started(self):
        await self.stored.load()
        return self

    def spend(self, key, tokens=100, **fields):
        """Returns the limit that refused the request, or ""."""
        caller = self.access.client(key) if isinstance(key, str) else key
        sent = self.rig.send(ask(**fields), caller)
        if sent.failure:
            return sent.failure.message.partition("(")[2].partition(")")[0]
        sent.finish(prompt_tokens=tokens)
        return ""

    async def usage(self, **fields):
        request = GetUsageRequest(**fields)
        return merge.usage(request, [await self.reports.usage(request)])


@pytest.fixture
def wall():
    return [MARCH_1 * DAY_SECONDS]


@pytest.mark.parametrize(
    "limit", ["requests_per_minute", "tokens_per_minute", "tokens_per_day", "tokens_per_month"]
)
@pytest.mark.parametrize("scope", ["", "per_key_"])
async def test_a_spent_limit_outlasts_the_process(store, wall, scope, limit):
    limits = {scope + limit: 1 if limit == "requests_per_minute" else 100}
    first = await Process(store, wall, **limits).started()
    assert not first.spend("a")
    await first.stored.flush()
    second = await Process(store, wall, **limits).started()
    assert (second.spend("a"), second.spend("b")) == (limit, "" if scope else limit)
    wall[0] += 31 * DAY_SECONDS
    assert not (await Process(store, wall, **limits).started()).spend("a")


async def test_a_month_is_counted_once_over_many_restarts_and_a_start_reads_two_days(wall):
    store = Store(backend := Flaky())
    for _ in range(20):
        process = await Process(store, wall).started()
        process.spend("a")
        await process.stored.flush()
        wall[0] += DAY_SECONDS
    await Process(store, wall).started()
    backend.rows_read = 0
    last = await Process(store, wall, tokens_per_month=2001).started()
    assert backend.rows_read <= 2
    assert (last.spend("a", 1), last.spend("a")) == ("", "tokens_per_month")


async def test_usage_is_broken_down_by_key_subject_and_day(store, wall):
    if not store.is_durable:
        store.backend.kind = "sqlite"
    first = await Process(store, wall).started()
    first.spend("a", 1), first.spend("b", 20, priority=PRIORITY_BACKGROUND)
    first.spend(subject_caller("ann", TeamSettings("t"), None), 300)
    await first.stored.flush()
    wall[0] += DAY_SECONDS
    second = await Process(store, wall).started()
    second.spend("a", 4000)
    rows = (await second.usage(by_key=True, sum_days=True)).usage
    assert [(x.key, x.is_subject, x.prompt_tokens, x.background_tokens) for x in rows] == [
        ("ann", False, 4001, 0),
        ("ann", True, 300, 0),
        ("bob", False, 20, 20),
    ]
    reply = await second.usage()
    assert [(x.day, x.key, x.requests, x.charged_tokens) for x in reply.usage] == [
        ("1970-03-01", "", 3, 321),
        ("1970-03-02", "", 1, 4000),
    ]
    assert reply.from_store and not reply.partial


async def test_an_unnamed_keys_usage_follows_it_to_its_new_position(wall):
    store = Store(Flaky())
    first = await Process(store, wall, "a", "b").started()
    first.spend("a", 1), first.spend("b", 20)
    await first.stored.flush()
    removed, kept = (await Process(store, wall, "b").usage(by_key=True)).usage
    assert (kept.team, kept.key, kept.prompt_tokens) == ("key1", "key1", 20)
    assert (removed.team[:4], removed.prompt_tokens) == ("key-", 1)


async def test_usage_that_could_not_be_written_for_days_is_written_later_and_counts(wall):
    store = Store(backend := Flaky())
    first = await Process(store, wall).started()
    first.spend("a")
    await first.stored.flush()
    first.spend("a")
    backend.failing = ("write",)
    with pytest.raises(Failure):
        await first.stored.flush()
    assert (await first.usage()).usage[0].requests == 2
    backend.failing = ()
    wall[0] += 5 * DAY_SECONDS
    await Process(store, wall).started()
    await first.stored.flush()
    await first.stored.load()
    second = await Process(store, wall, tokens_per_month=200).started()
    assert second.spend("a") == "tokens_per_month"


async def test_a_report_says_when_the_store_cannot_be_read_and_replicas_count_once(wall):
    store = Store(backend := Flaky())
    one, two = [await Process(store, wall).started() for _ in range(2)]
    one.spend("a"), two.spend("a")
    await one.stored.flush()
    request = GetUsageRequest()
    complete = [await each.reports.usage(request) for each in (one, two)]
    backend.failing = ("read",)
    partial = [await each.reports.usage(request) for each in (one, two)]
    for replies, note in (
        (complete, ""),
        ([partial[0], complete[1]], ""),
        (partial, "The store cannot read: it is broken, so usage covers only the time since"),
    ):
        reply = merge.usage(request, [type(x).FromString(x.SerializeToString()) for x in replies])
        assert reply.usage[0].requests == 2
        assert reply.partial[: len(note) or None] == note


async def test_the_overview_has_the_limits_and_month_of_an_issued_key_without_a_team(wall):
    store, key = Store(Flaky()), key_caller("ci", {"tokens_per_month": "500"}, {}, "key-1")
    for _ in range(2):
        wall[0] += DAY_SECONDS
        process = await Process(store, wall).started()
        process.spend(key)
        await process.stored.flush()
    process.access.directory = SimpleNamespace(key={"key-1": key}.get)
    team = (await process.reports.today())[0]["ci"]
    team.name = "ci"
    process.reports.add_limits(team)
    assert (team.tokens_today, team.tokens_this_month, team.tokens_per_month) == (100, 200, 500)


async def test_damaged_rows_are_skipped(wall):
    store, today = Store(Flaky()), name_of(MARCH_1)
    for table in ("key_usage", "usage", "month_totals", "buckets"):
        await store.table(table).put({today: b"[", f"{today}/x/0": b'[["t"]]'})
    process = await Process(store, wall).started()
    process.spend("a")
    assert [row.requests for row in (await process.usage()).usage] == [1]


def test_memory_is_bounded_and_the_metrics_keep_counting(wall, monkeypatch):
    monkeypatch.setattr("control_plane.teams.usage._MAX_ROWS", 10)
    process = Process(Store(MemoryBackend()), wall)
    for _ in range(50):
        process.spend("a"), process.spend("b")
        wall[0] += DAY_SECONDS
    book = process.rig.plane.usage
    assert len(book.by_day) == len(book.dirty) == 6
    assert book.since_start() == {("t", "m"): [100, 10_000, 0, 0]}
