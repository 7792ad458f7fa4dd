"""What the client of a background request gets, over real sockets."""

import asyncio

import openai
import pytest

from data_plane.contract.failure import Failure
from tests.harness.scripted import Asked, Scripted, chat, counted, counting, greet, hang
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME, REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import REACH_BETWEEN_CALLS, Abilities
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND

MESSAGES = [{"role": "user", "content": "count"}]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def flex(**fields):
    request = chat(**fields)
    request.priority = PRIORITY_BACKGROUND
    return request


def engine_with(*scripts, **profile):
    """Each background attempt runs the next script, and any other request is greeted."""
    remaining = list(scripts)

    async def script(attempt):
        is_background = attempt.request.priority == PRIORITY_BACKGROUND
        await (remaining.pop(0) if is_background else greet)(attempt)

    return Scripted(script, **{"capacity": 1} | profile)


async def preempt_after(fleet, deltas):
    await until(lambda: any(job.deltas >= deltas for job in fleet.plane.jobs))
    assert (await Asked(fleet.server.inference)).said == "hello"


async def by_chat(client, **fields):
    reply = await client.chat.completions.create(model="m", messages=MESSAGES, **fields)
    assert (reply.object, reply.choices[0].finish_reason) == ("chat.completion", "stop")
    return reply.choices[0].message.content, reply.usage.completion_tokens


async def by_chat_stream(client, **fields):
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    stream = await client.chat.completions.create(model="m", messages=MESSAGES, **fields)
    chunks = [chunk async for chunk in stream]
    said = "".join(x.delta.content or "" for chunk in chunks for x in chunk.choices)
    return said, chunks[-1].usage.completion_tokens


async def by_completion(client, **fields):
    reply = await client.completions.create(model="m", prompt="count", extra_body=fields)
    return reply.choices[0].text, reply.usage.completion_tokens


async def by_responses(client, **fields):
    reply = await client.responses.create(model="m", input="count", **fields)
    assert reply.service_tier == "flex"
    return reply.output_text, reply.usage.output_tokens


@pytest.mark.parametrize("transport", ["direct", "grpc"])
async def test_a_flex_answer_is_continued_after_each_preemption(start, transport):
    fleet, asks = await start(), (by_chat, by_chat_stream, by_completion, by_responses)
    scripts = (counting(stop_at=3), counting(stop_at=7), counting()) * len(asks)
    await fleet.add(engine := engine_with(*scripts))
    url = await fleet.facade(transport)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        for ask in asks:
            answer = asyncio.create_task(ask(client, service_tier="flex"))
            await preempt_after(fleet, 3)
            await preempt_after(fleet, 7)
            assert await answer == (counted(), 10)
            assert engine.attempts[-1].resume.choices[0].text == counted(7)


async def test_no_header_raises_a_flex_request_and_other_tiers_are_interactive(start):
    fleet = await start()
    await fleet.add(engine := Scripted(counting()))
    url = await fleet.facade()
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as client:
        await by_chat(client, service_tier="flex", extra_headers={"x-priority": "high"})
        await by_chat(client, extra_headers={"x-priority": "background"})
        await by_chat(client, service_tier="auto")
    assert [x.request.priority for x in engine.attempts] == [PRIORITY_BACKGROUND] * 2 + [0]


async def refuse(attempt):
    raise Failure(REASON_CANNOT_RESUME, "no")


async def crash(attempt):
    raise Failure(REASON_ENGINE_FAILED, "crashed")


async def say_otherwise(attempt):
    assert attempt.resume is None
    await attempt.send("another answer")


@pytest.mark.parametrize(
    ("abilities", "scripts"),
    [(Abilities(), ()), (Abilities(resumes=True), (refuse,))],
    ids=["it has no resume capability", "it refuses"],
)
async def test_a_unary_answer_restarts_if_the_engine_cannot_continue_it(start, abilities, scripts):
    fleet = await start(max_retries=1)
    await fleet.add(engine_with(counting(stop_at=3), *scripts, say_otherwise, abilities=abilities))
    asked = Asked(fleet.server.inference, flex(stream=False))
    await preempt_after(fleet, 3)
    assert ((await asked).outcome, asked.said) == ("ok", "another answer")


async def test_a_unary_answer_is_retried_on_the_only_engine_like_any_other(start):
    fleet = await start(retry_delay=0.001)
    await fleet.add(engine_with(counting(stop_at=3, then=crash), say_otherwise))
    asked = await Asked(fleet.server.inference, flex(stream=False))
    assert (asked.outcome, asked.said) == ("ok", "another answer")


async def test_a_stream_is_not_preempted_if_its_engine_doubts_that_it_can_be_continued(start):
    fleet, may_end = await start(), asyncio.Event()

    async def doubting(attempt):
        attempt.limit_resumption(0)
        await counting(stop_at=3, then=lambda _: may_end.wait())(attempt)

    await fleet.add(engine_with(doubting))
    await (asked := Asked(fleet.server.inference, flex())).says(counted(3))
    interactive = Asked(fleet.server.inference)
    assert len(fleet.plane.waiting()) == 1
    may_end.set()
    assert ((await asked).said, (await interactive).said) == (counted(), "hello")
    assert not fleet.plane.totals.preemptions


async def test_a_unary_tool_call_that_is_preempted_halfway_arrives_whole(start):
    def calling(then):
        async def script(attempt):
            if attempt.resume is None:
                await attempt.send_reasoning("I need the time.")
            await attempt.send_tool_call("clock")
            await attempt.send_tool_arguments('{"zone": ')
            await then(attempt)

        return script

    fleet = await start()
    scripts = calling(hang), calling(lambda attempt: attempt.send_tool_arguments('"UTC"}'))
    abilities = Abilities(resumes=True, reach=REACH_BETWEEN_CALLS)
    await fleet.add(engine_with(*scripts, abilities=abilities))
    asked = Asked(fleet.server.inference, flex(stream=False, tools_json="[{}]"))
    await preempt_after(fleet, 3)
    [choice] = (await asked).outputs[0].choices
    assert (choice.reasoning_content, choice.finish_reason) == ("I need the time.", "tool_calls")
    assert choice.tool_calls_json.count('"arguments":"{\\"zone\\": \\"UTC\\"}"') == 1


async def two_replicas(start, engine):
    fleets = await start(), await start()
    await fleets[0].add(engine, control_plane=tuple(each.address for each in fleets))
    await until(lambda: all(each.plane.registry.engines for each in fleets))
    return fleets


async def test_a_replica_yields_to_the_interactive_request_of_another(start):
    engine = engine_with(counting(stop_at=3), counting())
    first, second = await two_replicas(start, engine)
    await (asked := Asked(first.server.inference, flex())).says(counted(3))
    [seen] = second.plane.registry.engines.values()
    await until(lambda: seen.elsewhere.background.attempts == 1)
    assert not seen.full
    assert (await Asked(second.server.inference)).said == "hello"
    assert ((await asked).said, first.plane.totals.preemptions > 0) == (counted(), True)


async def test_replicas_share_the_spare_slots(start):
    fleets = await two_replicas(start, Scripted(hang, capacity=4))
    engines = [next(iter(each.plane.registry.engines.values())) for each in fleets]
    asked = [Asked(fleets[0].server.inference, flex()) for _ in range(6)]
    await until(lambda: engines[1].elsewhere.background.attempts == 4)
    asked += [Asked(fleets[1].server.inference, flex()) for _ in range(6)]
    await until(lambda: [each.background for each in engines] == [2, 2])
    for each in asked:
        each.call.cancel()
