"""REST under /api/v1, through the whole product."""

import asyncio
import json
import signal

import pytest

from data_plane.simulated.text import answer_text
from tests.harness.waiting import until
from tests.ops.served import ADMIN_SECRET, CLIENT_KEY, Served, chat


@pytest.fixture(scope="module", params=[0, 1], ids=["own facade", "worker"])
def served(request, shared_processes):
    served = Served(shared_processes, "--workers", request.param)
    served.simulated("rack/one", "--step-time", 0.005)
    asyncio.run(served.has("rack/one"))
    return served


async def test_a_chat_comes_plain_or_streamed(served):
    body, options = chat(sampling={"maxTokens": 4}), {"secret": CLIENT_KEY}
    async with served.open(
        "/api/v1/chat", body, headers={"x-request-id": "r1"}, **options
    ) as reply:
        assert (await reply.json())["choices"][0]["text"] == answer_text("Hello", 4)
        assert reply.headers["x-request-id"] == "r1"
        assert reply.headers["x-tokenplane-engine"] == "rack/one"
    lines = (await served.text("/api/v1/chat:stream", body, **options)).splitlines()
    choices = [each for line in lines for each in json.loads(line)["result"]["choices"]]
    assert "".join(each.get("text", "") for each in choices) == answer_text("Hello", 4)


async def test_an_operator_drains_and_resumes(served):
    for action, state in (("drain", "drained"), ("resume", "ready")):
        reply = await served.rest(f"engines/rack%2Fone:{action}", {})
        assert (reply["scope"], reply["engine"]["state"]) == ("SCOPE_FLEET", state)
    async with served.open("/api/v1/engines/absent:drain", {}) as reply:
        assert reply.status == 404
        assert "absent" in (await reply.json())["message"]


async def test_each_route_wants_its_own_secret_and_no_other_sites_page(served):
    for path, options, status, code in (
        ("engines", {"secret": CLIENT_KEY}, 401, 16),
        ("models", {"secret": "wrong"}, 401, 16),
        ("engines", {"secret": ADMIN_SECRET, "headers": {"sec-fetch-site": "cross-site"}}, 403, 7),
    ):
        async with served.open(f"/api/v1/{path}", **options) as reply:
            assert (reply.status, (await reply.json())["code"]) == (status, code)


async def test_a_client_that_leaves_frees_its_lease(served):
    async def leases():
        return (await served.engines())["rack/one"]["leases"]

    async def none_left():
        return not await leases()

    body = chat(sampling={"maxTokens": 100_000})
    asking = asyncio.create_task(served.rest("chat", body, secret=CLIENT_KEY))
    await until(leases)
    asking.cancel()
    await until(none_left)


async def test_the_openapi_page_has_both_apis(served):
    page = json.loads(await served.text("/openapi.json"))
    assert {"/v1/chat/completions", "/api/v1/engines/{name}:drain"} <= page["paths"].keys()
    assert "tokenplane.v1.EngineStatus" in page["components"]["schemas"]


async def test_an_open_watch_does_not_hold_up_a_stop(processes):
    served = Served(processes, "--timeout-graceful-shutdown", 600)
    await served.has()
    async with served.open("/api/v1/engines:watch") as watch:
        served.process.send_signal(signal.SIGTERM)
        assert await served.process.exited() == 0
        assert "result" in json.loads((await watch.text()).splitlines()[0])
