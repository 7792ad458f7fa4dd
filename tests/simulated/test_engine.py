import asyncio

import pytest

from data_plane.contract.failure import Failure
from data_plane.simulated.engine import SimulatedEngine
from data_plane.simulated.settings import SimulatedSettings
from data_plane.simulated.text import VOCABULARY, answer, answer_text
from tests.harness.driver import driven, resume_after
from tests.harness.waiting import until
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL


def simulated(**settings):
    instant = {"step_time": 0, "prefill_rate": 0}
    return driven(SimulatedEngine(SimulatedSettings(**instant | settings)))


def test_no_token_comes_twice():
    assert len(set(answer("hello", VOCABULARY))) == VOCABULARY


async def test_it_says_that_it_is_simulated(caplog):
    async with simulated() as driver:
        assert driver.described.kind == "simulated"
    assert "simulated" in caplog.text


async def test_the_answer_follows_from_prompt_and_choice():
    async with simulated(answer_tokens=5) as driver:
        chat = await driver.ask(messages=[{"role": "user", "content": "hello there"}])
        many = await driver.ask(["a", "b"], n=2, max_tokens=3)
    assert (chat.text(), chat.finish_reason()) == (answer_text("hello there", 5), "stop")
    assert (chat.ending.usage.prompt_tokens, chat.ending.usage.completion_tokens) == (3, 5)
    for choice, prompt in enumerate("aabb"):
        assert many.text(choice) == answer_text(prompt, 3, choice)
        assert many.finish_reason(choice) == "length"
    assert many.ending.usage.completion_tokens == 12


async def test_it_resumes_after_any_delta():
    async with simulated() as driver:
        whole = await driver.ask("a", n=2, max_tokens=3)
        for cut in range(1, len(whole.deltas) + 1):
            before = whole.deltas[:cut]
            rest = await driver.ask("a", n=2, max_tokens=3, resume=resume_after(before))
            assert resume_after(before + rest.deltas) == resume_after(whole.deltas)
            assert rest.ending.usage == whole.ending.usage


async def test_the_cache_drops_the_tail_of_the_least_recent_prompt():
    async with simulated(cache_tokens=60) as driver:
        await driver.ask("a" * 160, hashes=[1, 2, 3, 4])
        await driver.ask("b" * 160, hashes=[5, 6, 7, 8])
        assert driver.cached == {1, 2, 5, 6, 7, 8}
        again = await driver.ask("a" * 160, hashes=[1, 2, 3, 4])
        assert again.ending.usage.cached_tokens == 20
        await driver.engine.clear_cache()
        assert not driver.cached


async def test_streams_go_on_between_the_chunks_of_a_long_prompt():
    async with simulated(chunk_tokens=10) as driver:
        running = driver.ask("a", max_tokens=10**6)
        await driver.ask("b" * 4000, max_tokens=1)
        assert 100 <= len(running.deltas) < 110
        await running.cancel()
        assert driver.engine.running == 0


@pytest.mark.parametrize(
    "slow",
    [{"step_time": 0.01}, {"step_time_per_request": 0.0125}, {"prefill_rate": 200}],
)
async def test_work_takes_at_least_its_set_time(slow):
    now = asyncio.get_running_loop().time
    async with simulated(**slow) as driver:
        began = now()
        await driver.ask("a" * 40, max_tokens=5)
        assert now() - began >= 0.045


async def test_a_paused_request_pauses_alone():
    async with simulated() as driver:
        paused = driver.ask("a", max_tokens=5)
        paused.attempt.paused = True
        await driver.ask("b", max_tokens=20)
        assert not paused.deltas
        paused.attempt.paused = False
        assert (await paused).text() == answer_text("a", 5)


async def test_a_silent_prefill_can_be_cancelled():
    async with simulated(prefill_rate=100, chunk_tokens=1) as driver:
        slow = driver.ask("a" * 40_000)
        await until(lambda: slow.was_accepted)
        await slow.cancel()
        assert (await driver.ask("b", max_tokens=1)).text() == answer_text("b", 1)


async def test_a_decode_leg_takes_over_from_a_prefill_leg():
    async with simulated() as prefill, simulated(prefill_rate=0.001) as decode:
        first = await prefill.ask("a", leg=Leg(role=ROLE_PREFILL))
        assert not first.deltas and prefill.engine.held == {first.ending.ticket}
        second = await decode.ask("a", leg=Leg(role=ROLE_DECODE, ticket=first.ending.ticket))
        assert second.text() == answer_text("a", 16) and second.ending.kv_bytes
        assert await prefill.engine.release(first.ending.ticket, True)
        assert not prefill.engine.held


async def test_bad_requests_are_refused_by_name():
    async with simulated(context_limit=10) as driver:
        with pytest.raises(Failure) as long:
            await driver.ask("a" * 40)
        with pytest.raises(Failure) as cold:
            await driver.ask("a", temperature=-1)
    assert (long.value.reason, long.value.param) == (REASON_CONTEXT_EXCEEDED, "prompt")
    assert cold.value.param == "temperature"
