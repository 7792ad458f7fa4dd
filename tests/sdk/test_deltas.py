"""An SDK engine's reasoning and tool calls, as each kind of client gets them."""

import json

import openai
import pytest

from tests.harness.fleet import Fleet
from tests.harness.scripted import Scripted
from tests.sidecar.mocks.agent import SAID, TEXT, WORDS, said
from tokenplane.v1.request_pb2 import ChatRequest

MESSAGES = [{"role": "user", "content": "Hello"}]


async def think_and_call(attempt):
    assert attempt.prompt_text == "Hello"
    choices = range(attempt.sampling.n or 1)
    for choice in choices:
        for send in (attempt.send_reasoning, attempt.send):
            for word in WORDS:
                await send(word, choice=choice)
        for name in ("first", "second"):
            await attempt.send_tool_call(name, choice=choice)
            for word in WORDS:
                await attempt.send_tool_arguments(word, choice=choice)
    for choice in choices if len(choices) > 1 else ():
        attempt.finish(choice=choice)


@pytest.fixture
async def fleet():
    async with Fleet() as fleet:
        await fleet.add(Scripted(think_and_call))
        yield fleet


@pytest.mark.parametrize("transport", ["direct", "grpc"])
@pytest.mark.parametrize("n", [1, 2])
async def test_the_openai_sdk_puts_them_together(fleet, transport, n):
    url = await fleet.facade(transport)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        whole = await client.chat.completions.create(model="m", messages=MESSAGES, n=n)
        async with client.chat.completions.stream(model="m", messages=MESSAGES, n=n) as stream:
            streamed = await stream.get_final_completion()
    for answer in (whole, streamed):
        assert [choice.finish_reason for choice in answer.choices] == ["tool_calls"] * n
        for choice in answer.choices:
            assert said([{"choices": [choice.to_dict()]}]) == SAID
            assert len({call.id for call in choice.message.tool_calls}) == 2


async def test_a_grpc_client_gets_them_in_their_own_fields(fleet):
    outputs = [each async for each in fleet.inference.StreamChat(ChatRequest(messages=MESSAGES))]
    choices = [choice for output in outputs for choice in output.choices]
    assert "".join(choice.reasoning_content for choice in choices) == TEXT
    assert "".join(choice.text for choice in choices) == TEXT
    last = json.loads(choices[-2].tool_calls_json)
    assert last == [{"index": 1, "function": {"arguments": WORDS[-1]}}]
