"""Keys that are issued by API, on one router and its facades."""

import asyncio
import itertools
import time
from urllib.parse import quote

import pytest

from control_plane.services.keys.issued import IssuedKeys
from data_plane.access.keys import Access, bearer
from data_plane.access.settings import AccessSettings, TeamSettings
from data_plane.contract.failure import Failure, StartupError
from tests.harness.waiting import until
from tests.keys.rig import ADMIN, TEAMS
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED
from tokenplane.v1.inference_pb2 import MultiplexRequest
from tokenplane.v1.key_pb2 import KeyRecord

FUTURE = "2999-01-01T00:00:00Z"


async def test_a_key_works_from_its_creation_to_its_revocation(site):
    created = (await site.post_key("alice", expireTime=FUTURE)).json
    key, other = created["key"], await site.issue("bob")
    assert (created["name"], created["team"], created["expireTime"]) == ("alice", "search", FUTURE)
    assert [await site.status(x) for x in (key, key[:-1], "", ADMIN)] == [200, 401, 401, 401]
    listed = await site.keys()
    assert (listed["alice"]["state"], listed["alice"]["expireTime"]) == ("active", FUTURE)
    assert not listed["bob"].get("expireTime") and "key" not in listed["bob"]

    assert (await site.revoke("alice")).status == 200
    assert "revoked" in (await site.chat(key)).body
    assert (await site.status(key), await site.status(other)) == (401, 200)
    assert list(await site.keys()) == ["bob"]
    assert (await site.revoke("alice")).status == 404
    events = (await site.http("GET", "/api/v1/events")).json["events"]
    assert [x["cause"] for x in events if x["kind"] == "EVENT_KIND_KEY_CHANGED"] == [
        "the key 'alice' was created in the team 'search'",
        "the key 'bob' was created in the team 'search'",
        "the key 'alice' was revoked",
    ]
    stored = b"".join([x async for _, x in site.fleet.server.store.table("keys").items()])
    assert b"alice" in stored and key[-20:].encode() not in stored


async def test_only_the_admin_manages_keys(site):
    key = await site.issue("alice")
    calls = ("POST", ""), ("GET", ""), ("DELETE", "/alice"), ("POST", "/alice:expire")
    for (method, path), secret in itertools.product(calls, (key, "")):
        assert (await site.http(method, f"/api/v1/keys{path}", secret)).status == 401
    assert await site.status(key) == 200


async def test_an_expired_key_is_refused_and_can_be_extended(site):
    key = await site.issue("alice")
    assert (await site.http("POST", "/api/v1/keys/alice:expire", body={})).status == 200
    refusal = await site.chat(key)
    assert refusal.status == 401 and "expired at" in refusal.body
    assert (await site.keys())["alice"]["state"] == "expired"
    await site.http("POST", "/api/v1/keys/alice:expire", body={"expireTime": FUTURE})
    assert await site.status(key) == 200


async def test_a_key_has_its_own_limits_within_its_teams(sites):
    site = await sites.router(team=(TeamSettings("search", per_key_tokens_per_day=1),))
    by_default = await site.issue("alice")
    unlimited = await site.issue("bob", limits={"tokensPerDay": 0})
    own = await site.issue("carol", limits={"tokensPerDay": 0, "requestsPerMinute": 1})
    for key, second in (by_default, 429), (unlimited, 200), (own, 429):
        assert [await site.status(key), await site.status(key)] == [200, second]


async def test_an_invalid_key_is_refused_with_the_cause(sites):
    site = await sites.router(api_key=("name=listed,key=secret", "unnamed"))
    await site.issue("taken")
    bad_names = "", " a", "a\nb", "a/b", "a:expire", "..", "x" * 129, "a\u202eb"
    for fields, cause in [
        *(({"name": name}, "needs a name") for name in bad_names),
        ({"name": "taken"}, "already a key"),
        ({"name": "listed"}, "config file has a key"),
        ({"name": "key2"}, "config file has a key"),
        ({"name": "ads", "team": ""}, "has a team of that name"),
        ({"name": "anonymous", "team": ""}, "reserved"),
        ({"name": "a", "team": "serch"}, "did you mean search"),
        ({"name": "a", "expireTime": "2001-01-01T00:00:00Z"}, "in the past"),
        ({"name": "a", "expireTime": "1970-01-01T00:00:00Z"}, "between the years"),
        ({"name": "a", "limits": {"tokensPerDay": 2**63}}, "at most"),
    ]:
        reply = await site.post_key(**fields)
        assert reply.status == 400 and cause in reply.body, (fields, reply.body)
    assert list(await site.keys()) == ["taken"]
    assert "remove it there" in (await site.revoke("listed")).body
    assert await site.status("secret") == 200


async def test_unusual_names_can_be_issued_and_revoked(site):
    for name in "zoë@example.com", "<b>a b", "100%25?#", "ads":
        key = await site.issue(name)
        assert await site.status(key) == 200 and name in await site.keys()
        assert (await site.revoke(quote(name, safe=""))).status == 200
        assert await site.status(key) == 401


async def test_concurrent_calls_issue_a_name_once(site):
    replies = await asyncio.gather(*(site.post_key("alice") for _ in range(5)))
    assert sorted(reply.status for reply in replies) == [200, 400, 400, 400, 400]


async def test_revoking_the_last_key_leaves_the_router_closed(sites):
    site = await sites.router(team=())
    assert await site.status("") == 200
    key = await site.issue("alice", team="")
    assert await site.status("") == 401
    await site.revoke("alice")
    site.reload(team=())
    assert await site.status("") == await site.status(key) == 401


async def test_a_reused_name_inherits_neither_responses_nor_spent_limits(site):
    first = await site.issue("alice", team="", limits={"tokensPerDay": 1})
    made = await site.http("POST", "/v1/responses", first, {"model": "m", "input": "Hello"})
    path = f"/v1/responses/{made.json['id']}"
    assert (await site.http("GET", path, first)).status == 200
    await site.revoke("alice")
    second = await site.issue("alice", team="", limits={"tokensPerDay": 1})
    assert (await site.http("GET", path, second)).status == 404
    assert (await site.status(first), await site.status(second)) == (401, 200)
    site.reload(api_key=("name=alice,key=third",))
    assert (await site.http("GET", path, "third")).status == 404


async def test_the_config_file_suspends_the_keys_that_it_contradicts(site):
    keys = {"a": await site.issue("a", "ads"), "b": await site.issue("b")}
    keys |= {"c": await site.issue("c", ""), "d": await site.issue("d")}
    assert [await site.status(key) for key in keys.values()] == [200] * 4
    site.reload(team=(TeamSettings("search"), TeamSettings("c")), api_key=("name=b,key=secret",))
    assert [await site.status(key) for key in keys.values()] == [401, 401, 401, 200]
    assert "has no team 'ads'" in (await site.chat(keys["a"])).body
    assert [x["state"] for x in (await site.keys()).values()] == ["suspended"] * 3 + ["active"]
    assert any("3 API keys are suspended" in problem for problem in await site.problems())
    site.reload()
    assert [await site.status(key) for key in keys.values()] == [200] * 4
    assert not any("suspended" in problem for problem in await site.problems())


async def test_a_change_to_a_team_applies_to_its_issued_keys(site):
    assert await site.status(key := await site.issue("alice")) == 200
    site.reload(team=(TeamSettings("search", models=("other",)),))
    assert await site.status(key) == 404


async def test_issued_keys_count_as_teams_with_private_caches(site):
    access, key = site.fleet.access, await site.issue("alice")
    assert not access.has_other_private_team(access.client(key))
    await site.issue("bob", "ads")
    site.reload()
    assert access.has_other_private_team(access.client(key))


@pytest.mark.parametrize("own", [{}, {"api_key": ("secret",)}, {"team": TEAMS}])
async def test_a_separate_facade_follows_revocation_and_expiry(sites, own):
    site = await sites.router(api_key=("secret",))
    facade = await sites.facade(site, **own)
    revoked, expired = await site.issue("alice"), await site.issue("bob")
    for key in revoked, expired, "secret":
        assert await facade.status(key) == (await facade.http("GET", "/load", key)).status == 200
    await facade.revoke("alice")
    await facade.http("POST", "/api/v1/keys/bob:expire", body={})
    for key in revoked, expired, "wrong", "":
        assert await facade.status(key) == 401
        await facade.until_status(key, 401, "/load")  # The facade alone guards this route.
    assert (await facade.http("GET", "/load", ADMIN)).status == 200


async def test_a_facade_does_not_cache_a_key_beyond_its_expiry(sites, site, monkeypatch):
    key = await site.issue("alice", expireTime="2200-01-01T00:00:00Z")
    facade = await sites.facade(site)
    assert (await facade.http("GET", "/load", key)).status == 200
    monkeypatch.setattr(time, "time", lambda: 8e9)
    assert (await facade.http("GET", "/load", key)).status == 401


async def test_a_facade_with_keys_stays_closed_in_front_of_an_open_router(sites):
    facade = await sites.facade(await sites.router(team=()), api_key=("secret",))
    for key, status in ("secret", 200), ("tp-api-unknown", 401), ("eyJ.a.b", 401), ("", 401):
        assert await facade.status(key) == status


async def test_an_open_router_accepts_any_placeholder_key(sites):
    site = await sites.router(team=())
    for each, key in itertools.product((site, await sites.facade(site)), ("tp-api-x", "eyJ.a.b")):
        assert await each.status(key) == 200


async def test_a_stream_that_was_opened_with_a_revoked_key_starts_no_call(site):
    stream = site.fleet.inference.Multiplex(metadata=bearer(await site.issue("alice")))

    async def end_of(id):
        request = {"completion": {"prompts": [{"text": "Hello"}]}}
        await stream.write(MultiplexRequest(starts=[{"id": id, "request": request}]))
        while True:
            for event in (await stream.read()).step.events:
                if event.HasField("end"):
                    return event.end

    assert not (await end_of(1)).HasField("error")
    await site.revoke("alice")
    assert Failure.from_status((await end_of(2)).error).reason == REASON_UNAUTHENTICATED
    stream.cancel()


@pytest.mark.parametrize("is_separate", [False, True])
async def test_an_answer_that_outlasts_its_key_is_completed_and_stored(sites, site, is_separate):
    facade = await sites.facade(site) if is_separate else site
    key, colleague = await site.issue("alice"), await site.issue("bob")
    site.engine.flowing.clear()
    body = {"model": "m", "input": "Hello"}
    answer = asyncio.create_task(facade.http("POST", "/v1/responses", key, body))
    await until(lambda: site.engine.running)
    await site.http("POST", "/api/v1/keys/alice:expire", body={})
    site.engine.flowing.set()
    path = f"/v1/responses/{(await answer).json['id']}"
    assert (await facade.http("GET", path, colleague)).json["status"] == "completed"
    assert (await facade.http("GET", path, key)).status == 401


async def test_a_delegated_credential_lasts_as_long_as_its_key(sites):
    site = await sites.router(api_key=("name=listed,key=secret",))
    access, key = site.fleet.access, await site.issue("alice")
    issued, listed = (access.delegated(access.reference(f"junk\n{x}")) for x in (key, "secret"))
    assert (access.client(issued).name, access.client(listed).name) == ("alice", "listed")
    assert await site.status(issued.partition(":")[0] + ":" + access.reference("secret")) == 401
    await site.revoke("alice")
    site.reload()
    assert await site.status(issued) == await site.status(listed) == 401


def test_versions_merge_to_the_same_result_in_any_order():
    versions = [KeyRecord(sha256=b"x", name="a", revision=n, revoked=n == 2) for n in (1, 2, 3)]
    for order in itertools.permutations(versions):
        issued = IssuedKeys(Access())
        issued.merge([*order, *order])
        assert issued.log[-1] == versions[1] and not issued.unrevoked()


def test_teams_without_keys_may_listen_beyond_loopback_and_admit_nobody():
    access = Access(AccessSettings(team=TEAMS, admin_secret=ADMIN))
    access.require("0.0.0.0", "api_key", "admin_secret")
    with pytest.raises(Failure):
        access.client("")
    with pytest.raises(StartupError, match="set --admin-secret"):
        Access(AccessSettings(team=TEAMS), generate=True).require("0.0.0.0", "admin_secret")
    with pytest.raises(StartupError, match=r"--api-key.*\[\[team\]\]"):
        Access(AccessSettings(admin_secret=ADMIN)).require("0.0.0.0", "api_key")
