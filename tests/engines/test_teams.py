"""Private caches, and what an abandoned stream is charged, on real vLLM and SGLang."""

import pytest

from data_plane.access.settings import TeamSettings
from tests.engines.servers.sglang import ADMIN_KEY
from tests.harness.waiting import until
from tokenplane.v1.admin_pb2 import ResetSchedulerRequest
from tokenplane.v1.usage_pb2 import GetUsageRequest

pytestmark = pytest.mark.parametrize("engine", ["vllm", "sglang"], indirect=True)

KEYS = ("name=ann,team=red,key=ann", "name=bob,team=red,key=bob", "name=eve,key=eve")
MESSAGES = [{"role": "user", "content": "Our plan is to sell umbrellas in Bergen. " * 20}]


@pytest.fixture
async def teams(start_rig, engine):
    rig = await start_rig(api_key=KEYS, team=(TeamSettings("red"),))
    await rig.attach(engine, upstream_admin_key=ADMIN_KEY)
    return rig


def request(key, **fields):
    return {"headers": {"x-api-key": key}, "model": "default", "messages": MESSAGES, **fields}


async def usage_of(rig, key):
    async with rig.open(**request(key, max_tokens=1)) as reply:
        return (await reply.json())["usage"]


async def test_a_private_cache_serves_its_team_and_no_other(teams):
    await usage_of(teams, "eve")  # Whichever tests ran before, the shared cache is not empty.
    assert not (await teams.fleet.admin.ResetScheduler(ResetSchedulerRequest())).not_cleared
    usages = [await usage_of(teams, key) for key in ("ann", "eve", "bob")]
    first, other, fellow = [
        (each.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for each in usages
    ]
    assert first == 0 and other < 8 and fellow > 64  # A probe may have cached the first few.


async def test_relayed_requests_have_a_private_cache_too(start_rig, engine):
    rig = await start_rig(api_key=KEYS, team=(TeamSettings("red"),), facade={"agent_apis": "relay"})
    await rig.attach(engine)
    for path, field, limit in (
        ("/v1/messages", "messages", "max_tokens"),
        ("/v1/responses", "input", "max_output_tokens"),
    ):
        body = {field: [{"role": "user", "content": f"{path} {MESSAGES[0]['content']}"}], limit: 16}
        hits = []
        for key in ("ann", "eve", "bob"):
            reply = await rig.ask(path, headers={"x-api-key": key}, model="default", **body)
            assert reply.status == 200, reply.raw
            hits.append(rig.endings[-1].usage.cached_tokens)
        assert hits[1] < 64 < hits[2], path


async def test_an_abandoned_stream_is_charged_what_the_engine_did(teams):
    prompt_tokens = (await usage_of(teams, "eve"))["prompt_tokens"]
    async with teams.open(**request("ann", stream=True, max_tokens=500, ignore_eos=True)) as reply:
        for _ in range(10):
            await reply.content.readuntil(b"\n\n")

    async def charged():
        rows = (await teams.fleet.admin.GetUsage(GetUsageRequest())).usage
        return next((row for row in rows if row.team == "red"), None)

    row = await until(charged)
    assert row.prompt_tokens == pytest.approx(prompt_tokens, rel=0.02)
    assert 9 <= row.output_tokens < 100
