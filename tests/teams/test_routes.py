"""Splits and fallbacks."""

import json
from collections import Counter

import pytest

from control_plane.admission.conversation import conversation_of
from control_plane.settings import RouteSettings
from data_plane.codec.requests import decode_request
from data_plane.contract.failure import Failure
from tests.facade.wire import CHAT
from tests.harness.scripted import Asked, Scripted, chat, counted, counting, raising
from tests.routing.rig import Rig, ask, caller, text
from tokenplane.v1.error_pb2 import (
    REASON_CONTEXT_EXCEEDED,
    REASON_ENGINE_FAILED,
    REASON_INVALID_REQUEST,
    REASON_UNSUPPORTED,
)

ASK = {"model": "pub", "messages": [{"role": "user", "content": "hi"}]}
FALLS_BACK = (RouteSettings("pub", {"main": 1}, ("spare",)),)


def rig_with(*models, capacity=0, **route):
    """Each model has one engine of its own name."""
    rig = Rig(control={"route": (RouteSettings("pub", **route),)}, max_waiting_time=30)
    for name in models:
        rig.add(name, model=name, capacity=capacity)
    rig.clock.advance(60)
    return rig


def sides(share):
    rig = rig_with("old", "new", split={"old": 100 - share, "new": share})
    return [rig.send(ask(model="pub", session=f"s{n}")).finish().engine for n in range(1000)]


def test_a_split_follows_its_weights_and_a_rising_canary_gives_no_conversation_back():
    few, half = sides(10), sides(50)
    assert Counter(few)["new"] == pytest.approx(100, abs=30)
    assert Counter(half)["new"] == pytest.approx(500, abs=50)
    assert ("new", "old") not in zip(few, half, strict=True)
    assert set(sides(100)) == {"new"}


def test_a_conversation_is_known_by_its_opening():
    def known_as(system, *turns):
        roles = zip(["system", *["user", "assistant"] * 2], (system, *turns), strict=False)
        body = {"messages": [{"role": role, "content": said} for role, said in roles]}
        return conversation_of(decode_request("chat", json.dumps(body).encode()))

    assert known_as("9:00", "a") == known_as("9:01", "a", "b", "c") != known_as("9:00", "z")


def test_a_model_that_is_down_is_passed_over_at_once():
    rig = rig_with("main", "spare", split={"main": 1}, fallback=("absent", "spare"))
    assert rig.send(ask(model="pub")).finish().engine == "main"
    rig.beat("main", condition={"drained": True})
    assert rig.send(ask(model="pub")).engine == "spare"
    rig.beat("main", condition={})
    assert rig.send(ask(model="pub")).engine == "main"


def test_a_request_that_has_waited_too_long_goes_to_the_fallback_and_not_to_the_canary():
    split = {"main": 1e6, "canary": 1}
    rig = rig_with("main", "canary", "spare", capacity=1, split=split, fallback=("spare",))
    first, second = (rig.send(ask(model="pub")) for _ in range(2))
    rig.clock.advance(4.9)
    assert (first.engine, second.engine) == ("main", "")
    rig.clock.advance(0.2)
    assert second.engine == "spare"


def rig_with_contexts(**limits):
    """A route from `main` to the other models, each with one slot and this context size."""
    route = RouteSettings("pub", {"main": 1}, tuple(limits)[1:])
    rig = Rig(control={"route": (route,), "max_retries": 1})
    for name, limit in limits.items():
        rig.add(name, model=name, context_limit=limit, capacity=1)
    rig.clock.advance(60)
    return rig


def send_long(rig):
    return rig.send(ask(text("long", 10_000), model="pub"))


@pytest.mark.parametrize("reason", [REASON_CONTEXT_EXCEEDED, REASON_UNSUPPORTED])
@pytest.mark.parametrize("is_main_down", [False, True])
def test_a_fallback_that_cannot_serve_the_request_is_passed_over(reason, is_main_down):
    rig = rig_with_contexts(main=128_000, small=2_000, large=128_000)
    rig.beat("main", condition={"drained": is_main_down})
    sent = send_long(rig)
    if not is_main_down:
        sent.refuse(REASON_ENGINE_FAILED)
    rig.clock.advance(0.01)
    assert sent.engine == "small"
    sent.refuse(reason)
    rig.clock.advance(0.01)
    assert (sent.finish().engine, sent.failure) == ("large", None)


def test_a_waiting_request_returns_from_a_fallback_that_is_too_small():
    rig = rig_with_contexts(main=128_000, small=2_000)
    first, second = send_long(rig), send_long(rig)
    rig.clock.advance(5.1)
    assert second.engine == "small"
    second.refuse(REASON_CONTEXT_EXCEEDED)
    rig.clock.advance(5.1)
    first.finish()
    assert (second.finish().engine, second.failure) == ("main", None)


def test_the_client_learns_that_its_prompt_is_too_long_for_its_model_or_for_all_that_are_left():
    rig = rig_with_contexts(main=4_000, large=8_000)
    for is_main_down in (False, True):
        rig.beat("main", condition={"drained": is_main_down})
        (sent := send_long(rig)).refuse(REASON_CONTEXT_EXCEEDED)
        assert sent.failure.reason == REASON_CONTEXT_EXCEEDED


def test_a_team_with_a_route_cannot_name_the_models_behind_it():
    rig, team = rig_with("main", split={"main": 1}), caller("t", models=["pub"])
    assert rig.send(ask(model="pub"), team).engine == "main"
    assert rig.send(ask(model="main"), team).failure.label == "unknown_model"


def test_a_refusal_tells_down_from_busy():
    rig = rig_with("busy", "down", capacity=1)
    rig.beat("down", condition={"drained": True})
    _, busy, down = (rig.send(ask(model=name)) for name in ("busy", "busy", "down"))
    rig.clock.advance(40)
    assert "are busy" in busy.failure.message and "is up" not in busy.failure.message
    assert "is up" in down.failure.message and "are busy" not in down.failure.message


def test_demand_is_counted_in_engines_also_for_a_model_with_none():
    rig = rig_with("main", "spare", capacity=4, split={"absent": 1}, fallback=("spare",))
    assert rig.plane.demands() == {"absent": 0, "main": 0, "spare": 0}
    for _ in range(10):
        rig.send(ask(model="main"))
    rig.send(ask(model="pub")).finish()
    demands = rig.plane.demands()
    assert demands["main"] == 2.5 and 0 < demands["absent"] < 1
    rig.clock.advance(61)
    assert rig.plane.demands()["absent"] == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_request_falls_back_and_the_reply_names_the_model(start_site, stream):
    site = await start_site(route=FALLS_BACK, retry_delay=0)
    await site.add(Scripted(raising(Failure(REASON_ENGINE_FAILED, "no memory")), "main"))
    await site.add(Scripted(model="spare"))
    async with site.http.post(CHAT, json=ASK | {"stream": stream}) as reply:
        assert (reply.status, reply.headers["x-tokenplane-model"]) == (200, "spare")
        assert '"model":"spare"' in await reply.text()
    _, listed = await site.get("/v1/models")
    assert [model["id"] for model in listed["data"]] == ["main", "pub", "spare"]


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (counting(stop_at=3, then=raising(Failure(REASON_ENGINE_FAILED, "no"))), counted(3)),
        (raising(Failure(REASON_INVALID_REQUEST, "no")), ""),
    ],
)
async def test_neither_a_begun_answer_nor_a_bad_request_falls_back(start, script, said):
    fleet, spare = await start(route=FALLS_BACK, retry_delay=0), Scripted(model="spare")
    await fleet.add(Scripted(script, "main"), name="main")
    await fleet.add(spare, name="spare")
    asked = await Asked(fleet.server.inference, chat(model="pub"))
    assert asked.failure and asked.said == said and not spare.attempts
