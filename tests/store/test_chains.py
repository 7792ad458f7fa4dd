"""The layout and retention of stored responses, on every backend."""

import asyncio
import itertools
import json
import random
import time

import pytest

from control_plane.store.responses.chains import OVERHEAD_BYTES
from control_plane.store.responses.retention import BoundedChains
from data_plane.contract.failure import Failure
from tokenplane.v1.response_pb2 import StoredResponse

DAY = 86_400


@pytest.fixture
def limits():
    return {"age": DAY, "mb": 100}


@pytest.fixture
def chains(store, limits):
    return BoundedChains(store, lambda: limits["age"], lambda: limits["mb"], "--flag")


def turn(id, previous=None, size=10):
    messages = json.loads(previous.messages_json) if previous else []
    return StoredResponse(
        id=id,
        response_json=json.dumps({"previous_response_id": previous and previous.id}).encode(),
        messages_json=json.dumps([*messages, f"<{id}>" + "x" * size]).encode(),
    )


async def put(chains, response, owner="t", age=0):
    await chains.put(owner, response, time.time() - age)
    return response


async def get(chains, id, owner="t"):
    found = await chains.get((owner, id))
    return found and found[0]


async def contents(store):
    return b"".join([key.encode() + value async for key, value in store.table("response").items()])


async def test_a_chain_with_a_retry_at_every_turn_takes_linear_space(chains, store):
    last = None
    for number in range(50):
        await put(chains, turn(f"retried-{number}", last))
        last = await put(chains, turn(f"{number}", last, 4000))
    assert await get(chains, last.id) == last
    assert len(await contents(store)) < 50 * 4000 * 1.25


async def test_random_trees_keep_exactly_what_their_live_responses_need(chains, store):
    chance, live = random.Random(0), {}
    for number in range(90):
        previous = live and chance.random() < 0.9 and chance.choice(list(live.values())[-4:])
        live[f"r/{number}"] = await put(chains, turn(f"r/{number}", previous or None))
        if number % 3 == 2:
            removed = chance.sample(list(live), 2)
            await chains.remove([("t", live.pop(id).id) for id in removed])
            stored, needed = await contents(store), b"".join(x.messages_json for x in live.values())
            marks = [b"<r/%d>" % each for each in range(number + 1)]
            assert [x in stored for x in marks] == [x in needed for x in marks]
            assert [await get(chains, id) for id in removed] == [None, None]
    assert [await get(chains, id) for id in live] == list(live.values())
    await chains.remove([("t", id) for id in live])
    assert await contents(store) == b""


async def test_concurrent_children_copies_and_a_deletion_leave_nothing_behind(chains, store):
    parent = await put(chains, turn("parent", size=50_000))
    children = [turn(f"{number}", parent) for number in range(12)]
    await asyncio.gather(*(put(chains, x) for x in children * 2), chains.remove([("t", "none")]))
    assert len(await contents(store)) < 60_000
    late = turn("late", parent)
    await asyncio.gather(
        *(chains.remove([("t", x.id)]) for x in (parent, *children)), put(chains, late)
    )
    assert await get(chains, "late") == late
    await chains.remove([("t", "late")])
    assert await contents(store) == b""


async def test_replaced_unrelated_and_malformed_responses_are_returned_as_given(chains):
    parent = await put(chains, turn("parent"))
    child = await put(chains, turn("child", parent))
    given = [
        StoredResponse(id="parent", response_json=b"{}", messages_json=b'["other"]', copied_at=5),
        StoredResponse(id="unrelated", response_json=child.response_json, messages_json=b"[1]"),
        StoredResponse(id="self", response_json=b'{"previous_response_id":"self"}'),
        StoredResponse(id="bytes", response_json=b"\xff", messages_json=b"\0"),
    ]
    for response in given:
        await put(chains, response)
    assert [await get(chains, x.id) for x in (*given, child)] == [*given, child]
    assert await get(chains, "child", owner="other") is None


async def test_expiry_erases_what_no_live_response_needs(chains, store, limits):
    first = await put(chains, turn("first"), age=500)
    second = await put(chains, turn("second", first))
    await put(chains, turn("alone"), age=500)
    limits["age"] = 400
    assert [await get(chains, x) for x in ("first", "alone", "second")] == [None, None, second]
    await chains.sweep()
    assert b"alone" not in await contents(store) and await get(chains, "second") == second
    limits["age"] = 0
    await chains.sweep()
    assert await contents(store) == b""


async def test_a_chain_can_go_on_for_longer_than_the_maximum_age(chains, store, limits):
    limits["age"], last = 1000, None
    for number, age in enumerate([1900, 1000, 100, 0]):
        last = await put(chains, turn(f"{number}", last), age=age)
    await chains.sweep()
    assert await get(chains, last.id) == last
    assert (await contents(store)).count(b"<0>") == 1
    assert not await store.table("response").keys('text/["t","0"]')


async def test_the_owner_with_the_most_loses_its_oldest(chains, limits):
    limits["mb"] = 1
    small = await put(chains, turn("small"), "small")
    for number in range(9):
        await put(chains, turn(f"{number}", size=300_000))
        await chains.sweep()
        assert sum((await chains.sizes()).values()) == chains.size <= 1 << 20
    kept = list(itertools.compress(range(9), [await get(chains, f"{n}") for n in range(9)]))
    assert (kept, await get(chains, "small", "small")) == ([6, 7, 8], small)
    with pytest.raises(Failure, match="do not fit into --flag"):
        await put(chains, turn("large", size=(1 << 20) - OVERHEAD_BYTES))
