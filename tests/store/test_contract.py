"""What every backend must do."""

import asyncio
import random

from control_plane.store.backends.backend import Value
from tests.harness.waiting import until

KEYS = ["a", "a\0", "a/1", "a/10", "a/2", "a:*[", 'a"\\', "aé", "a\uffff", "a😀", "b", "b/1"]


async def test_random_operations_match_a_dictionary(store):
    table, model, chance = store.table("rows", is_private=True), {}, random.Random(0)
    await store.table("row").put({"s:a": b"other"})
    await store.table("rowsx").put({"a": b"other"})
    for _ in range(60):
        values = [None, b"", b"\0\xff,:", chance.randbytes(3000)]
        changes = {key: chance.choice(values) for key in chance.sample(KEYS, 4)}
        await table.put(changes)
        model = {key: value for key, value in (model | changes).items() if value is not None}
        assert await table.get_many(KEYS) == [model.get(key) for key in KEYS]
        prefix, reverse = chance.choice(["", "a", "a/", "c"]), chance.random() < 0.5
        wanted = sorted((x for x in model.items() if x[0].startswith(prefix)), reverse=reverse)
        assert [x async for x in table.items(prefix, page=3, reverse=reverse)] == wanted
    assert not store.error


async def test_large_batches_and_values(store):
    table, large = store.table("rows"), random.Random(0).randbytes(3 << 20)
    rows = {f"line/{number:05}": b"%d" % number for number in range(2500)}
    await table.put(rows | {"large": large})
    assert dict([x async for x in table.items("line/")]) == rows
    await table.delete_prefix("line/000")
    assert await table.keys(limit=2) == ["large", "line/00100"]
    assert await table.get("large") == large


async def test_one_of_several_compare_and_sets_wins_and_the_others_write_nothing(store):
    table = store.table("leases")
    claims = [{"lease": b"%d" % number, f"by {number}": b""} for number in range(20)]
    won = await asyncio.gather(*(table.put(x, expected={"lease": None}) for x in claims))
    assert won.count(True) == 1
    assert dict([x async for x in table.items()]) == claims[won.index(True)]
    empty = f"by {won.index(True)}"
    assert not await table.put({"x": b""}, expected={empty: None})
    assert not await table.put({"x": b""}, expected={"missing": b""})
    assert await table.put({"x": b""}, expected={empty: b""})


async def test_expired_values_are_absent_for_every_operation(store):
    table = store.table("rows")
    await table.put({f"{number}": b"old" for number in range(8)}, ttl=0.05)
    await table.put({"renewed": b"old"}, ttl=0.05)
    await table.put({"renewed": b"new"})
    await table.put({"later": b"new"}, ttl=1e18)

    async def has_expired():
        return await table.get("7") is None

    await until(has_expired)
    assert await table.keys(limit=2) == ["later", "renewed"]
    assert await table.put({"0": b"new"}, expected={"0": None})


async def test_counters_add_up_and_vanish_at_zero(store):
    table = store.table("rows")
    await asyncio.gather(*(table.commit({"sum": 3, f"{n}": Value(b"")}, {}) for n in range(20)))
    assert await table.get("sum") == b"60"
    await table.commit({"sum": -60}, {})
    assert await table.keys("sum") == []


async def test_listeners_hear_of_connections_writes_and_messages(url, open_store):
    heard = []

    def listen(store):
        store.on_connect(lambda: heard.append("connected"))
        store.table("rows").watch(lambda keys: 1 / 0)
        store.table("rows").watch(heard.append)
        store.subscribe("news", heard.append)

    store = await open_store(url, prepare=listen)
    await store.table("rows").put({"a": b"1"}, expected={"a": b"never"})
    await store.table("other").put({"a": b"1"})
    await store.table("rows").put({"a": b"1", "b": None})
    await store.publish("news", b"\0\xff")
    assert heard == ["connected", ["a", "b"], b"\0\xff"]
