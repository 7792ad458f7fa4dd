import asyncio

import pytest

from data_plane.contract.failure import Failure
from tests.harness.scripted import Asked, Scripted, greet, hang, raising
from tests.harness.waiting import until
from tokenplane.v1.admin_pb2 import ListEnginesRequest
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED
from tokenplane.v1.output_pb2 import Choice, Output
from tokenplane.v1.profile_pb2 import Abilities, Transfer

BROKEN = Failure(REASON_ENGINE_FAILED, "broken")


async def prefill(attempt):
    attempt.hold(b"%d" % attempt.leg.handle)
    attempt.usage(9, 1, cached_tokens=4)


async def pair(fleet, first=prefill, second=greet, together=False, **profile):
    engines = []
    for role, script in (("prefill", first), ("decode", second)):
        transfer = Transfer(method="kv", together=together, contact=f"at {role}")
        engines.append(Scripted(script, transfers=[transfer], **profile))
        engines[-1].host = await fleet.add(engines[-1], name=role, role=role)
    return engines


def first_time(script, afterwards):
    calls = []

    async def either(attempt):
        calls.append(attempt)
        await (script if len(calls) == 1 else afterwards)(attempt)

    return either


async def test_decode_is_reserved_first_and_gets_the_ticket(start):
    async def checking(attempt):
        assert decode.host.links[0].reservations
        assert [each.leases for each in fleet.plane.registry.engines.values()] == [1, 1]
        await prefill(attempt)

    fleet = await start(max_retries=1)
    source, decode = await pair(fleet, checking)
    asked = await Asked(fleet.server.inference)
    assert (asked.said, asked.origin.engine) == ("hello", "decode")
    ours, theirs = source.attempts[0].leg, decode.attempts[0].leg
    assert (ours.partner, theirs.partner, ours.handle) == ("at decode", "at prefill", theirs.handle)
    assert (theirs.ticket, theirs.prefill_usage.cached_tokens) == (b"%d" % ours.handle, 4)
    await until(lambda: source.released == [(theirs.ticket, True)])


@pytest.mark.parametrize("together", [False, True])
async def test_a_prefill_refusal_is_final_and_keeps_its_status(start, together):
    async def accepting(attempt):
        attempt.accept()
        attempt.output(Output(choices=[Choice(role="assistant")]))
        await hang(attempt)

    async def refusing(attempt):
        await until(lambda: decode.running or not together)
        raise Failure.invalid("too long")

    fleet = await start()
    source, decode = await pair(fleet, refusing, accepting, together)
    asked = await Asked(fleet.server.inference)
    assert (asked.failure.message, asked.origin) == ("too long", None)
    assert (len(source.attempts), len(decode.attempts)) == (1, int(together))
    await until(lambda: not decode.running and not decode.host.links[0].reservations)


@pytest.mark.parametrize("failing", ["prefill", "decode"])
async def test_when_one_leg_fails_the_other_is_cancelled_and_the_handle_is_new(start, failing):
    async def failing_later(attempt):
        await until(lambda: source.attempts and decode.attempts)
        raise BROKEN

    fleet = await start()
    scripts = (failing_later, hang) if failing == "prefill" else (hang, failing_later)
    source, decode = await pair(
        fleet, first_time(scripts[0], prefill), first_time(scripts[1], greet), together=True
    )
    assert (await Asked(fleet.server.inference)).said == "hello"
    await until(lambda: len(source.attempts) > 1 and not source.running and not decode.running)
    assert len({attempt.leg.handle for attempt in source.attempts}) == 2


async def test_a_spent_ticket_is_released_and_prefill_is_redone(start):
    fleet = await start()
    source, _ = await pair(fleet, second=first_time(raising(BROKEN), greet))
    assert (await Asked(fleet.server.inference)).said == "hello"
    await until(lambda: [picked_up for _, picked_up in source.released] == [False, True])
    await until(lambda: fleet.plane.totals.stranded == 1)


async def test_a_client_that_leaves_between_the_legs_frees_the_kv(start):
    fleet = await start()
    source, decode = await pair(fleet, second=hang)
    asked = Asked(fleet.server.inference)
    await until(lambda: decode.running)
    asked.call.cancel()
    await until(lambda: source.released and not decode.running)
    assert not source.host.links[0].holds


async def test_held_kv_expires(start):
    async def brief(attempt):
        attempt.hold(b"t", expiry=0.01)

    fleet = await start()
    source, _ = await pair(fleet, brief, hang)
    asked = Asked(fleet.server.inference)
    await until(lambda: source.released == [(b"t", False)])
    asked.call.cancel()


async def test_prefill_is_not_cancelled_because_decode_was_quicker(start):
    finish, finished = asyncio.Event(), []

    async def slow(attempt):
        await finish.wait()
        finished.append(attempt)

    fleet = await start()
    await pair(fleet, slow, together=True)
    assert (await Asked(fleet.server.inference)).said == "hello"
    finish.set()
    await until(lambda: finished)


async def test_with_no_prefill_engine_left_decode_works_alone(start):
    fleet = await start()
    source, decode = await pair(fleet, hang, abilities=Abilities(works_alone=True))
    asked = Asked(fleet.server.inference)
    await until(lambda: source.running)
    source.host.task.cancel()
    assert ((await asked).said, decode.attempts[0].leg) == ("hello", None)
    (status,) = (await fleet.admin.ListEngines(ListEnginesRequest())).engines
    assert status.without_partner


async def test_a_prefill_engines_missing_feature_is_reported_at_once(start):
    fleet = await start()
    await pair(fleet, raising(Failure(REASON_UNSUPPORTED, "no such route")))
    assert (await Asked(fleet.server.inference)).failure.message == "no such route"
