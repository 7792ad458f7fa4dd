"""Retries, the breaker and resumption."""

import asyncio
from random import Random

import pytest

from control_plane.jobs.retry_budget import RetryBudget
from data_plane.contract.failure import Failure
from data_plane.runtime.backoff import Backoff, JitteredWait
from tests.harness.scripted import Asked, Scripted, chat, counted, counting, greet, hang, raising
from tests.harness.waiting import until
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.admin_pb2 import DrainEngineRequest
from tokenplane.v1.error_pb2 import HttpReply
from tokenplane.v1.output_pb2 import Choice, Output
from tokenplane.v1.profile_pb2 import Abilities
from tokenplane.v1.request_pb2 import Progress, Request, Resume

BROKEN = Failure(error.REASON_ENGINE_FAILED, "out of memory")


async def begun_on(fleet, inference, first, *others, request=None, **first_settings):
    """A request that `first` has taken, with other engines attached beside it afterwards."""
    gate, script = asyncio.Event(), first.script

    async def gated(attempt):
        await gate.wait()
        await script(attempt)

    first.script = gated
    host = await fleet.add(first, name="first", **first_settings)
    asked = Asked(inference, request)
    await until(lambda: first.running)
    for number, engine in enumerate(others):
        await fleet.add(engine, name=f"other{number}")
    gate.set()
    return asked, host


async def test_a_retry_goes_to_another_engine(start, interface):
    fleet, bad = await start(), Scripted(raising(BROKEN))
    asked, _ = await begun_on(fleet, await interface(fleet), bad, Scripted())
    await asked
    assert (asked.said, asked.origin.engine, len(bad.attempts)) == ("hello", "other0", 1)


async def test_with_no_other_engine_the_same_one_is_tried_up_to_the_limit(start, interface):
    fleet, bad = await start(max_retries=4, retry_delay=0.001), Scripted(raising(BROKEN))
    await fleet.add(bad)
    asked = await Asked(await interface(fleet))
    assert (asked.failure.message, len(bad.attempts), asked.origin) == ("out of memory", 4, None)


def test_backoff_doubles_with_jitter():
    wait, runs = JitteredWait(1, 6, Random(1)), [[] for _ in range(20)]
    for slept in runs:
        backoff = Backoff(wait, slept.append)
        for _ in range(9):
            backoff.failed(BROKEN)
    for failures, ceiling in ((1, 1), (2, 2), (3, 4), (4, 6), (9, 6)):
        waits = {slept[failures - 1] for slept in runs}
        assert len(waits) == 20
        assert all(ceiling / 2 <= wait <= ceiling for wait in waits)


async def test_a_clients_error_is_never_retried_and_keeps_the_engines_reply(start, interface):
    reply = HttpReply(status=422, body=b'{"detail": "no"}')
    picky = Scripted(raising(Failure(error.REASON_INVALID_REQUEST, "no", "top_k", reply)))
    fleet = await start()
    await fleet.add(picky)
    asked = await Asked(await interface(fleet))
    assert (asked.failure.param, asked.failure.http, len(picky.attempts)) == ("top_k", reply, 1)


async def test_a_plain_request_is_retried_whole_after_half_an_answer(start, interface):
    fleet, half = await start(), Scripted(counting(stop_at=5, then=raising(BROKEN)))
    whole = Scripted(counting())
    asked, _ = await begun_on(
        fleet, await interface(fleet), half, whole, request=chat(stream=False)
    )
    await asked
    assert (asked.said, len(asked.outputs), asked.origin.engine) == (counted(), 1, "other0")


async def test_a_prompt_past_one_context_goes_to_a_larger_one(start):
    fleet = await start()
    small = Scripted(raising(Failure(error.REASON_CONTEXT_EXCEEDED, "long")), context_limit=100)
    large = Scripted(context_limit=1000)
    asked, _ = await begun_on(fleet, fleet.server.inference, small, large)
    assert (await asked).said == "hello"
    large.script = raising(Failure(error.REASON_CONTEXT_EXCEEDED, "longer"))
    assert (await Asked(fleet.server.inference)).failure.message == "longer"


async def test_client_errors_and_busy_never_trip_the_breaker(start):
    fleet, engine = await start(retry_delay=0), Scripted()
    await fleet.add(engine, name="e")
    busy = Failure(error.REASON_BUSY, "queue full", http=HttpReply(status=429))
    for failure in (Failure.invalid("bad"), busy):
        engine.script = raising(failure)
        for asked in [Asked(fleet.server.inference) for _ in range(50)]:
            assert (await asked).failure.message == failure.message
        assert fleet.plane.registry.engines["e"].state == "ready"
    engine.script = greet
    assert (await Asked(fleet.server.inference)).said == "hello"


async def test_a_tripped_engine_is_spared_until_a_probe_succeeds(start):
    fleet, bad = await start(breaker_failures=3, retry_delay=0, policy="round_robin"), Scripted()
    bad.script = raising(BROKEN)
    await fleet.add(bad, name="bad")
    await Asked(fleet.server.inference)
    seen = fleet.plane.registry.engines["bad"]
    assert seen.state == "tripped"
    await fleet.add(Scripted(), name="good")
    for asked in [Asked(fleet.server.inference) for _ in range(20)]:
        assert (await asked).origin.engine == "good"
    assert len(bad.attempts) <= 4  # Three faults, and at most one probe.

    bad.script = greet

    async def probed():
        return (await Asked(fleet.server.inference)).origin.engine == "bad"

    await until(probed)
    assert seen.state == "ready"


def test_the_retry_budget_runs_out_and_refills():
    budget = RetryBudget(0)
    assert sum(budget.withdraw(0) for _ in range(1000)) == 100
    for _ in range(51):
        budget.deposit()
    assert sum(budget.withdraw(1) for _ in range(1000)) == 10 + 10


async def test_a_storm_of_failures_is_not_tripled(start):
    fleet, bad = await start(retry_delay=0), Scripted(raising(BROKEN))
    await fleet.add(bad)
    for asked in [Asked(fleet.server.inference) for _ in range(1000)]:
        assert (await asked).outcome == "engine_failed"
    assert 1100 <= len(bad.attempts) < 2000


@pytest.mark.parametrize("death", ["dies", "stalls", "fails", "shuts down"])
async def test_an_answer_survives_its_engine(start, interface, death):
    fleet = await start(idle_timeout=1 if death == "stalls" else 100)
    first = Scripted(counting(stop_at=5, then=raising(BROKEN) if death == "fails" else hang))
    second = Scripted(counting())
    asked, host = await begun_on(fleet, await interface(fleet), first, second)
    await until(lambda: asked.said.startswith(counted(5)))
    if death == "dies":
        host.task.cancel()
    elif death == "shuts down":
        host.stop()
    await asked
    assert (asked.outcome, asked.said, asked.origin.engine) == ("ok", counted(), "first")
    (progress,) = second.attempts[0].resume.choices
    assert (progress.text, progress.token_ids) == (counted(5), [0, 1, 2, 3, 4])
    assert second.attempts[0].seed == first.attempts[0].seed


async def test_an_answer_waits_for_its_only_engine_to_come_back(start):
    fleet = await start()
    asked, host = await begun_on(fleet, fleet.server.inference, Scripted(counting(stop_at=5)))
    await asked.says(counted(5))
    host.task.cancel()
    await until(lambda: not fleet.plane.registry.engines)
    await fleet.add(Scripted(counting()))
    assert (await asked).said == counted()


async def test_a_resumed_answer_keeps_its_id_and_says_its_role_once(start):
    def opening(id, then):
        async def script(attempt):
            choice = Choice(role="assistant", text=id)
            attempt.output(Output(id=id, created=len(id), choices=[choice], verbatim=True))
            await then(attempt)

        return Scripted(script)

    fleet = await start()
    first, second = opening("a", raising(BROKEN)), opening("bb", greet)
    asked, _ = await begun_on(fleet, fleet.server.inference, first, second)
    heads = [(each.id, each.created, each.choices[0].role) for each in (await asked).outputs]
    assert heads == [("a", 1, "assistant"), ("a", 1, "")]


@pytest.mark.parametrize(
    ("settings", "other", "why"),
    [
        ({"resume": False}, {}, "resumption is off"),
        ({}, {"weights_version": "v2"}, "no other engine can continue"),
    ],
)
async def test_what_cannot_be_resumed_fails_visibly(start, settings, other, why):
    fleet, second = await start(**settings), Scripted(counting(), **other)
    first = Scripted(counting(stop_at=5, then=raising(BROKEN)))
    asked, _ = await begun_on(fleet, fleet.server.inference, first, second)
    assert why in (await asked).failure.message
    assert (asked.said, second.attempts) == (counted(5), [])


@pytest.mark.parametrize(
    "output",
    [
        Output(choices=[Choice(tool_calls_json="{")]),
        Output(choices=[Choice(message_extra_json='{"audio": "hmm"}')]),
        Output(raw=b"data: {}\n\n"),
    ],
)
async def test_output_that_cannot_be_compared_is_never_spliced(start, output):
    async def script(attempt):
        attempt.output(output)
        raise BROKEN

    fleet, second = await start(), Scripted()
    asked, _ = await begun_on(fleet, fleet.server.inference, Scripted(script), second)
    assert ((await asked).outcome, second.attempts) == ("cannot_resume", [])


async def test_a_request_that_kills_engines_is_given_up(start):
    async def deadly(attempt):
        await attempt.send("x", 1)
        raise Failure(error.REASON_ENGINE_LOST, "crashed")

    fleet, engines = await start(max_resumptions=2), [Scripted(deadly) for _ in range(6)]
    for engine in engines:
        await fleet.add(engine)
    asked = await Asked(fleet.server.inference)
    assert "given up after 3 engines" in asked.failure.message
    assert sum(len(engine.attempts) for engine in engines) == 3


async def test_a_grpc_client_resumes_by_itself(start):
    fleet = await start()
    await fleet.add(Scripted(counting()), weights_version="v1")
    progress = Progress(text=counted(7), token_ids=range(7))
    body = chat(resume=Resume(choices=[progress], weights_version="v1", seed=5)).chat
    outputs = [output async for output in fleet.inference.StreamChat(body)]
    assert "".join(choice.text for each in outputs for choice in each.choices) == "7 8 9 "
    assert (outputs[0].origin.seed, outputs[-1].usage.completion_tokens) == (5, 10)


async def test_a_relayed_stream_is_retried_as_it_was(start):
    async def accepting(attempt):
        attempt.accept(200, "text/event-stream")
        raise BROKEN

    fleet, relays = await start(), {"abilities": Abilities(relay_paths=["/generate"])}
    request = Request(stream=True, relay={"path": "/generate", "body": b"{}"})
    second = Scripted(**relays)
    asked, _ = await begun_on(
        fleet, fleet.server.inference, Scripted(accepting, **relays), second, request=request
    )
    assert ((await asked).outcome, second.attempts[0].request.relay.body) == ("ok", b"{}")


async def test_a_refusal_does_not_wait_for_a_larger_engine_that_is_drained(start):
    fleet = await start()
    await fleet.add(Scripted(context_limit=1000), name="large")
    await fleet.admin.DrainEngine(DrainEngineRequest(name="large"))
    too_long = Failure(error.REASON_CONTEXT_EXCEEDED, "long")
    await fleet.add(Scripted(raising(too_long), context_limit=100))
    assert (await Asked(fleet.server.inference)).outcome == "context_exceeded"


async def test_time_on_an_engine_that_shuts_down_is_no_waiting_time(start):
    fleet = await start(max_waiting_time=100)
    asked, host = await begun_on(fleet, fleet.server.inference, Scripted(hang))
    asked.call.waits.since -= 100
    host.stop()
    await host.task
    await fleet.add(Scripted())
    assert (await asked).said == "hello"


async def test_engines_that_are_slow_to_say_busy_do_not_pass_a_request_on_forever(start):
    async def slowly_busy(attempt):
        await asyncio.sleep(0.1)
        raise Failure(error.REASON_BUSY, "full")

    fleet = await start(max_waiting_time=0.3)
    for _ in range(2):
        await fleet.add(Scripted(slowly_busy))
    assert (await Asked(fleet.server.inference)).outcome == "unavailable"


async def test_an_answer_cut_after_its_last_token_still_finishes(start):
    async def all_but_the_end(attempt):
        await counting()(attempt)
        raise BROKEN

    fleet = await start()
    asked, _ = await begun_on(
        fleet, fleet.server.inference, Scripted(all_but_the_end), Scripted(counting())
    )
    assert [each.choices[0].finish_reason for each in (await asked).outputs] == ["stop"]


async def test_engines_that_die_before_they_resume_use_up_no_retries(start):
    lost = raising(Failure(error.REASON_ENGINE_LOST, "crashed"))
    scripts = [counting(stop_at=5, then=lost), lost, lost, lost, counting()]
    fleet = await start(max_retries=1, retry_delay=0)
    for _ in range(5):
        await fleet.add(Scripted(lambda attempt: scripts.pop(0)(attempt)))
    assert ((await Asked(fleet.server.inference)).said, scripts) == (counted(), [])
