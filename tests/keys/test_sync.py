"""How replicas in one process agree on the issued keys, through the store or without one."""

import asyncio

from control_plane.services.keys.issued import IssuedKeys
from control_plane.services.keys.journal import Journal
from control_plane.services.keys.storage import KeyStorage
from control_plane.store.backends.memory import MemoryBackend
from control_plane.store.settings import SharingSettings
from control_plane.store.store import Store
from data_plane.access.callers import digest_of
from data_plane.access.keys import Access
from tests.harness.waiting import until
from tokenplane.v1.key_pb2 import KeyRecord


def record(secret, name="alice", **fields):
    return KeyRecord(**{"sha256": digest_of(secret), "name": name, "revision": 1} | fields)


async def test_replicas_without_a_shared_store_merge_their_keys(sites):
    first = await sites.router()
    early, revoked = await first.issue("early"), await first.issue("revoked")
    await first.revoke("revoked")
    first.fleet.server._keys._issued.merge(record(str(n), f"bulk-{n}") for n in range(2500))
    second = await sites.router(sharing=SharingSettings(peer=(first.fleet.address,)))

    async def has_all():
        return len(await second.keys()) == 2501

    await until(has_all)
    assert (await second.status(early), await second.status(revoked)) == (200, 401)
    await first.until_status(late := await second.issue("late"), 200)
    await first.revoke("late")
    await second.until_status(late, 401)


async def test_revoking_a_name_that_was_issued_twice_revokes_both_keys(site):
    keys = "tp-api-one", "tp-api-two"
    site.fleet.server._keys._issued.merge(map(record, keys))
    assert [await site.status(key) for key in keys] == [200, 200]
    await site.revoke("alice")
    assert [await site.status(key) for key in keys] == [401, 401]


async def test_the_store_alone_carries_changes_and_keeps_names_unique():
    backend, access = MemoryBackend(), Access()
    ours, theirs = IssuedKeys(access), IssuedKeys(access)
    writer, reader = (KeyStorage(x, Store(backend), access) for x in (ours, theirs))
    await reader.load()
    assert await writer.create(record("one")) and not await reader.create(record("two"))
    following = asyncio.create_task(reader.run())
    await until(lambda: theirs.named("alice"))
    ours.merge([record("one", revision=2, revoked=True)])
    await writer.save()
    await until(lambda: not theirs.named("alice"))
    assert await reader.create(record("two"))
    following.cancel()


def test_a_journal_that_is_cut_anywhere_yields_only_whole_records(tmp_path):
    class Database:
        is_shared, location = False, str(tmp_path / "store.sqlite3")

    journal, first = Journal(Database, tmp_path), record("one", revoked=True)
    journal.append([first])
    whole = journal.path.read_bytes()
    assert journal.path.stat().st_mode & 0o077 == 0
    for length in range(0, len(whole), 3):
        journal.path.write_bytes(whole[:length])
        journal.append([record("two")])
        assert journal.read() == [record("two")]
