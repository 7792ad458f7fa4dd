"""Batching, the prefix cache and the bound on memory. 1 MiB holds 2,048 tokens of a tiny model."""

import asyncio

import pytest

from data_plane.contract.failure import Failure
from data_plane.embedded.llama import Llama
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

ENDLESS = {"ignore_eos": True, "max_tokens": 1000}


async def test_batching_and_chunking_change_no_answer(embedded):
    alone, together = await embedded(prefill_chunk=1000), await embedded(prefill_chunk=7)
    prompts = [f"prompt {number} " * number for number in range(1, 9)]
    replies = await asyncio.gather(*(together.ask(p, seed=3, max_tokens=40) for p in prompts))
    assert max(load.running for load in together.loads) > 2
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.deltas == (await alone.ask(prompt, seed=3, max_tokens=40)).deltas


async def test_streams_go_on_between_the_chunks_of_a_long_prompt(embedded):
    driver = await embedded(prefill_chunk=10)
    running = driver.ask("a", **ENDLESS)
    await until(lambda: running.was_accepted)
    await driver.ask("b" * 1000, max_tokens=1)
    assert len(running.deltas) >= 100
    await running.cancel()


async def test_a_cached_prefix_is_reused_and_changes_no_answer(embedded):
    warm, cold = await embedded(), await embedded()
    await warm.ask("a" * 200 + "first")
    second = await warm.ask("a" * 200 + "second")
    assert second.ending.usage.cached_tokens == 200
    assert second.deltas == (await cold.ask("a" * 200 + "second")).deltas
    assert (await warm.ask("a" * 200, cache_salt="other")).ending.usage.cached_tokens == 0


async def test_stores_and_evictions_are_reported(embedded):
    driver = await embedded(kv_memory_mb=1)
    for letter, hashes in (("a", [1, 2]), ("b", [1, 3]), ("c", [4, 5])):
        await driver.ask(letter * 800, hashes=hashes)
    assert driver.cached == {1, 3, 4, 5}
    assert (await driver.ask("a" * 800)).ending.usage.cached_tokens == 0
    await driver.engine.clear_cache()
    assert not driver.cached
    assert (await driver.ask("a" * 800)).ending.usage.cached_tokens == 0


async def test_more_work_than_fits_in_memory_gets_the_same_answers(embedded):
    small, large = await embedded(kv_memory_mb=1), await embedded()
    body = {"prompt": [letter * 370 for letter in "abcd"], "n": 2, "max_tokens": 200}
    tight, roomy = await asyncio.gather(*(d.ask(**body, ignore_eos=True) for d in (small, large)))
    for choice in range(8):
        assert tight.tokens(choice) == roomy.tokens(choice)
    assert max(load.kv_usage for load in small.loads) == 1
    assert small.engine.worker.pool.used == 0


async def test_paused_requests_pause_alone_and_keep_no_memory_from_others(embedded):
    driver = await embedded(kv_memory_mb=1)
    body = {"max_tokens": 100, "ignore_eos": True}
    paused = [driver.ask(letter * 900, **body) for letter in "ab"]

    async def pause_at_first_token(reply):
        while not reply.deltas:
            await asyncio.sleep(0)
        reply.attempt.paused = True

    # Prompts are tokenized in threads, so either request may reach the scheduler first.
    await asyncio.gather(*map(pause_at_first_token, paused))
    await driver.ask("c" * 900, **body)
    assert all(len(reply.deltas) <= 3 for reply in paused)
    for letter, reply in zip("ab", paused, strict=True):
        reply.attempt.paused = False
        assert (await reply).deltas == (await driver.ask(letter * 900, **body)).deltas


async def test_a_cancel_ends_a_prefill_and_frees_its_memory(embedded):
    driver = await embedded(prefill_chunk=1)
    reply = driver.ask("a" * 1000)
    while not driver.loads:
        await asyncio.sleep(0)
    await reply.cancel()
    assert not reply.deltas and driver.engine.worker.pool.used == 0
    await until(lambda: driver.loads[-1].running == 0)
    assert (await driver.ask("a" * 1000)).ending.usage.cached_tokens < 100


async def test_a_failed_step_fails_its_requests_and_no_later_one(tiny, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Failure) as caught:
        patch.setattr(Llama, "forward", lambda *_: 1 / 0)
        await tiny.ask("a")
    assert caught.value.reason == REASON_ENGINE_FAILED
    assert (await tiny.ask("a")).deltas
    assert tiny.engine.worker.pool.used == 0
