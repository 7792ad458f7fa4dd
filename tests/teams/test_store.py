"""Replicas that share a real Valkey."""

import asyncio
import signal
import time

import pytest

from control_plane.store.settings import SharingSettings
from control_plane.teams.calendar import name_of
from data_plane.access.settings import TeamSettings
from tests.app.rig import Router
from tests.harness.scripted import Asked, Scripted, hang
from tests.harness.waiting import until
from tests.teams.rig import Traffic
from tokenplane.v1.admin_pb2 import GetFleetRequest
from tokenplane.v1.usage_pb2 import GetUsageRequest


@pytest.fixture
def replica(valkey, start):
    async def replica(engine=None, **limits):
        fleet = await start(
            sharing=SharingSettings(valkey.url),
            api_key=("key=k,team=t",),
            team=(TeamSettings("t", **limits),),
        )
        await fleet.add(engine or Scripted(), name=f"engine-{fleet.port}")
        return fleet

    return replica


def ask(fleet):
    return Asked(fleet.server.inference, None, "k")


@pytest.mark.parametrize(
    "limit", [{"requests_per_minute": 60}, {"tokens_per_minute": 120}, {"tokens_per_day": 120}]
)
async def test_three_replicas_keep_one_limit(replica, limit):
    """Each request takes two tokens, so each of these limits is worth 60 of them."""
    fleets, began = [await replica(**limit) for _ in range(3)], time.monotonic()
    outcomes = []
    for _ in range(50):
        outcomes += [asked.outcome for asked in await asyncio.gather(*map(_ended, fleets))]
    refill = 0 if "tokens_per_day" in limit else time.monotonic() - began
    one_seconds_traffic = len(outcomes) / (time.monotonic() - began)
    assert 57 <= outcomes.count("ok") <= 60 + refill + max(6, min(one_seconds_traffic, 15))
    assert set(outcomes) == {"ok", "over_limit"}


async def _ended(fleet):
    return await ask(fleet)


async def test_running_requests_count_on_every_replica_until_they_end(replica):
    one, two = await replica(Scripted(hang), max_concurrency=1), await replica(max_concurrency=1)

    async def is_refused(expected):
        return ((await ask(two)).outcome == "over_limit") == expected

    held = ask(one)
    await until(lambda: is_refused(True))
    held.call.cancel()
    await until(lambda: is_refused(False))


async def test_one_sequential_client_never_exceeds_a_concurrency_of_one(replica, monkeypatch):
    monkeypatch.setattr("control_plane.queue.limit_wait.REPLICA_GRACE_SECONDS", 30)
    fleets = [await replica(max_concurrency=1) for _ in range(2)]
    assert {(await ask(fleets[number % 2])).outcome for number in range(40)} == {"ok"}


async def test_a_replica_that_starts_later_finds_the_limit_used(replica):
    first = await replica(requests_per_minute=2)
    assert [(await ask(first)).outcome for _ in range(2)] == ["ok", "ok"]
    later = await replica(requests_per_minute=2)
    await until(lambda: later.plane.quotas.by_account)
    assert (await ask(later)).outcome == "over_limit"


async def test_usage_in_format_1_is_reported_and_counts_against_limits(replica, client):
    """These bytes are what release 0.2.0 writes. Never change them."""
    today = name_of(int(time.time() // 86_400))
    await client.set("tokenplane:format", "1")
    await client.hset(f"tokenplane:usage:{today}", '["0123abcd","t","m"]', "[3,100,40,20]")
    fleet = await replica(tokens_per_day=120)
    (row,) = (await fleet.admin.GetUsage(GetUsageRequest())).usage
    assert (row.day, row.team, row.model, row.requests) == (today, "t", "m", 3)
    assert (row.prompt_tokens, row.cached_tokens, row.output_tokens) == (100, 40, 20)
    assert (await ask(fleet)).outcome == "over_limit"


@pytest.mark.parametrize("is_shared", [True, False])
async def test_the_overview_agrees_with_the_usage_after_each_replica_has_restarted(
    start, valkey, tmp_path, is_shared
):
    async def replica(number, peer=None):
        url = valkey.url if is_shared else f"sqlite:{tmp_path}/{number}"
        return await start(
            sharing=SharingSettings(url, peer=(peer.address,) if peer else ()),
            api_key=("key=k,team=t",),
            team=(TeamSettings("t", tokens_per_day=3000, tokens_per_month=9000),),
        )

    for number in range(2):
        old = await replica(number)
        await old.add(Scripted())
        for _ in range(3):
            await ask(old)
        await old.server.stop()
    admin = (await replica(1, peer=await replica(0))).admin

    async def of_both():
        reply = await admin.GetFleet(GetFleetRequest())
        return len(reply.replicas) == 2 and not reply.usage_partial and reply

    (team,) = (await until(of_both)).teams
    (row,) = (await admin.GetUsage(GetUsageRequest())).usage
    assert (team.requests_today, team.tokens_today) == (row.requests, row.charged_tokens) == (6, 12)
    assert (team.tokens_per_day, team.tokens_per_month, team.tokens_this_month) == (3000, 9000, 12)


async def test_a_frozen_store_holds_up_no_request(replica, valkey):
    fleet = await replica(requests_per_minute=3)
    valkey.process.send_signal(signal.SIGSTOP)
    assert [(await ask(fleet)).outcome for _ in range(4)] == [*["ok"] * 3, "over_limit"]
    overview = await fleet.admin.GetFleet(GetFleetRequest())
    assert overview.teams[0].requests_today == 3
    assert "only the time since each replica started" in overview.usage_partial
    valkey.process.send_signal(signal.SIGCONT)


async def test_valkey_is_killed_and_comes_back_empty_under_streams(processes, valkey):
    routers = one, two = Router(processes), Router(processes)
    await asyncio.gather(*(each.start("serve", "--store", valkey.url) for each in routers))
    await one.add("a"), await two.add("b")

    async def answer():
        assert all([(await each.chat()).text for each in routers])

    async def store_is(state):
        scrapes = [(await each.http("/metrics")).body for each in routers]
        return all(f"tokenplane_store_up {state}.0" in scrape for scrape in scrapes)

    async def has_all():
        reply = (await two.http("/api/v1/usage")).json
        counted = sum(int(row["requests"]) for row in reply["usage"])
        return reply["fromStore"] and counted == 2 * len(traffic.answers) + 1

    async def is_shared():
        return (await two.http(f"/v1/responses/{stored['id']}")).status == 200

    try:
        async with Traffic(answer) as traffic:
            await valkey.kill()
            await until(lambda: store_is(0))
            assert "cannot use the store" in (await one.cli("status")).stdout
            stored = (await one.http("/v1/responses", {"model": "m", "input": "hi"})).json
            await traffic.more()
            await valkey.start()
            await until(lambda: store_is(1))
            await traffic.more()
        await until(is_shared)
        one.process.terminate()
        await one.process.exited()
        await until(has_all)
    finally:
        await one.close(), await two.close()
