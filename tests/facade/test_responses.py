"""OpenAI's Responses API, translated into chat."""

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.facade.engines import Scripted
from tests.facade.translating import (
    PNG,
    SCHEMA,
    TOOL,
    call,
    chat_engine,
    chat_of,
    ending_with,
    events_of,
)
from tests.harness.agent_engine import PIECES, SAID, acting
from tests.harness.agents import Agents

PATH = "/v1/responses"
AIR = {"type": "function"} | TOOL["function"]
LONG, TRIGGER = {"role": "user", "content": "Long"}, {"type": "compaction_trigger"}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture
async def client(site):
    async with Agents(site.url) as agents:
        yield agents.openai


def agents_body():
    reasoning = {"type": "reasoning", "id": "rs", "summary": []}
    made = {"type": "function_call", "name": "air", "arguments": '{"city":"Oslo"}'}
    picture = {"type": "input_image", "image_url": PNG, "detail": "auto"}
    return {
        "instructions": "One",
        "input": [
            {"role": "developer", "content": "Two"},
            {"role": "user", "content": [{"type": "input_text", "text": "A"}, picture]},
            reasoning | {"content": [{"type": "reasoning_text", "text": "Hm"}]},
            {
                "role": "assistant",
                "content": [{"type": "output_text", "text": "So", "annotations": []}],
            },
            made | {"call_id": "a", "id": "fc", "status": "completed"},
            {"type": "function_call_output", "call_id": "a", "output": "Cold"},
            {"type": "message", "role": "developer", "content": "Three"},
        ],
        "tools": [AIR, AIR | {"name": "sea"}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "air"}],
        },
        "text": {"format": {"type": "json_schema", "name": "it", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 9,
        "prompt_cache_key": "session-1",
        "include": [],
        "store": False,
    }


async def test_an_agents_request_becomes_a_chat(site):
    engine = await chat_engine(site)
    body = agents_body()
    assert (await site.call("POST", PATH, json=body))[0] == 200
    parts = [{"type": "text", "text": "A"}, {"type": "image_url", "image_url": {"url": PNG}}]
    calls = [call("a", {"city": "Oslo"})]
    assert chat_of(engine) == {
        "messages": [
            {"role": "system", "content": "One\n\nTwo"},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "Cold\n\nThree"},
        ],
        "max_tokens": 9,
        "tools": [TOOL],
        "tool_choice": "required",
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
    }
    assert engine.attempts[0].request.session == "session-1"


async def test_prompt_cache_key_is_a_chats_session_too(site):
    engine = await chat_engine(site)
    body = {"messages": [{"role": "user", "content": "Hi"}], "prompt_cache_key": "k", "user": "u"}
    await site.call("POST", "/v1/chat/completions", json=body)
    assert engine.attempts[0].request.session == "k"


async def test_every_event_is_valid_and_in_the_apis_order(site):
    await chat_engine(site, acting(pieces=[*PIECES[1:3], PIECES[5], ("arguments", "{}")]))
    events = await events_of(site, PATH, {"input": "Hi", "tools": [AIR]})
    for number, event in enumerate(events):
        assert EVENT.validate_python(event).sequence_number == number

    def item(subject, has_part):
        part = ["content_part.added"] * has_part, ["content_part.done"] * has_part
        middle = [*part[0], f"{subject}.delta", f"{subject}.done", *part[1]]
        return ["output_item.added", *middle, "output_item.done"]

    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", *item("reasoning_text", True), *item("output_text", True)),
        *(*item("function_call_arguments", False), "completed"),
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"] == done


async def test_a_whole_response(site, client):
    await chat_engine(site)
    response = await client.responses.create(input="Hi", tools=[AIR], metadata={"a": "b"})
    thought, _, first, _ = response.output
    assert (thought.content[0].text, response.output_text) == SAID[:2]
    assert (first.name, first.arguments) == ("air", '{"city": "Oslo"}')
    assert (response.model, response.status, response.metadata) == (
        "org/model",
        "completed",
        {"a": "b"},
    )
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (20, 8)


async def test_a_response_that_runs_out_of_tokens_is_incomplete(site):
    await chat_engine(site, ending_with("length"))
    last = EVENT.validate_python((await events_of(site, PATH, {"input": "Hi"}))[-1])
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output[0].status == "incomplete"


async def test_reasoning_comes_back_from_its_sealed_form_or_its_summary(site, client):
    engine = await chat_engine(site)
    first = await client.responses.create(
        input="Hi", include=["reasoning.encrypted_content"], reasoning={"summary": "auto"}
    )
    for key in ("encrypted_content", "summary"):
        item = {"type": "reasoning", key: first.output[0].to_dict()[key]}
        await client.responses.create(input=[item, {"role": "user", "content": "More"}])
        assert chat_of(engine)["messages"][1]["reasoning_content"] == SAID[0]


async def test_a_failure_in_the_stream_has_its_place_in_the_numbering(site, client):
    await chat_engine(site, acting(3))
    events = list(map(EVENT.validate_python, await events_of(site, PATH, {"input": "Hi"})))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[-2:]] == ["response.failed", "error"]
    assert (await client.responses.retrieve(events[0].response.id)).status == "failed"
    with pytest.raises(openai.APIError, match="out of memory"):
        [event async for event in await client.responses.create(input="Hi", stream=True)]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        (
            {"input": [{"type": "compaction", "encrypted_content": "x"}]},
            "input[0].encrypted_content",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": None}, "input"),
        ({"input": 5}, "input"),
        ({"input": [{"type": "function_call", "name": "air"}]}, "input[0].call_id"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"previous_response_id": 5}, "previous_response_id"),
    ],
)
async def test_what_cannot_be_carried_is_refused_by_name(site, fields, param):
    await chat_engine(site)
    status, body = await site.call("POST", PATH, json={"input": "Hi"} | fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert param in body["error"]["message"]


async def test_tokens_are_counted(site, client):
    await chat_engine(site)
    assert (await client.responses.input_tokens.count(input="Hi")).input_tokens == 20


async def test_a_compacted_conversation_goes_on_from_its_summary(site, client):
    engine = await chat_engine(site, ending_with("stop"))
    items = [{"role": "developer", "content": "Be good"}, {"role": "user", "content": "Long"}]
    compacted = await client.responses.compact(model="default", input=items)
    assert "sum up" in chat_of(engine)["messages"][-1]["content"]
    await client.responses.create(input=[*compacted.output, {"role": "user", "content": "More"}])
    system, user = chat_of(engine)["messages"]
    assert system["content"] == "Be good" and user["content"].endswith("\n\nHello\n\nMore")


@pytest.mark.parametrize("reason", ["length", "content_filter"])
async def test_a_summary_that_is_cut_off_is_an_error(site, client, reason):
    await chat_engine(site, ending_with(reason))
    with pytest.raises(openai.InternalServerError, match="502 - the summary is incomplete"):
        await client.responses.compact(model="default", input="Long")
    *_, failed, _ = await events_of(site, PATH, {"input": [LONG, TRIGGER]})
    assert (failed["type"], failed["response"]["output"]) == ("response.failed", [])


async def test_a_compaction_trigger_gives_one_item_that_replaces_the_chain(site, client):
    engine = await chat_engine(site, acting(pieces=PIECES[:5]))
    events = await events_of(site, PATH, {"input": [LONG, TRIGGER], "tools": [AIR]})
    _, _, _, done, completed = map(EVENT.validate_python, events)
    assert completed.response.output == [done.item] and done.item.type == "compaction"
    assert chat_of(engine)["tool_choice"] == "none"
    await client.responses.create(input="More", previous_response_id=completed.response.id)
    [user] = chat_of(engine)["messages"]
    assert user["content"].endswith(f"\n\n{SAID[1]}\n\nMore") and "Long" not in user["content"]


@pytest.mark.parametrize("stream", [False, True])
async def test_dropped_fields_are_named_in_a_bounded_header_and_cause_no_relay(site, stream):
    engine = await site.add(Scripted(acting()))
    body = {"input": "Hi", "store": False, "stream": stream}
    async with site.http.post(PATH, json=body) as reply:
        assert "x-tokenplane-ignored" not in reply.headers
    body |= {"tools": [AIR, {"type": "web_search"}], "a\r\nset-cookie: é, b": 1}
    async with site.http.post(PATH, json=body | {f"{n}{'x' * 500}": 1 for n in range(99)}) as reply:
        names = reply.headers["x-tokenplane-ignored"].split(", ")
    assert names[:2] == ["tools[].type:web_search", "a__set-cookie:____b"]
    assert (reply.status, len(names), max(map(len, names))) == (200, 32, 64)
    assert chat_of(engine)["tools"] == [TOOL]
