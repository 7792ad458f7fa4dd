"""Replicas that share a store, each with a configuration of its own."""

import asyncio
import itertools

import pytest

from control_plane.store import changes
from control_plane.store.backends.memory import MemoryBackend
from control_plane.store.changes import Changes, Edit
from control_plane.store.store import Store
from data_plane.contract.failure import Failure
from tests.harness.waiting import until

WALL = itertools.count(1).__next__


class SharedStore(Store):
    is_shared = True


class Replica:
    def __init__(self, backend, **configured):
        self.configured, self.changed = configured, {}
        self.changes = Changes(SharedStore(backend), WALL)
        self.changes.subjects["kind"] = self

    async def start(self):
        await self.changes.start()
        await asyncio.gather(*self.changes._tasks)
        return self

    def configured_value(self, name):
        return self.configured.get(name, "")

    def prepare_changes(self, values):
        if "bad" in values.values():
            raise Failure.invalid("bad value")
        return lambda: self.changed.update(values)

    async def set(self, **values):
        await self.changes.make("kind", {k: Edit(v, f"{k}={v}") for k, v in values.items()})

    @property
    def values(self):
        return self.configured | {k: v for k, v in self.changed.items() if v is not None}

    @property
    def shown(self):
        return {each.summary: each.overridden for each in self.changes.shown()}


@pytest.fixture
def backend():
    return MemoryBackend()


async def test_a_change_is_overridden_for_good_by_a_start_with_another_value(backend):
    await (await Replica(backend, a="10", b="1").start()).set(a="20", b="2")
    assert (await Replica(backend, a="10", b="1").start()).values == {"a": "20", "b": "2"}
    for configured in ("30", "10"):
        replica = await Replica(backend, a=configured, b="1").start()
        assert replica.values == {"a": configured, "b": "2"}
        assert replica.shown == {"a=20": "the configuration changed afterwards", "b=2": ""}
    await replica.set(a="40")
    assert (await Replica(backend, a="10", b="1").start()).shown == {"a=40": "", "b=2": ""}


async def test_replicas_with_different_configurations_keep_their_changes(backend):
    one, two = await Replica(backend, a="1", b="1").start(), await Replica(backend, a="2").start()
    await one.set(a="5", b="removed")
    await two.set(a="5")
    assert (await Replica(backend, a="2").start()).values == {"a": "5"}
    assert (await Replica(backend, a="1", b="1").start()).values == {"a": "5", "b": "removed"}


async def test_a_replica_that_reconnects_catches_up_and_restores_what_the_store_lost(backend):
    missing = await Replica(backend).start()
    await missing.set(kept="1", undone="1")
    await (await Replica(backend).start()).set(undone=None, new="1")
    await Store(backend).table("changes").delete_prefix("kind/kept")
    backend.connect_listeners[0]()
    await until(lambda: not missing.changes._tasks)
    assert missing.values == (await Replica(backend).start()).values == {"kept": "1", "new": "1"}


async def test_a_failed_read_is_repeated_without_a_reconnection(backend, monkeypatch):
    async def fail(_):
        raise backend.failed("read", "it does not answer")

    await (await Replica(backend).start()).set(a="1")
    monkeypatch.setattr(changes, "_RETRY_SECONDS", 0.01)
    backend.keys = fail
    replica = await Replica(backend).start()
    retrying = asyncio.create_task(replica.changes.run())
    assert replica.values == {}
    del backend.keys
    await until(lambda: replica.values == {"a": "1"})
    retrying.cancel()


async def test_a_change_that_is_invalid_or_not_stored_is_not_applied(backend):
    replica = await Replica(backend, a="1").start()
    with pytest.raises(Failure, match="bad value"):
        await replica.set(a="2", b="bad")

    async def full(_):
        raise Failure.invalid("the disk is full")

    backend.commit = full
    with pytest.raises(Failure, match="the disk is full"):
        await replica.set(a="2")
    assert (replica.values, replica.shown) == ({"a": "1"}, {})
