"""Admission, models, cancellation, time limits and slow readers."""

import asyncio
import gc
from random import Random

import grpc
import pytest

from control_plane.jobs.job import Job
from data_plane.contract.failure import Failure
from tests.harness.scripted import Asked, Scripted, chat, counted, counting, greet, hang, raising
from tests.harness.waiting import until
from tokenplane.v1.engine_pb2 import Heartbeat
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Abilities, Load, Model, Profile


@pytest.mark.parametrize("stream", [True, False])
async def test_a_cancel_reaches_a_silent_engine(start, interface, stream):
    fleet, engine = await start(), Scripted(hang)
    await fleet.add(engine, name="e")
    asked = Asked(await interface(fleet), chat(stream=stream))
    await until(lambda: engine.running)
    asked.call.cancel()
    await until(lambda: not engine.running)
    await fleet.idle()
    assert (len(engine.attempts), asked.ending) == (1, None)


async def test_a_deadline_reaches_a_silent_engine(start, interface):
    fleet, engine, request = await start(), Scripted(hang), chat(stream=False)
    await fleet.add(engine)
    request.timeout.FromMilliseconds(300)
    assert (await Asked(await interface(fleet), request)).outcome == "timeout"
    await until(lambda: not engine.running)


async def test_a_grpc_deadline_reaches_a_silent_engine(start):
    fleet, engine = await start(), Scripted(hang)
    await fleet.add(engine)
    with pytest.raises(grpc.aio.AioRpcError) as failed:
        await fleet.inference.Chat(chat().chat, timeout=1)
    assert failed.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    await until(lambda: engine.attempts and not engine.running)


async def test_only_the_silent_request_meets_a_time_limit(start):
    done = asyncio.Event()

    async def script(attempt):
        if attempt.prompt_text == "silent":
            await hang(attempt)
        if attempt.prompt_text == "steady":
            while not done.is_set():
                await attempt.send(".")
                await asyncio.sleep(0.02)
        else:
            await attempt.send(".")
            await done.wait()

    fleet = await start(first_token_timeout=1, idle_timeout=1, max_retries=2, resume=False)
    await fleet.add(Scripted(script, abilities=Abilities(silent_when_plain=True)))
    steady, silent, stalled = (
        Asked(fleet.server.inference, chat(word)) for word in ("steady", "silent", "stalled")
    )
    plain = Asked(fleet.server.inference, chat("long and plain", stream=False))
    assert "--first-token-timeout" in (await silent).failure.message
    assert "--idle-timeout" in (await stalled).failure.message
    done.set()
    assert ((await steady).outcome, (await plain).outcome) == ("ok", "ok")


async def test_a_tool_parser_may_hold_text_back(start):
    fleet = await start(idle_timeout=0.2, resume=False)
    await fleet.add(Scripted(counting(stop_at=1)))
    with_tools = Asked(fleet.server.inference, chat(tools_json="[{}]"))
    await with_tools.says(counted(1))
    assert (await Asked(fleet.server.inference)).outcome == "timeout"
    assert with_tools.ending is None
    with_tools.call.cancel()


async def test_the_total_limit_ends_any_request(start):
    fleet = await start(request_timeout_secs=0.2)
    await fleet.add(Scripted(hang, abilities=Abilities(silent_when_plain=True)))
    asked = await Asked(fleet.server.inference, chat(stream=False))
    assert "--request-timeout-secs" in asked.failure.message


async def endless_if_asked(attempt):
    while attempt.prompt_text == "endless":
        await attempt.send("x" * 2000)
    await counting()(attempt)


async def test_a_slow_reader_pauses_only_its_own_request(start):
    fleet, engine = await start(), Scripted(endless_if_asked)
    await fleet.add(engine)
    unread = fleet.inference.StreamChat(chat("endless").chat)
    await until(lambda: engine.attempts and engine.attempts[0].paused)
    assert (await Asked(fleet.server.inference)).said == counted()
    while engine.attempts[0].paused:
        await unread.read()
    unread.cancel()
    await until(lambda: not engine.running)


async def test_a_pause_crosses_both_hops_and_ends_at_its_limit(start, interface):
    fleet, engine = await start(pause_timeout=1), Scripted(counting(stop_at=1))
    await fleet.add(engine)
    asked = Asked(await interface(fleet))
    await asked.says(counted(1))
    for step, paused in ((asked.call.pause, True), (asked.call.unpause, False)):
        step()
        await until(lambda paused=paused: engine.attempts[0].paused == paused)
    asked.call.pause()
    assert "--pause-timeout" in (await asked).failure.message


async def test_past_max_concurrency_a_request_is_refused_at_once(start, interface):
    fleet, engine = await start(max_concurrency=2), Scripted(hang)
    await fleet.add(engine)
    inference = await interface(fleet)
    held = [Asked(inference) for _ in range(2)]
    assert "--max-concurrency" in (await Asked(inference)).failure.message
    await until(lambda: engine.running == 2)
    held[0].call.cancel()
    engine.script = greet
    assert (await Asked(inference)).said == "hello"
    held[1].call.cancel()


async def test_after_any_mix_of_endings_all_counts_are_zero(start, interface):
    scripts = {
        "fine": counting(),
        "refused": raising(Failure.invalid("no")),
        "failed": raising(Failure(REASON_ENGINE_FAILED, "oops")),
        "cut": counting(stop_at=3, then=raising(RuntimeError("cut"))),
        "silent": hang,
        "stalled": counting(stop_at=3),
    }
    fleet, rng = await start(retry_delay=0.02), Random(3)
    engines = [Scripted(lambda each: scripts[each.prompt_text](each), capacity=8) for _ in range(2)]
    for engine in engines:
        await fleet.add(engine)
    inference = await interface(fleet)
    requests = [chat(rng.choice(list(scripts)), rng.random() < 0.5) for _ in range(200)]
    for asked in [Asked(inference, request) for request in requests]:
        await asyncio.sleep(rng.random() * 0.002)  # Spreads the cancels over the phases.
        asked.call.cancel()
    await until(lambda: fleet.plane.totals.requests and not fleet.plane.jobs)
    await fleet.idle()
    await until(lambda: not any(engine.running for engine in engines))
    assert (await Asked(inference, chat("fine"))).said == counted()

    def kept():
        gc.collect()
        return [
            each
            for each in gc.get_objects()
            if type(each) is Job and each._context is fleet.plane._context
        ]

    assert len(kept()) <= 2  # The two that this function still names.


async def test_reported_load_leaves_the_leases_alone(start):
    fleet, engine = await start(), Scripted(hang)
    host = await fleet.add(engine, name="e")
    seen = fleet.plane.registry.engines["e"]
    held = [Asked(fleet.server.inference) for _ in range(10)]
    host.links[0].heartbeats.pending = Heartbeat(load=Load(running=3))
    host.links[0].heartbeats.beat()
    await until(lambda: seen.load.running == 3)
    assert seen.leases == 10
    for asked in held:
        asked.call.cancel()
    assert seen.leases == 0


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"sampling": {"n": 5000}}, "n"),
        ({"sampling": {"truncate_prompt_tokens": 101}}, "truncate_prompt_tokens"),
        ({"resume": {"choices": [{"index": 4}]}}, "resume"),
    ],
)
async def test_what_no_engine_could_take_is_refused_by_name(start, fields, param):
    fleet, engine = await start(), Scripted(context_limit=100)
    await fleet.add(engine)
    asked = await Asked(fleet.server.inference, chat(**fields))
    assert (asked.outcome, asked.failure.param, engine.attempts) == ("invalid_request", param, [])


async def test_models_are_found_by_name_alias_or_default(start):
    fleet, engine = await start(), Scripted(model="org/local")
    await fleet.add(engine, served_model_name=("public=org/local", "second"))

    async def ask(model):
        asked = await Asked(fleet.server.inference, chat(model=model))
        return asked.failure.label if asked.failure else asked.origin.model

    assert {await ask(name) for name in (None, "default", "public", "second", "org/local")} == {
        "public"
    }
    assert {attempt.model for attempt in engine.attempts} == {"org/local"}
    await fleet.add(Scripted(model="other"))
    assert [await ask(name) for name in ("other", "nope", None)] == [
        "other",
        "unknown_model",
        "invalid_request",
    ]


async def test_the_default_model_catches_unknown_names(start):
    fleet = await start(default_model="b")
    for model in "ab":
        await fleet.add(Scripted(model=model))
    for model in ("gpt-4", None):
        assert (await Asked(fleet.server.inference, chat(model=model))).origin.model == "b"


async def test_an_empty_fleet_waits_for_an_engine(start):
    fleet = await start()
    asked = Asked(fleet.server.inference, chat(model="m"))
    await fleet.add(Scripted())
    assert (await asked).said == "hello"


async def test_a_model_that_is_away_waits_and_one_that_is_gone_does_not(start):
    fleet, changing = await start(max_waiting_time=2.2), Scripted(model="old")
    assert (await Asked(fleet.server.inference)).outcome == "unavailable"
    await fleet.add(changing)
    (await fleet.add(Scripted(model="away"))).task.cancel()
    changing.report.profile(Profile(models=[Model(name="new")]))
    await until(lambda: [model.name for model in fleet.plane.registry.served()] == ["new"])
    outcomes = [Asked(fleet.server.inference, chat(model=name)) for name in ("away", "old")]
    assert [(await each).outcome for each in outcomes] == ["unavailable", "unknown_model"]


async def test_a_waiting_request_outlasts_a_moment_without_its_model(start):
    fleet, engine = await start(), Scripted()
    await fleet.add(engine, name="e")
    engine.report.health("restarting")
    await until(lambda: fleet.plane.registry.engines["e"].halted)
    asked = Asked(fleet.server.inference)
    engine.report.profile(Profile())
    engine.report.profile(engine.profile)
    engine.report.health("")
    assert (await asked).said == "hello"
