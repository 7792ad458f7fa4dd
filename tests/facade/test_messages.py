"""Anthropic's Messages API, translated into chat."""

import anthropic
import pytest

from data_plane.contract.failure import Failure
from tests.facade.engines import Scripted, accept_and_stay_silent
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
from tests.harness.agent_engine import SAID, acting
from tests.harness.agents import Agents
from tests.harness.scripted import raising
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED, HttpReply
from tokenplane.v1.output_pb2 import Output

PATH = "/v1/messages"
ASK = {"model": "default", "max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]}
AIR = {"name": "air", "description": "Air", "input_schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
MARK = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture
async def client(site):
    async with Agents(site.url) as agents:
        yield agents.anthropic


def coding_agents_body():
    use = {"type": "tool_use", "name": "air", "input": {"city": "Oslo"}}
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "x"}
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Cold"), IMAGE]} | MARK,
        {"type": "tool_result", "tool_use_id": "b", "content": "No such city", "is_error": True},
    ]
    return ASK | {
        "system": [text("x-anthropic-billing-header: cch=1"), text("One") | MARK, text("Two")],
        "messages": [
            {"role": "user", "content": [text("A"), text("B")]},
            {"role": "assistant", "content": [thinking, use | {"id": "a"}, use | {"id": "b"}]},
            {"role": "user", "content": [*results, text("Go on")]},
        ],
        "tools": [AIR | MARK],
        "tool_choice": {"type": "tool", "name": "air", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 10_000},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "session-1"},
        "stop_sequences": ["END"],
        "top_k": 5,
    }


async def test_a_coding_agents_request_becomes_a_chat(site):
    engine = await chat_engine(site)
    body = coding_agents_body()
    assert (await site.call("POST", f"{PATH}?beta=true", json=body))[0] == 200
    calls = [call(id, {"city": "Oslo"}) for id in "ab"]
    picture = {"type": "image_url", "image_url": {"url": PNG}}
    assert chat_of(engine) == {
        "model": "default",
        "messages": [
            {"role": "system", "content": "One\n\nTwo"},
            {"role": "user", "content": "A\nB"},
            {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "Cold"},
            {"role": "tool", "tool_call_id": "b", "content": "The tool failed:\nNo such city"},
            {"role": "assistant", "content": "(no reply)"},
            {"role": "user", "content": [picture, text("Go on")]},
        ],
        "max_tokens": 50,
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "air"}},
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
        "reasoning_effort": "medium",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": SCHEMA, "strict": True},
        },
        "stop": ["END"],
        "top_k": 5,
    }
    assert engine.attempts[0].request.session == "session-1"


async def test_the_assistants_last_words_are_continued(site):
    engine = await chat_engine(site)
    messages = [*ASK["messages"], {"role": "assistant", "content": "Well,"}]
    await site.call("POST", PATH, json=ASK | {"messages": messages})
    sent = chat_of(engine)
    assert (sent["messages"], sent["continue_final_message"]) == (messages, True)


async def test_a_whole_message_equals_the_streamed_one(site, client):
    await chat_engine(site)
    whole = await client.messages.create(**ASK, tools=[AIR])
    async with client.messages.stream(**ASK, tools=[AIR]) as stream:
        streamed = await stream.get_final_message()
    for message in (whole, streamed):
        thinking, words, *calls = message.content
        assert (thinking.thinking, words.text, [(x.name, x.input) for x in calls]) == SAID
        assert (message.model, message.stop_reason) == ("org/model", "tool_use")
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (
            12,
            8,
            11,
        )
    assert whole._request_id


async def test_the_events_come_in_the_apis_order_and_whitespace_opens_no_block(site):
    pieces = [("reasoning", "\n"), ("text", "\n\n"), ("call", "air"), ("arguments", "{}")]
    await chat_engine(site, acting(pieces=[*pieces, ("text", "\n"), ("text", "So")]))
    events = await events_of(site, PATH, ASK)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    order = ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [event["type"] for event in events] == order
    assert (events[1]["content_block"]["input"], events[5]["delta"]["text"]) == ({}, "\nSo")


async def test_reasoning_that_is_omitted_comes_back_through_its_signature(site, client):
    engine = await chat_engine(site)
    async with client.messages.stream(
        **ASK, thinking={"type": "adaptive", "display": "omitted"}
    ) as stream:
        first = await stream.get_final_message()
    assert first.content[0].thinking == ""
    turns = [*ASK["messages"], {"role": "assistant", "content": first.content}, *ASK["messages"]]
    second = await client.messages.create(
        **ASK | {"messages": turns}, thinking={"type": "disabled"}
    )
    assert chat_of(engine)["messages"][1]["reasoning_content"] == SAID[0]
    assert second.content[0].type == "text"


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (ending_with("stop"), ("end_turn", None)),
        (ending_with("length"), ("max_tokens", None)),
        (ending_with("stop", stop_reason="END"), ("stop_sequence", "END")),
        (ending_with("stop", matched_stop="END"), ("stop_sequence", "END")),
        (ending_with("stop", matched_stop=2), ("end_turn", None)),
    ],
)
async def test_the_stop_reason(site, client, script, outcome):
    await chat_engine(site, script)
    message = await client.messages.create(**ASK)
    assert (message.stop_reason, message.stop_sequence) == outcome


UNTRANSLATABLE = [
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
    ({"thread": {"type": "continue", "previous_message_id": "m"}}, "thread.type"),
    ({"compaction": {"type": "summarize"}}, "compaction"),
    ({"mcp_servers": [{"type": "url", "name": "notes"}]}, "mcp_servers"),
]
WRONG = [
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages[0] must be an object"),
    ({"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
    (
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        "content[0].text is required",
    ),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"stop_sequences": [1]}, "stop_sequences"),
    ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ({"tools": [AIR], "tool_choice": {"type": "tool", "name": "sea"}}, "tool_choice"),
]


async def test_what_cannot_be_carried_is_relayed_or_refused_by_name(site):
    engine = await chat_engine(site)
    for fields, name in UNTRANSLATABLE + WRONG:
        status, body = await site.call("POST", PATH, json=ASK | fields)
        assert (status, body["error"]["type"]) == (400, "invalid_request_error")
        assert name in body["error"]["message"]
    assert not engine.attempts

    async def own_answer(attempt):
        attempt.output(Output(raw=b'{"own": true}'))

    await site.add(Scripted(own_answer))
    for fields, _ in UNTRANSLATABLE:
        assert await site.call("POST", PATH, json=ASK | fields) == (200, {"own": True})


async def test_nothing_is_relayed_under_translate(start_site):
    site = await start_site(agent_apis="translate")
    await site.add(Scripted())
    status, body = await site.call("POST", PATH, json=ASK | {"compaction": {"type": "summarize"}})
    assert (status, body["error"]["message"].split()[0]) == (400, "compaction")


async def test_errors_have_the_apis_own_shape_and_words(site, client):
    own = HttpReply(status=400, body=b'{"error": {"message": "long", "type": "BadRequestError"}}')
    engine = await chat_engine(site, raising(Failure(REASON_CONTEXT_EXCEEDED, "long", http=own)))
    with pytest.raises(anthropic.BadRequestError) as refused:
        await client.messages.create(**ASK)
    error = {"type": "invalid_request_error", "message": "prompt is too long: long"}
    assert refused.value.body == {"type": "error", "error": error}
    assert refused.value.request_id
    engine.script = accept_and_stay_silent
    status, body = await site.call("POST", PATH, json=ASK, headers={"x-request-timeout": "0.05"})
    assert (status, body["error"]["type"]) == (504, "timeout_error")


async def test_a_quiet_stream_gets_pings(start_site):
    site = await start_site(sse_comment_interval=0.05)
    await chat_engine(site, accept_and_stay_silent)
    async with site.http.post(PATH, json=ASK | {"stream": True}) as reply:
        assert b"message_start" in await reply.content.readuntil(b"event: ping\n")


async def test_tokens_are_counted_by_any_engine(site, client):
    engine = await chat_engine(site)
    counted = await client.messages.count_tokens(model="default", messages=ASK["messages"])
    assert (counted.input_tokens, chat_of(engine)["max_tokens"]) == (20, 1)


async def test_the_sdk_reads_the_model_cards(site, client):
    await chat_engine(site)
    [card] = [each async for each in client.models.list()]
    assert (card.type, card.display_name, card.created_at.year > 2000) == (
        "model",
        "org/model",
        True,
    )
    with pytest.raises(anthropic.NotFoundError) as missing:
        await client.models.retrieve("other")
    assert missing.value.body["error"]["type"] == "not_found_error" and missing.value.request_id


@pytest.mark.parametrize("keys", [("right", "placeholder"), ("placeholder", "right")])
async def test_the_right_key_counts_beside_a_placeholder(start_site, keys):
    site = await start_site(api_key=("right",))
    await chat_engine(site)
    headers = {"authorization": f"Bearer {keys[0]}", "x-api-key": keys[1]}
    assert (await site.call("POST", PATH, json=ASK, headers=headers))[0] == 200
    assert (await site.call("POST", "/v1/responses", json={"input": "Hi"}, headers=headers))[
        0
    ] == 200
    wrong = {"authorization": "Bearer a", "x-api-key": "b"}
    assert (await site.call("POST", PATH, json=ASK, headers=wrong))[0] == 401


@pytest.mark.parametrize("mode", ["auto", "relay"])
async def test_claude_codes_billing_block_is_no_part_of_the_prefix(start_site, mode):
    site = await start_site(agent_apis=mode)
    engine = await site.add(Scripted())
    for number in range(2):
        system = [text(f"x-anthropic-billing-header: cch={number}"), text("Be good. " * 200)]
        async with site.http.post(
            PATH, json=ASK | {"system": system, "metadata": {"user_id": "u"}}
        ):
            pass
    first, second = engine.attempts
    assert first.prefix_hashes and first.prefix_hashes == second.prefix_hashes
    assert first.request.session == "u"
