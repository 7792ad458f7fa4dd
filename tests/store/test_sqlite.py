"""SQLite's file: who can read it, what remains in it, and its faults."""

import contextlib
import random
import re
import sqlite3

import pytest

from control_plane.store.backends import sqlite_file
from control_plane.store.backends.sqlite_folder import SqliteFolder
from data_plane.contract.failure import Failure
from tests.harness.waiting import until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "store" / "store.sqlite3"


@pytest.fixture
def reopen(open_store, path):
    return lambda **options: open_store(f"sqlite:{path.parent}", **options)


def on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


def overwrite(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


async def test_only_the_owner_can_read_the_files(reopen, path):
    await (await reopen()).close()
    path.chmod(0o644)
    (path.parent / f"{path.name}-journal").chmod(0o644)
    await (await reopen()).table("rows").put({"a": b"1"})
    files = [*path.parent.iterdir(), path.parent, path.parent.parent]
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600, 0o600, 0o700, 0o700]


async def test_deleted_and_expired_values_leave_no_trace(reopen, path):
    """Without the padding, this workload leaves stale copies in spite of `secure_delete`."""
    table, chance, live = (await reopen()).table("rows", is_private=True), random.Random(1), []
    for start in range(0, 4000, 200):
        numbers = range(start, start + 200)
        await table.put({f"{n}": b"<%d>" % n * chance.choice([2, 5, 30, 100]) for n in numbers})
        live += numbers
        chance.shuffle(live)
        await table.delete(f"{live.pop()}" for _ in range(170))
        assert set(map(int, re.findall(rb"<(\d+)>", on_disk(path)))) == set(live)
    await table.put({"brief": b"secret" * 900}, ttl=0.01)
    await until(lambda: b"secret" not in on_disk(path))


async def test_the_file_shrinks_after_large_deletions(reopen, path):
    table = (await reopen()).table("rows")
    await table.put({f"{number}": bytes(1 << 20) for number in range(6)})
    await table.delete_prefix("")
    await until(lambda: path.stat().st_size < 2 << 20)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: execute(path, "PRAGMA user_version = 2"), "it has format 2"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "another program's"),
        (lambda path: path.write_bytes(b"garbage" * 999), "not a database"),
        (lambda path: path.write_bytes(b"x"), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:1500]), "malformed"),
        (lambda path: overwrite(path, b"CREATE TABLE", b"CREATE \xffABLE"), "malformed"),
    ],
)
async def test_an_unreadable_file_is_left_alone_until_it_is_moved_away(reopen, path, damage, cause):
    await (await reopen()).close()
    damage(path)
    before, connects = path.read_bytes(), []
    store = await reopen(prepare=lambda x: x.on_connect(lambda: connects.append(1)))
    assert cause in store.error and str(path) in store.error
    with pytest.raises(Failure, match=cause):
        await store.table("rows").put({"a": b"1"})
    assert (path.read_bytes(), connects) == (before, [])
    path.rename(path.with_name("moved"))
    await until(lambda: not store.error)
    assert await store.table("rows").put({"a": b"1"}) and connects


async def test_once_corruption_is_found_the_file_is_only_read(reopen, path):
    store = await reopen()
    await store.table("rows").put({"good": b"1", "bad": b"marker" * 9000})
    await store.close()
    data = bytearray(path.read_bytes())
    page = data.index(b"marker", 20_000) // 1024 * 1024
    data[page : page + 1024] = b"\xff" * 1024
    path.write_bytes(data)
    store = await reopen()
    with pytest.raises(Failure, match="malformed"):
        await store.table("rows").get("bad")
    before = path.read_bytes()
    with pytest.raises(Failure, match="malformed"):
        await store.table("rows").put({"new": b"1"})
    assert await store.table("rows").get("good") == b"1"
    assert "malformed" in store.error and path.read_bytes() == before


async def test_a_key_that_is_no_longer_text_counts_as_corruption(reopen, path):
    store = await reopen()
    await store.table("rows").put({"marker": b"1"})
    await store.close()
    overwrite(path, b"marker", b"mark\xffr")
    table = (await reopen()).table("rows")
    for call in table.keys, lambda: table.put({"a": b"1"}):
        with pytest.raises(Failure, match="malformed"):
            await call()


@pytest.mark.parametrize(
    ("pragma", "cause"), [("max_page_count = 20", "disk is full"), ("query_only = 1", "readonly")]
)
async def test_a_full_or_read_only_database_is_read_and_recovers(
    reopen, monkeypatch, caplog, pragma, cause
):
    store = await reopen()
    await store.table("rows").put({"old": b"1"})
    await store.close()
    with monkeypatch.context() as patch:
        patch.setattr(sqlite_file, "_SETTINGS", f"{sqlite_file._SETTINGS} PRAGMA {pragma};")
        table = (store := await reopen()).table("rows")
        for _ in range(3):
            with pytest.raises(Failure, match=f"cannot write.*{cause}"):
                await table.put({"old": None, "new": bytes(100_000)})
        assert cause in store.error and caplog.text.count(cause) == 1
    assert await table.get_many(["old", "new"]) == [b"1", None]
    await until(lambda: not store.error)
    assert await table.put({"new": bytes(100_000)})


async def test_a_folder_that_is_moved_away_is_made_again(reopen, path):
    connects = []
    store = await reopen(prepare=lambda x: x.on_connect(lambda: connects.append(1)))
    path.parent.rename(path.parent.with_name("moved"))
    await store.table("rows").put({"a": b"kept"})
    assert b"kept" in on_disk(path)
    await until(lambda: len(connects) > 1)


async def test_a_second_router_waits_for_a_folder_that_is_in_use(reopen):
    first, second = await reopen(), await reopen()
    await first.table("rows").put({"a": b"1"})
    assert "another router is using it" in second.error
    await first.close()
    await until(lambda: not second.error)
    assert await second.table("rows").get("a") == b"1"


async def test_each_router_finds_its_own_database(open_store, tmp_path):
    async def start(http_port, grpc_port, host="127.0.0.1"):
        store = await open_store("", SqliteFolder.of_router(tmp_path, host, http_port, grpc_port))
        name = f"{host} {http_port} {grpc_port}".encode()
        await store.table("rows").put({"creator": name}, expected={"creator": None})
        return store, (await store.table("rows").get("creator")).decode()

    async def creator(*address):
        store, name = await start(*address)
        await store.close()
        return name

    assert await creator(1, 2) == "127.0.0.1 1 2"
    assert await creator(3, 4) == "127.0.0.1 3 4"
    for changed in [(1, 2), (5, 2), (5, 6), (5, 6, "::")]:
        assert await creator(*changed) == "127.0.0.1 1 2"
    await start(3, 4)
    assert await creator(3, 4, "127.0.0.2") == "127.0.0.2 3 4"
    assert await creator(7, 0) == "127.0.0.1 7 0"
    (one, name), (two, _) = await start(0, 0), await start(0, 0)
    assert name == "127.0.0.1 0 0" and one.location != two.location
