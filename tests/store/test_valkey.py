"""The Valkey backend: replicas, faults, ACLs and Sentinel, with real servers."""

import asyncio
import contextlib
import socket

import pytest
from redis.asyncio import Redis
from redis.exceptions import RedisError

from control_plane.store.backends.choice import new_backend
from data_plane.contract.failure import Failure, StartupError
from tests.harness.processes import free_port, program
from tests.harness.waiting import until
from tests.teams.rig import Valkey


@pytest.fixture
def replica(open_store):
    """Opens a store whose `heard` lists what its listeners were called with."""

    def listen(store):
        store.heard = []
        store.on_connect(lambda: store.heard.append("connected"))
        store.table("rows").watch(store.heard.append)
        store.subscribe("news", store.heard.append)

    return lambda url: open_store(url, prepare=listen)


async def test_replicas_of_one_database_hear_each_other_once(replica, valkey):
    one, two, other = [await replica(f"{valkey.url}/{db}") for db in (0, 0, 1)]
    await one.table("rows").put({"a": b"1"})
    await one.publish("news", b"hello")
    await until(lambda: len(two.heard) == 3)
    assert one.heard == two.heard == ["connected", ["a"], b"hello"]
    assert other.heard == ["connected"]


async def test_every_replica_learns_that_the_data_is_gone(replica, valkey, client):
    stores = [await replica(valkey.url) for _ in range(2)]
    await client.flushall()
    await until(lambda: all(len(x.heard) >= 2 for x in stores))
    await valkey.kill()
    await until(lambda: all("cannot connect" in x.error for x in stores))
    with pytest.raises(Failure, match=valkey.url):
        await stores[0].table("rows").get("a")
    stores[0].heard.clear()
    await valkey.start()
    await until(lambda: stores[0].heard and not stores[0].error)


async def test_a_full_server_still_reads_deletes_and_publishes(replica, valkey, client):
    one = await replica(valkey.url)
    await one.table("rows").put({"a": b"1", "b": b"2"})
    await client.config_set("maxmemory", 1)
    two = await replica(valkey.url)
    with pytest.raises(Failure, match=r"cannot write.*maxmemory"):
        await one.table("rows").put({"c": b"3"})
    await one.table("rows").delete(["a"])
    await one.publish("news", b"hello")
    await until(lambda: b"hello" in two.heard)
    assert [x async for x in two.table("rows").items()] == [("b", b"2")]
    assert "maxmemory" in two.error
    await client.config_set("maxmemory", 0)
    await until(lambda: not (one.error or two.error))


async def test_missing_acl_rights_are_named_and_suffice(replica, valkey, client):
    async def grant(rights):
        await client.execute_command("ACL", "SETUSER", "router", *rights.split())

    def needed():
        return store.error.partition("needs the ACL rights ")[2].partition(";")[0]

    await grant("on >hunter2 resetchannels")
    store = await replica(valkey.url.replace("//", "//router:hunter2@"))
    assert needed().startswith("~tokenplane:*") and "hunter2" not in store.error
    await grant(needed())
    await until(lambda: needed().startswith("&tokenplane:events:0"))
    assert await store.table("rows").put({"a": b"1"}) and ["a"] in store.heard
    store.heard.clear()
    await until(lambda: "connected" in store.heard)  # No change is announced, so it must reload.
    await grant(needed())
    await until(lambda: not store.error)


async def test_a_later_format_is_left_alone(replica, valkey, client):
    await client.set("tokenplane:format", "3")
    store = await replica(valkey.url)
    with pytest.raises(Failure, match="it has format 3"):
        await store.table("rows").put({"a": b"1"})
    assert await client.keys() == [b"tokenplane:format"]


async def test_expired_keys_leave_the_index(replica, valkey, client):
    await (await replica(valkey.url)).table("rows").put({"a": b"1"}, ttl=0.01)

    async def is_gone():
        return await client.zscore("tokenplane:index", "rows:a") is None

    await until(is_gone)


async def test_an_unexpected_error_of_the_client_ends_only_one_session(replica, valkey):
    async def fail_once():
        del store.backend._client.primary
        raise AttributeError("a bug in the client")

    store = await replica(valkey.url)
    await until(lambda: store.heard)
    store.heard.clear()
    store.backend._client.primary = fail_once
    await until(lambda: "connected" in store.heard and not store.error)


async def test_a_session_ends_even_if_the_client_swallows_a_cancellation(replica, valkey):
    async def swallow_one(message):
        del store.backend._publish
        is_stuck.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    async def fail_once():
        del store.backend._client.primary
        raise OSError("the connection is lost")

    store, is_stuck = await replica(valkey.url), asyncio.Event()
    store.backend._publish = swallow_one
    await is_stuck.wait()
    store.heard.clear()
    store.backend._client.primary = fail_once
    await until(lambda: "connected" in store.heard and not store.error)


@pytest.fixture
def refusing_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


async def test_sentinel_leads_to_the_new_primary(replica, valkey, client, processes, refusing_port):
    await client.config_set("repl-diskless-sync-delay", 0)
    await client.config_set("replica-priority", 0)  # A repeated failover must not lead back here.
    standby, port, config = await Valkey(processes).start(), free_port(), processes.folder / "conf"
    async with Redis.from_url(standby.url) as other:
        await other.replicaof("127.0.0.1", valkey.port)

        async def has_row():
            with contextlib.suppress(Exception):  # It may be loading.
                return await other.get("tokenplane:rows:a")

        await client.set("tokenplane:rows:a", b"1")
        await until(has_row)
    config.write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass guard\n"
        f"sentinel monitor main 127.0.0.1 {valkey.port} 1\n"
    )
    watcher = processes.start(program("valkey-sentinel"), config)
    await watcher.says("+slave")
    hosts = f"127.0.0.1:{refusing_port},127.0.0.1:{port}"
    store = await replica(f"redis+sentinel://{hosts}/main/0?sentinel_password=guard")

    async def read():
        with contextlib.suppress(Failure):
            return await store.table("rows").get("a")

    assert await until(read) == b"1"
    await until(lambda: not store.error)
    store.heard.clear()
    async with Redis(host="127.0.0.1", port=port, password="guard") as sentinel:

        async def has_failed_over():
            """Sentinel refuses or abandons a failover unless it has just heard from the standby."""
            with contextlib.suppress(RedisError):
                await sentinel.execute_command("SENTINEL", "FAILOVER", "main")
            with contextlib.suppress(RedisError):
                return (await sentinel.sentinel_master("main"))["port"] == standby.port

        await until(has_failed_over)

    async def writes_to_standby():
        with contextlib.suppress(Failure):
            await store.table("rows").put({"b": b"2"}, expected={"a": b"1"})
        async with Redis.from_url(standby.url) as other:
            return await other.get("tokenplane:rows:b")

    await until(writes_to_standby)
    await until(lambda: "connected" in store.heard and not store.error)
    watcher.kill()
    await watcher.exited()
    assert await store.backend._client.primary() is None


@pytest.mark.parametrize(
    "url",
    ["redis://:hunter2@h:x", "redis+sentinel://:hunter2@h:1", "redis+sentinel://:hunter2@h:x/main"],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(StartupError, match="not a URL like") as refusal:
        new_backend(url, None)
    assert "hunter2" not in str(refusal.value)
