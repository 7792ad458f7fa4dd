"""Issued keys across replicas, restarts and failures of the store."""

import json

from control_plane.store.settings import SharingSettings
from data_plane.access.generated import ADMIN_SECRET
from tests.app.rig import Router
from tests.harness.processes import free_port
from tests.harness.waiting import until
from tests.keys.rig import ADMIN, Site, open_router
from tests.teams.rig import Valkey


def site_of(router, port=None):
    return Site(f"http://127.0.0.1:{port or router.port}", None)


async def statuses(site, *keys):
    return [(await site.http("GET", "/v1/models", key)).status for key in keys]


async def test_the_first_key_closes_a_router_with_its_workers_facades_and_replicas(
    router, processes, tmp_path
):
    other, port = Router(processes), free_port()
    await router.start("serve", "--workers", 1)
    await other.start("serve", "--peer", router.address)
    facade = processes.tokenplane("facade", "--port", port, "--control-plane", router.address)
    await facade.says("listening")
    await router.add("early")
    everywhere = site_of(router), site_of(other), site_of(router, port)

    created = await router.cli(
        "keys create", "alice", "--expires", "90d", "--tokens-per-day", "9999"
    )
    key = created.stdout.strip()
    router.secret = secret = (tmp_path / "state/tokenplane" / ADMIN_SECRET).read_text().strip()
    for site in everywhere:
        await site.until_status(key, 200)
        for path in "/v1/models", "/load", "/api/v1/keys":
            await site.until_status("", 401, path)
        assert (await site.http("GET", "/api/v1/keys", key)).status == 401
        await site.until_status(secret, 200, "/api/v1/keys")
        await site.until_status(secret, 200, "/load")
    await everywhere[0].until_status(key, 200, "/health_generate")
    assert (await router.chat(secret=key)).engine == "early"
    await router.add("late")

    (listed,) = json.loads((await other.cli("keys list", "--json")).stdout)["keys"]
    assert (
        listed["limits"] == {"tokensPerDay": "9999"} and listed["expireTime"] > listed["createTime"]
    )
    assert (await everywhere[1].http("DELETE", "/api/v1/keys/alice", secret)).status == 200
    for site in everywhere:
        await site.until_status(key, 401, "/load")
        assert await statuses(site, key, "") == [401, 401]


async def test_keys_outlast_a_crash_and_a_corrupt_database(router, tmp_path):
    site = site_of(router)
    await router.start("serve", "--admin-secret", ADMIN)
    kept, revoked, later = [await site.issue(name, "") for name in ("kept", "revoked", "later")]
    await site.revoke("revoked")
    router.process.kill()
    await router.process.exited()
    files = [path for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert not any(kept[-20:].encode() in path.read_bytes() for path in files)
    (journal,) = (path for path in files if path.name == "issued-keys")
    journal.unlink()

    sharing = SharingSettings(f"sqlite:{journal.parent}")
    async with open_router(sharing=sharing) as site:  # From the database alone.
        assert await statuses(site, kept, revoked, "") == [200, 401, 401]
    for path in journal.parent.glob("store.sqlite3*"):
        path.write_bytes(b"garbage" * 1000)

    async with open_router(sharing=sharing) as site:  # From the journal alone.
        assert await statuses(site, kept, revoked, "") == [200, 401, 401]
        assert (await site.post_key("new", "")).status == 503
        for _ in range(2):
            refusal = await site.revoke("later")
            assert refusal.status == 503 and "in effect but not yet stored" in refusal.body
        assert await statuses(site, later) == [401] and list(await site.keys()) == ["kept"]
    journal.write_text("garbage")

    async with open_router(sharing=sharing) as site:
        assert await statuses(site, kept, "") == [401, 401]


async def test_replicas_with_valkey_keep_their_keys_through_its_loss(processes, tmp_path):
    valkey = await Valkey(processes).start()

    def replica(folder, *peers):
        sharing = SharingSettings(valkey.url, tuple(each.fleet.address for each in peers))
        return open_router(sharing=sharing, state_dir=str(tmp_path / folder))

    async with replica("first") as first, replica("second", first) as second:
        await until(lambda: not (first.fleet.server.store.error or second.fleet.server.store.error))
        kept, revoked = await first.issue("kept", ""), await first.issue("revoked", "")
        await second.until_status(revoked, 200)
        assert (await second.post_key("kept", "")).status == 400

        await valkey.kill()
        assert (await first.revoke("revoked")).status == 503
        await second.until_status(revoked, 401)

    async with replica("first") as first:
        assert await statuses(first, kept, revoked, "") == [200, 401, 401]
        async with replica("unaware") as unaware:  # As far as it can tell, the fleet has no keys.
            assert await statuses(unaware, "") == [200]
        async with replica("joining", first) as joining:
            await joining.until_status("", 401)
            assert await statuses(joining, kept, revoked) == [200, 401]

        await valkey.start()  # It is empty, and the router fills it again.

        async def can_issue():
            return (await first.post_key("new", "")).status != 503

        await until(can_issue)
        rows = first.fleet.server.store.table("keys")

        async def has_every_version():
            return len(await rows.keys("key/")) == 4

        await until(has_every_version)

    async with replica("empty") as second:
        await second.until_status("", 401)
        await second.until_status(kept, 200)
        assert await statuses(second, revoked) == [401]
