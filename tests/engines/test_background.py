"""Background work on real vLLM, which states no capacity and has eight slots."""

import asyncio

from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.engine import Sidecar
from data_plane.sidecar.settings import SidecarSettings
from tests.batches.rig import BatchFleet, greedy_batch
from tests.engines.client import ask
from tests.engines.servers.models import MODEL
from tests.engines.servers.vllm import say
from tests.harness.waiting import until

FLEX = {"service_tier": "flex"}
STORY = {"messages": [{"role": "user", "content": "Write a long story about a fox."}]}
HELLO = {"prompt": "Hello", "max_tokens": 1}


async def test_a_greedy_batch_on_vllm_is_the_same_with_and_without_preemption(vllm):
    async with BatchFleet() as fleet:
        await fleet.add(Sidecar(vllm.url, SidecarSettings(), LinkSettings()), capacity=1)
        expected = await greedy_batch(fleet, MODEL, preempt=False)
        assert await greedy_batch(fleet, MODEL, preempt=True) == expected


async def test_greedy_flex_requests_on_vllm_are_the_same_with_and_without_preemption(rig, vllm):
    lines = [STORY, STORY | {"stream": True}, {"prompt": "Once upon a time"}]
    lines = [line | {"max_tokens": 16, "min_tokens": 16} for line in lines]
    expected = await asyncio.gather(*(ask(vllm, line) for line in lines))
    await rig.attach(vllm, capacity=1)
    plane = rig.fleet.plane
    batch = asyncio.gather(*(ask(rig, line | FLEX) for line in lines))
    continued = set()

    def is_under_way():
        return [
            job for job in plane.jobs if job.running and job.deltas > 4 and job not in continued
        ]

    while not batch.done():
        if jobs := is_under_way():
            continued.update(jobs)
            assert not (await ask(rig, HELLO)).error
        await asyncio.sleep(0.005)
    assert [each.answer for each in await batch] == [each.answer for each in expected]
    resumes = [
        job.request.chat.resume.choices or job.request.completion.resume.choices
        for job in continued
    ]
    assert plane.totals.preemptions and any(resumes)


async def test_the_slots_of_vllm_are_learned_and_one_is_freed_for_a_request(rig, vllm):
    await rig.attach(vllm)
    plane, engine = rig.fleet.plane, rig.seen_as(vllm)
    # Longer answers would fill the KV memory before the slots.
    long = {"prompt": "Once", "max_tokens": 400, "min_tokens": 400} | FLEX
    batch = [asyncio.create_task(ask(rig, long)) for _ in range(12)]
    await until(lambda: plane.routing.spare.slots(engine) == 8, timeout=60)
    assert not (await ask(rig, HELLO)).error
    assert not any(each.done() for each in batch)
    for each in batch:
        each.cancel()
    await asyncio.wait(batch)
    await rig.fleet.idle()


async def test_a_unary_flex_reply_from_vllm_has_the_message_of_a_plain_one(rig, vllm):
    await rig.attach(vllm)
    call = '<think>Hm</think><tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    body = {
        "messages": [{"role": "user", "content": say(call)}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "chat_template_kwargs": {"enable_thinking": True},
        "max_tokens": 60,
    }
    plain, flex = await asyncio.gather(ask(vllm, body), ask(rig, body | FLEX))
    assert flex.answer == plain.answer and flex.choices[0]["reasoning"] == "Hm"
    [reply] = flex.chunks
    assert reply["object"] == "chat.completion"
    assert reply["choices"][0]["message"]["content"] is None
