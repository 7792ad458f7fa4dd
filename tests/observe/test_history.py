"""What an operator can find out afterwards: events, a request's timeline, and rates."""

import asyncio
import re

import pytest

from control_plane.observe.events import merged
from control_plane.observe.history import History
from control_plane.observe.rates import finalize
from data_plane.contract.failure import Failure
from data_plane.contract.names import UNKNOWN_MODEL
from tests.app.rig import Router
from tests.harness.scripted import Scripted, counted, counting, raising
from tests.harness.waiting import until
from tests.routing.rig import Rig, ask
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_INVALID_REQUEST
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND


def observed(**control):
    rig = Rig(control=control)
    rig.plane.usage.wall = rig.clock.now
    return rig, History(rig.plane)


def sentences(history):
    events = [pb.FleetEvent(replicas=["here"]) for _ in history.log.events]
    for copy, event in zip(events, history.log.events, strict=True):
        copy.MergeFrom(event)
    return [event.description for event in merged(events)]


def test_the_life_of_an_engine_is_reported_with_its_causes():
    rig, history = observed()
    rig.clock.advance(60)
    rig.add("a")
    rig.beat("a", condition={"drained": True, "drain_reason": "new driver"})
    rig.beat("a", condition={})
    rig.beat("a", profile={"name": "a", "models": [{"name": "m"}], "weights_version": "v2"})
    for number in range(50):
        if (sent := rig.send(ask(f"q{number}"))).job.running:
            sent.refuse(REASON_ENGINE_FAILED)
        sent.job.cancel()
    rig.remove("a")
    assert sentences(history) == [
        "a joined with m",
        "a was drained: new driver",
        "a is ready again: it was drained",
        "a was reloaded: it has the weights v2",
        "a tripped: it failed too many requests in a row, the last with: no",
        "a was lost with 0 requests running: gone",
    ]
    rig.clock.advance(800)
    assert list(history.engines.lost) == ["a"]
    rig.clock.advance(200)
    assert not history.engines.lost


def test_a_timeline_says_what_was_waited_for():
    rig, history = observed()
    rig.add("a", capacity=1)
    first, second = rig.send(), rig.send(ask(request_id="second"))
    rig.clock.advance(3)
    (timeline,) = history.timelines("second", "here")
    assert timeline.outcome == "waiting"
    first.finish()
    rig.clock.advance(1)
    second.finish(prompt_tokens=9, cached_tokens=4, completion_tokens=1)
    (timeline,) = history.timelines("second", "here")
    (wait,), (attempt,) = timeline.waits, timeline.attempts
    assert (wait.reason, wait.duration.seconds) == (pb.WAIT_REASON_BUSY, 3)
    assert (attempt.engine, attempt.cached_tokens, timeline.first_token.seconds) == ("a", 4, 4)


def test_failed_and_slow_requests_outlast_a_flood_of_others():
    rig, history = observed()
    rig.add("a")
    rig.send(ask(request_id="usual")).finish()
    rig.send(ask(request_id="failed")).refuse(REASON_INVALID_REQUEST)
    slow = rig.send(ask(request_id="slow"))
    rig.clock.advance(20)
    slow.finish()
    for _ in range(5001):
        rig.send().finish()
    assert [len(history.timelines(name, "")) for name in ("usual", "failed", "slow")] == [0, 1, 1]


def test_slow_and_failed_requests_are_listed():
    rig, history = observed()
    rig.add("a")

    def listed(kind=pb.TIMELINE_FILTER_UNSPECIFIED, model="", limit=20):
        query = pb.ListTimelinesRequest(filter=kind, model=model, limit=limit)
        return [timeline.request_id for timeline in history.list_timelines(query, "")]

    rig.send(ask(request_id="usual")).finish()
    slow, running = (rig.send(ask(name, request_id=name)) for name in ("slow", "running"))
    flex = rig.send(ask(request_id="flex", priority=PRIORITY_BACKGROUND))
    rig.clock.advance(5)
    slow.finish()
    flex.finish()
    rig.clock.advance(1)
    running.first_token()
    rig.send(ask(request_id="failed")).refuse(REASON_INVALID_REQUEST)
    rig.clock.advance(1)
    rig.send(ask(request_id="unknown", model="gone"))
    assert listed() == ["unknown", "failed", "slow"]
    assert listed(pb.TIMELINE_FILTER_FAILED) == ["unknown", "failed"]
    assert listed(model="gone") == listed(limit=1) == ["unknown"]
    assert listed(pb.TIMELINE_FILTER_SLOWEST) == ["running", "slow", "usual"]
    running.finish()
    rig.clock.advance(400)
    assert listed(pb.TIMELINE_FILTER_SLOWEST) == [] != listed()
    rig.clock.advance(3600)
    assert listed() == []


def test_requests_for_unknown_models_are_counted_under_a_bounded_number_of_names():
    rig, history = observed()
    rig.add("a")
    rig.clock.advance(5)
    for number in range(100):
        rig.send(ask(model=f"org/model-{number % 50}"))
    counts = history.rates.recent(UNKNOWN_MODEL, 300).unknown_models
    assert counts == {f"org/model-{number}": 2 for number in range(8)} | {"(other)": 84}


def test_a_first_token_counts_when_it_comes_and_for_an_hour():
    rig, history = observed(request_timeout_secs=1e6, pause_timeout=1e6)
    rig.add("a")
    sent = [rig.send(ask(f"q{number}")) for number in range(100)]
    for each in sent:
        rig.clock.advance(0.01)
        each.first_token()
    finalize(recent := history.rates.recent("m", 300))
    assert (recent.requests, recent.first_token.count) == (0, 100)
    latency = recent.first_token
    assert [latency.p50, latency.p95] == pytest.approx([0.5, 0.95], rel=0.05)
    for each in sent:
        each.finish()
    rig.clock.advance(3500)
    assert sum(period.requests for period in history.rates.periods("m", 3600, 60)) == 100
    rig.clock.advance(200)
    assert not history.rates.by_model


async def test_a_retry_and_a_kill_show_in_the_log_the_events_and_the_timeline(processes):
    router, prompt = Router(processes), "a confidential question"
    await router.start("serve", "--policy", "round_robin")
    events = processes.tokenplane("events", "--control-plane", router.address)
    out_of_memory = raising(Failure(REASON_ENGINE_FAILED, f"CUDA out of memory in {prompt}"))

    async def fail_once(attempt):
        first.script = counting(stop_at=5)
        await out_of_memory(attempt)

    try:
        first = await router.add("first", Scripted(fail_once))
        (dying,) = router._hosts.values()
        answer = await router.begin_chat(content=prompt, prompt_cache_key="chat-7")
        await router.add("second", Scripted(counting()))
        dying.cancel()
        await asyncio.wait([dying])
        router._hosts = {host: task for host, task in router._hosts.items() if task is not dying}
        assert (await answer).text == counted()
        await events.says("resumed 1 answer of first")
        assert "first was lost with 1 request running: " in events.output
        status = (await router.cli("status")).stdout
        assert "1 ready, 1 lost" in status and "first was lost at " in status

        timeline = (
            await router.cli("request", id := (await answer).headers["x-request-id"])
        ).stdout
        assert "  session   chat-7\n" in timeline
        tries = re.findall(r"(\w+) had .* sent (\d+) .*; (\w+)", timeline)
        assert tries == [
            ("first", "0", "engine_failed"),
            ("first", "5", "engine_lost"),
            ("second", "6", "ok"),
        ]
        line = await until(lambda: re.search(f"request id={id}.*", router.process.output))
        for text in (timeline, line[0]):
            assert "CUDA out of memory" in text and "confidential" not in text
        (model,) = (await router.http("/api/v1/history?span=600s")).json["models"]
        assert sum(period["resumptions"] for period in model["periods"]) == 1
        assert id in (await router.cli("request", "--slowest")).stdout
        unknown = await router.cli("request", "absent")
        assert unknown.returncode and "no recent request has the id 'absent'" in unknown.stderr
    finally:
        await router.close()
