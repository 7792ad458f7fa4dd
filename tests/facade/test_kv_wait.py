"""What clients and operators see of a request that waits for KV memory."""

import asyncio
import io
import json
import logging

import pytest

from control_plane.observe.metrics import Metrics
from control_plane.observe.request_log import RequestLog
from control_plane.routing.kv.size_estimate import Prediction
from data_plane.runtime.budget import Budget
from data_plane.runtime.log_stream import LogStream
from tests.harness.agents import Agents
from tests.harness.scripted import Scripted
from tests.harness.waiting import until
from tests.routing.rig import text

LIVE, COLD = text("live", 30_000), text("cold", 20_000)


def body(content, stream=True):
    return {"messages": [{"role": "user", "content": content}], "stream": stream}


@pytest.fixture
async def site(start_site):
    """A site whose engine is filled by a conversation that runs until `site.finish` is set."""
    site = await start_site(sse_comment_interval=0.05)
    site.finish = asyncio.Event()

    async def script(attempt):
        if attempt.prompt_text.endswith("slowly"):
            await site.finish.wait()
        await attempt.send("hello", 1)
        attempt.usage(0, 1)

    engine = await site.add(Scripted(script, kv_memory_tokens=40_000))
    [account] = site.fleet.plane.routing.targets_of(*site.fleet.plane.registry.engines.values())

    async def has_learned():
        await site.call("POST", "/v1/chat/completions", json=body(LIVE, stream=False))
        account.backlog.speed = 10_000  # No real engine computes a prompt in no time.
        return account.memory.idle_ttl.seconds

    for _ in range(2):  # Evicted tokens have twice returned and missed.
        account.memory.estimate.learn(Prediction(0, 10_000), 0, 0, 40_000)
    await until(has_learned)
    await site.connect(body(f"{LIVE} slowly"))
    await until(lambda: engine.running)
    return site


def is_waiting(site):
    return site.fleet.plane.scheduler.kv_shortages()


async def test_a_held_stream_gets_its_head_and_comments_and_then_its_answer(site, caplog):
    caplog.set_level(logging.INFO, "tokenplane.requests")
    plane, lines = site.fleet.plane, io.StringIO()
    metrics = Metrics(plane, LogStream(), Budget(site.fleet.process))
    plane.observers += [metrics, log := RequestLog(plane, lines, as_json=True)]
    async with site.http.post("/v1/chat/completions", json=body(COLD)) as reply:
        assert (reply.status, reply.content_type) == (200, "text/event-stream")
        for _ in range(2):
            assert await reply.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        assert 'tokenplane_kv_waiting{model="m"} 1.0' in metrics.text()
        assert 'tokenplane_kv_engines_needed{model="m"} 1.0' in metrics.text()
        log._report()
        [warning] = [each for each in caplog.records if each.levelno == logging.WARNING]
        assert warning.fields == {"model": "m", "waiting": 1, "more_engines_needed": 1}
        site.finish.set()
        rest = await reply.read()
    assert b"hello" in rest and rest.endswith(b"data: [DONE]\n\n")
    assert 'tokenplane_kv_waits_total{model="m"} 1.0' in metrics.text()
    log.close()
    assert json.loads(lines.getvalue().splitlines()[-1])["kv_wait_ms"] >= 50


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_the_official_sdks_read_a_stream_that_was_held(site, api):
    async with Agents(site.url) as agents:
        asking = asyncio.create_task(agents.ask(api, COLD))
        sinks = site.server.app.inference._open
        await until(lambda: any(sink._is_open for sink in sinks))
        site.finish.set()
        assert (await asking).said == ("", "hello", [])


async def test_an_error_after_the_head_is_an_event_and_a_unary_request_keeps_its_status(site):
    unary = asyncio.create_task(site.call("POST", "/v1/chat/completions", json=body(COLD, False)))
    await until(lambda: is_waiting(site))
    async with site.http.post("/v1/chat/completions", json=body(COLD)) as reply:
        for job in site.fleet.plane.waiting():
            job.check(float("inf"))
        last = (await reply.read()).split(b"data: ")[1]
    assert "--request-timeout-secs" in json.loads(last)["error"]["message"]
    assert (await unary)[0] == 504


async def test_a_client_that_leaves_waits_no_longer(site):
    async with site.http.post("/v1/chat/completions", json=body(COLD)) as reply:
        assert is_waiting(site)
        reply.close()
    await until(lambda: not is_waiting(site))
