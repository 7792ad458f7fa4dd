"""What a team's clients see, with the official SDKs and over both transports of a facade."""

import hashlib
import json

import pytest

from data_plane.access.settings import TeamSettings
from tests.facade.engines import Scripted
from tests.facade.wire import CHAT
from tests.harness.agents import APIS, ERRORS, Agents
from tests.harness.scripted import counting, hang
from tests.harness.waiting import until

KEYS = (
    f"name=ann,team=red,key_sha256={hashlib.sha256(b'ann').hexdigest()}",
    "name=bob,team=red,key=bob",
    "name=eve,key=eve",
)
ASK = {"model": "default", "messages": [{"role": "user", "content": "hi"}]}


def of(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def with_red(start_site):
    return lambda **red: start_site(api_key=KEYS, team=(TeamSettings("red", **red),))


async def usage(site):
    await site.idle()
    counts = "requests", "promptTokens", "outputTokens"
    rows = (await site.get("/api/v1/usage"))[1]["usage"]
    return {row["team"]: [int(row[name]) for name in counts] for row in rows}


async def test_other_models_are_neither_listed_nor_served(with_red):
    site = await with_red(models=("small",))
    for name in ("small", "large"):
        await site.add(Scripted(models=[{"name": name}]))
    for key, names in (("ann", ["small"]), ("eve", ["large", "small"])):
        _, listed = await site.get("/v1/models", headers=of(key))
        assert [model["id"] for model in listed["data"]] == names
    assert (await site.get("/v1/models/large", headers=of("ann")))[0] == 404
    status, body = await site.call("POST", CHAT, json=ASK | {"model": "large"}, headers=of("ann"))
    assert status == 404 and body["error"]["message"].endswith("the fleet has: small")
    assert (await site.call("POST", CHAT, json=ASK, headers=of("ann")))[1]["model"] == "small"


@pytest.mark.parametrize("path", [CHAT, "/api/v1/chat"])
async def test_replies_and_refusals_say_what_is_left(with_red, path):
    site = await with_red(requests_per_minute=2)
    await site.add(Scripted())
    seen = []
    for key in ("ann", "bob", "ann", "eve"):
        async with site.http.post(path, json=ASK, headers=of(key)) as reply:
            seen.append((reply.status, reply.headers.get("x-ratelimit-remaining-requests")))
            if reply.status == 429:
                assert "the team 'red' may send 2 a minute" in await reply.text()
                assert 1 < int(reply.headers["retry-after"]) <= 30
    assert seen == [(200, "1"), (200, "0"), (429, "0"), (200, None)]


async def test_every_api_is_charged_by_the_engines_counts(with_red):
    site = await with_red(tokens_per_day=21)
    await site.add(Scripted(abilities={}))
    async with Agents(site.url, "ann") as agents:
        for api in APIS:
            await agents.ask(api, "hi")
        assert await usage(site) == {"red": [3, 12, 9]}
        for api in APIS:
            with pytest.raises(ERRORS, match="tokens_per_day") as refused:
                await agents.ask(api, "hi")
            assert refused.value.status_code == 429


async def test_an_abandoned_stream_is_charged_for_its_prompt_and_what_was_written(with_red):
    async def script(attempt):
        attempt.count_prompt(777)
        await counting(stop_at=5, then=hang)(attempt)

    site = await with_red()
    await site.add(Scripted(script))
    async with site.http.post(CHAT, json=ASK | {"stream": True}, headers=of("bob")) as reply:
        await reply.content.readuntil(b'"4 "')
    await until(lambda: usage(site))
    assert await usage(site) == {"red": [1, 777, 5]}


async def test_a_teams_keys_share_their_stored_responses(with_red):
    site = await with_red()
    await site.add(Scripted(abilities={}))
    body = json.dumps({"model": "default", "input": "hi"})
    _, made = await site.call("POST", "/v1/responses", data=body, headers=of("ann"))
    path = f"/v1/responses/{made['id']}"
    assert [(await site.get(path, headers=of(key)))[0] for key in ("bob", "eve")] == [200, 404]
