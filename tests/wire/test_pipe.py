"""An engine in the control plane's process, whose link passes objects instead of frames."""

import asyncio

import pytest

from data_plane.contract.failure import StartupError
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from tests.harness.fleet import Fleet
from tests.harness.scripted import Asked, Scripted, chat, counted, counting
from tests.harness.waiting import until


@pytest.fixture
async def fleet():
    async with Fleet() as fleet:
        yield fleet


@pytest.fixture
async def inside(fleet):
    tasks = []

    async def add(engine):
        settings = LinkSettings(name="inside")
        host = EngineHost(engine, settings, open_stream=fleet.server.open_stream)
        tasks.append(asyncio.create_task(host.run()))
        await until(lambda: host.has_attached)
        return tasks[-1]

    yield add
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_request_that_waited_for_the_engine_is_answered(fleet, inside):
    asked = Asked(fleet.server.inference, chat("x" * (1 << 20)))
    await inside(Scripted(counting()))
    assert (await asked).said == counted()


async def test_pauses_and_cancellations_reach_the_engine(fleet, inside):
    await inside(engine := Scripted(counting(stop_at=3)))
    asked = Asked(fleet.server.inference)
    asked.call.pause()
    await until(lambda: engine.attempts and engine.attempts[0].paused)
    asked.call.unpause()
    await asked.says(counted(3))
    asked.call.cancel()
    await until(lambda: not engine.running)
    await fleet.idle()


async def test_a_retry_gets_the_request_without_the_first_engines_changes(fleet, inside):
    async def tamper(attempt):
        attempt.request.chat.messages[0].content = "changed"
        await asyncio.Future()

    hosting = await inside(Scripted(counting(stop_at=3, then=tamper)))
    await (asked := Asked(fleet.server.inference)).says(counted(3))
    await fleet.add(other := Scripted(counting()), name="other")
    hosting.cancel()
    assert (await asked).said == counted()
    assert other.attempts[0].prompt_text == "hi"


async def test_a_replaced_engine_stops_and_its_answer_continues(fleet, inside):
    hosting = await inside(first := Scripted(counting(stop_at=3)))
    await (asked := Asked(fleet.server.inference)).says(counted(3))
    await fleet.add(Scripted(counting()), name="inside")
    with pytest.raises(StartupError, match="another engine attached"):
        await hosting
    assert (await asked).said == counted()
    assert not first.running


async def test_a_sinks_exception_ends_the_link_and_does_not_reach_the_engine(fleet, inside):
    async def send_and_note(attempt):
        attempt.text("a")
        sent.append(True)

    sent, hosting = [], await inside(Scripted(send_and_note))
    Asked(fleet.server.inference).delta = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await hosting
    assert sent and not fleet.plane.registry.engines
