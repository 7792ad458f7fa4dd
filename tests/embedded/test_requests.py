import pytest

from data_plane.contract.failure import Failure
from tests.harness.model import TINY_END, TINY_START
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED, REASON_INVALID_REQUEST

HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = [
    ({"temperature": -1}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"frequency_penalty": -3}, "frequency_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"logit_bias": {"258": 1}}, "logit_bias"),
    ({"stop_token_ids": [258]}, "stop_token_ids"),
    ({"stop": [""]}, "stop"),
    ({"seed": 2**70}, "seed"),
    ({"logprobs": 21}, "logprobs"),
    ({"truncate_prompt_tokens": 1025}, "truncate_prompt_tokens"),
    ({"echo": True}, "echo"),
    ({"suffix": "end"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"never_heard_of": 0}, "never_heard_of"),
    ({"stream_options": {"novel": True}}, "stream_options.novel"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": [1, 258]}, "prompt"),
    ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    ({"messages": HELLO, "tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"messages": HELLO, "tools": TOOLS, "ignore_eos": True}, "ignore_eos"),
    ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
    ({"messages": HELLO, "response_format": {"type": "regex"}}, "response_format"),
    ({"messages": [{"role": "king", "content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    ({"messages": [HELLO[0] | {"prefix": True}]}, "messages[0].prefix"),
]


async def refusal(driver, **body):
    with pytest.raises(Failure) as caught:
        await driver.ask(**{"prompt": "hi"} | body)
    assert caught.value.param in caught.value.message
    return caught.value.reason, caught.value.param


async def test_what_cannot_be_honoured_is_refused_by_name(tiny):
    for body, name in REFUSED:
        assert await refusal(tiny, **body) == (REASON_INVALID_REQUEST, name)


async def test_fields_that_change_nothing_are_accepted(tiny):
    plain = await tiny.ask(messages=HELLO, max_tokens=8)
    dressed = await tiny.ask(
        messages=[{"role": "user", "content": [{"type": "text", "text": "hi"}], "refusal": None}],
        max_completion_tokens=8,
        user="u",
        metadata={"a": "b"},
        store=False,
        min_p=0.0,
        novel=None,
        tools=TOOLS,
        tool_choice="none",
        response_format={"type": "text"},
        stop=[],
        logit_bias={},
        temperature=None,
        n=1,
        logprobs=False,
    )
    assert dressed.deltas == plain.deltas


async def test_a_chat_is_its_template_in_tokens(tiny):
    tokens = [TINY_START, *b"user: hi", TINY_END, TINY_START, *b"assistant: "]
    chat = await tiny.ask(messages=HELLO, max_tokens=16)
    assert chat.deltas == (await tiny.ask(tokens)).deltas


async def test_a_prompt_past_the_context_names_its_field(tiny):
    for body, name in [
        ({"prompt": "a" * 1024}, "prompt"),
        ({"prompt": "a" * 20_000_000}, "prompt"),
        ({"messages": HELLO * 200}, "messages"),
        ({"prompt": "a" * 1000, "max_tokens": 25}, "max_tokens"),
        ({"messages": HELLO, "max_completion_tokens": 1024}, "max_completion_tokens"),
    ]:
        assert await refusal(tiny, **body) == (REASON_CONTEXT_EXCEEDED, name)


async def test_a_chat_without_a_limit_may_fill_the_context(embedded):
    driver = await embedded(max_model_len=40)
    reply = await driver.ask(messages=HELLO, ignore_eos=True)
    assert (reply.ending.usage.total_tokens, reply.finish_reason()) == (40, "length")


async def test_truncation_keeps_the_end_of_the_prompt(tiny):
    cut = await tiny.ask("a" * 100_000 + "tail", truncate_prompt_tokens=4)
    assert cut.deltas == (await tiny.ask("tail")).deltas
    full = await tiny.ask("a" * 100_000, truncate_prompt_tokens=-1, max_tokens=4)
    assert full.ending.usage.prompt_tokens == 1020
