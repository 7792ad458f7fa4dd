"""A DELETE that succeeds is final on every replica. One that may not be final fails."""

import contextlib

import pytest

from control_plane.services.replicas import peers
from control_plane.store.backends import backend
from control_plane.store.responses import copies
from control_plane.store.settings import SharingSettings
from data_plane.contract.failure import Failure
from tests.harness.agents import Agents
from tests.harness.processes import free_port
from tests.harness.relay import Relay
from tests.harness.waiting import until
from tests.teams.rig import Valkey
from tokenplane.v1.response_pb2 import StoredResponse

ID = "resp_1"
KEY = f'tokenplane:response:["anonymous","{ID}"]'


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(backend, "TICK_SECONDS", 0.05)


@pytest.fixture
def replicas(valkey, start):
    async def replicas(count=2):
        return await met(*[await start(sharing=SharingSettings(valkey.url)) for _ in range(count)])

    return replicas


class Partition(Relay):
    is_cut = False

    def passes(self, data):
        return not self.is_cut


@pytest.fixture
async def partitioned(start):
    """Starts a replica that the others reach only through its `partition`."""
    async with contextlib.AsyncExitStack() as stack:

        async def partitioned(store=""):
            partition = await stack.enter_async_context(Partition(port := free_port()))
            sharing = SharingSettings(store, advertise_address=partition.address)
            fleet = await start(port=port, sharing=sharing)
            fleet.partition = partition
            return fleet

        yield partitioned


async def met(*fleets):
    await until(lambda: all(len(x.server._peers.all()) == len(fleets) - 1 for x in fleets))
    return fleets


def responses(place):
    return (place.server.inference if hasattr(place, "server") else place).responses


async def put(place, id=ID):
    await responses(place).put("", StoredResponse(id=id, response_json=b"{}"))


async def delete(place, id=ID):
    return await responses(place).delete("", id)


async def put_unstored(place, id):
    with pytest.raises(Failure, match="the store cannot"):
        await put(place, id)


async def found_on(*places, id=ID):
    return [await responses(each).get("", id) is not None for each in places]


async def deleted_on_retry(place):
    async def attempt():
        with contextlib.suppress(Failure):
            return [await delete(place)]

    assert await until(attempt) == [True]


async def restart(valkey, *fleets):
    await valkey.kill()
    await until(lambda: all(each.server.store.error for each in fleets))
    await valkey.start()
    await until(lambda: not any(each.server.store.error for each in fleets))
    await until(lambda: not any(x.server.responses._unwritten_tombstones for x in fleets))


async def test_a_deletion_outlasts_a_store_that_restarts_empty(replicas, valkey):
    a, b = await replicas()
    await put(a), await put(a, "resp_kept")
    assert [await delete(b), await delete(a), await delete(b, "resp_none")] == [True, False, False]
    await restart(valkey, a, b)
    assert await found_on(a, b) == [False, False]
    assert await found_on(a, id="resp_kept") == [True]


async def test_a_deletion_outlasts_an_older_snapshot_and_the_replica_that_deleted(
    replicas, valkey, client, start
):
    a, b = await replicas()
    await put(a)
    await client.save()
    assert await delete(b)
    await b.server.stop()
    await restart(valkey, a)
    later = await start(sharing=SharingSettings(valkey.url))
    assert await found_on(a, later) == [False, False]


async def test_a_full_store_still_deletes_and_takes_refused_responses_later(replicas, client):
    a, b = await replicas()
    await put(a)
    await client.config_set("maxmemory", 1)
    await put_unstored(a, "resp_late")
    assert await delete(b)
    assert (await found_on(a, b), await client.get(KEY)) == ([False, False], b"")
    await client.config_set("maxmemory", 0)

    async def is_shared():
        return await found_on(b, id="resp_late") == [True]

    await until(is_shared)


async def test_a_read_only_store_fails_the_deletion_until_it_takes_writes(
    replicas, client, processes
):
    a, b = await replicas()
    await put(a)
    primary = await Valkey(processes).start()
    await primary.kill()
    await client.replicaof("127.0.0.1", primary.port)
    async with Agents(await b.facade()) as agents:
        with pytest.raises(Exception, match=r"503.*not confirmed.*read only"):
            await agents.openai.with_options(max_retries=0).responses.delete(ID)
    await client.replicaof("NO", "ONE")
    await deleted_on_retry(b)
    assert (await found_on(a, b), await client.get(KEY)) == ([False, False], b"")


async def test_during_an_outage_responses_are_served_and_a_deletion_fails(replicas, valkey, client):
    a, b = await replicas()
    await put(a)
    await client.save()
    await valkey.kill()
    assert await found_on(a) == [True]
    for fleet in (a, a, b):
        with pytest.raises(Failure, match="the store did not delete it"):
            await delete(fleet)
    await valkey.start()
    await deleted_on_retry(a)
    assert not await client.get(KEY)


async def test_a_replica_that_is_long_without_the_store_keeps_only_unwritten_responses(
    replicas, valkey, monkeypatch
):
    """The others may have given it up, and deleted a response without its confirmation."""
    [a] = await replicas(1)
    await put(a)
    await valkey.kill()
    await put_unstored(a, "resp_unwritten")
    assert copies.COPY_SECONDS < peers._MISSED_SECONDS
    monkeypatch.setattr(copies, "COPY_SECONDS", 0)
    with pytest.raises(Failure, match="the store cannot"):
        await found_on(a)

    async def has_one_copy():
        return len(await a.server.responses.memory.oldest("anonymous", 9)) == 1

    await until(has_one_copy)
    assert await found_on(a, id="resp_unwritten") == [True]


async def test_a_replica_out_of_reach_fails_the_deletion_and_gets_it_later(
    replicas, partitioned, valkey
):
    [b] = await replicas(1)
    a, _ = await met(await partitioned(valkey.url), b)
    await put(a)
    a.partition.is_cut = True
    for _ in range(2):
        with pytest.raises(Failure, match=f"{a.partition.address} was missed"):
            await delete(b)
    a.partition.is_cut = False
    await until(lambda: a.server.responses.tombstones.get(("anonymous", ID)))
    assert not await a.server.responses.memory.sizes()
    await deleted_on_retry(b)


@pytest.mark.parametrize("through_facade", [False, True])
async def test_both_copies_of_a_facade_are_deleted_and_a_late_write_is_dropped(
    start, through_facade
):
    fleets = [await start() for _ in range(3)]
    facade = await fleets[0].remote(*fleets[1:])
    await met(*fleets)
    await put(facade)
    found = await found_on(*fleets)
    assert sorted(found) == [False, True, True]
    place = facade if through_facade else fleets[found.index(False)]
    assert [await delete(place), await delete(place)] == [True, False]
    await put(facade)
    assert await found_on(facade, *fleets) == [False] * 4


async def test_without_a_store_a_lost_replica_blocks_only_what_it_may_hold(
    start, partitioned, monkeypatch
):
    a, b = await partitioned(), await start()
    both = await a.remote(b)
    await met(a, b)
    await put(both)
    a.partition.is_cut = True
    with pytest.raises(Failure, match="was missed"):
        await delete(both)
    await put(both, "resp_2")
    await both.__aexit__()
    monkeypatch.setattr(peers, "_MISSED_SECONDS", 0)
    await until(lambda: not b.server._peers.all())
    facade = await b.remote()
    with pytest.raises(Failure, match="was lost, and may have a copy"):
        await delete(facade, "resp_2")
    await put(facade, "resp_3")
    assert await delete(facade, "resp_3")


async def test_a_replica_that_stopped_in_good_order_blocks_no_deletion(start):
    a, b = await start(), await start()
    facade = await a.remote(b)
    await met(a, b)
    await put(facade)
    await a.server.stop()
    await until(lambda: len(facade._streams) == 1)
    assert await delete(facade)
