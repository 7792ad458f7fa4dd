"""A chat is continued only in a recognised markup. `tests/engines` has the real parsers."""

import functools

import pytest
from aiohttp import web

from data_plane.sidecar.parts import markups
from data_plane.sidecar.resume.audit import compare
from tests.sidecar.mocks import model
from tests.sidecar.mocks.openai import OpenAiMock
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.resume.test_resumption import TOOLS, Mortals, rig

__all__ = ["rig"]


class _WritesCalls(OpenAiMock):
    def prompts(self, body):
        messages = list(map(_with_calls_as_text, body.get("messages", ())))
        return super().prompts(body | {"messages": messages} if messages else body)


def in_qwen_markup(kind, **server_info):
    """An engine whose chat template writes tool calls as Qwen3's does."""

    class Engine(kind, _WritesCalls):
        async def server_info(self, request):
            return web.json_response({"model_path": self.model_path} | server_info)

    return Engine


def _with_calls_as_text(message):
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    calls = "".join(f'<tool_call>\n{{"name": "{name}"}}\n</tool_call>' for name in names)
    return message | {"content": message["content"] + calls} if calls else message


def reason_of(rig, mortals):
    return rig.seen_as(mortals.engines[0]).profile.abilities.reach_reason


@pytest.mark.parametrize(
    "kind", [in_qwen_markup(VllmMock), in_qwen_markup(SglangMock, tool_call_parser="qwen")]
)
async def test_a_tested_markup_is_continued_and_needs_no_seed(rig, kind):
    mortals = await Mortals.attach(rig, kind, kind)
    await mortals.check(5, temperature=0.8, tools=TOOLS)
    first, second = mortals.calls
    assert "seed" not in first and second["continue_final_message"]
    assert reason_of(rig, mortals) == (
        "text, JSON, reasoning and tool calls: the chat template has the Qwen3 markup"
    )


@pytest.mark.parametrize(
    ("kind", "body", "reason"),
    [
        (VllmMock, {"tools": TOOLS}, "markup is not recognised"),
        (in_qwen_markup(SglangMock, reasoning_parser="novel"), {}, "reasoning parser novel"),
        (in_qwen_markup(SglangMock, tool_call_parser="novel"), {"tools": TOOLS}, "parser novel"),
    ],
)
async def test_an_unknown_markup_or_parser_is_regenerated_under_a_seed(rig, kind, body, reason):
    mortals = await Mortals.attach(rig, kind, kind)
    reply = await mortals.ask(5, temperature=0.8, **body)
    first, second = mortals.calls
    assert first == second
    assert reply.choices == (await mortals.ask(seed=first["seed"], temperature=0.8, **body)).choices
    assert reason in reason_of(rig, mortals)
    assert reason in await mortals.check_refusal(5, **body)


def _swallow(choice):
    choice["delta"] = {}


def _swallow_the_end(choice):
    choice["delta"]["content"] = choice["delta"].get("content", "").replace("T", "")


def _prepend(choice):
    choice["delta"]["content"] = "<think>" + choice["delta"].get("content", "")


async def _with_parser_fault(rig, fault):
    """Engines whose parser goes wrong only when it has to start in mid-answer."""

    def event(usual, body, chunk):
        if body.get("continue_final_message") and "role" not in chunk["choices"][0]["delta"]:
            fault(chunk["choices"][0])
        return usual(body, chunk)

    mortals = await Mortals.attach(rig, *[in_qwen_markup(VllmMock)] * 2)
    for engine in mortals.engines:
        engine.event = functools.partial(event, engine.event)
    return mortals


@pytest.mark.parametrize("fault", [_swallow, _prepend])
async def test_a_parser_that_changes_a_continuation_is_caught_in_time_to_regenerate(rig, fault):
    mortals = await _with_parser_fault(rig, fault)
    await mortals.check(5, tools=TOOLS)
    assert mortals.calls[-1] == mortals.calls[0] != mortals.calls[1]


async def test_output_that_a_parser_drops_later_ends_the_answer_with_an_error(rig):
    mortals = await _with_parser_fault(rig, _swallow_the_end)
    reply = await mortals.ask(5, tools=TOOLS)
    assert reply.error["code"] == "cannot_resume"
    assert reply.choices == [(reply.text,)] and model.STORY not in reply.text


@pytest.mark.parametrize(
    ("markup", "generated", "delivered", "difference"),
    [
        (markups.QWEN3, "<think>\na b\n</think>\n\nc<|im_end|>", "a bc", ("", "")),
        (markups.QWEN3, "a</think>b", "a</think>b", ("", "")),
        (markups.QWEN3, "a</think>b c", "a", ("bc", "")),
        (markups.QWEN3, "a b", "a<think> b", ("ab", "a<think>b")),
        (markups.QWEN3, "K\ufffd", "K", ("", "")),
        (markups.GEMMA4, "<|channel>thought\na<channel|>b", "ab", ("", "")),
        (markups.HARMONY, "<|channel|>final<|message|>a<|return|>", "a", ("", "")),
        (
            markups.HARMONY,
            " a<|end|><|start|>assistant<|channel|>final<|message|>b",
            "",
            ("ab", ""),
        ),
    ],
)
def test_only_markers_and_whitespace_may_be_missing(markup, generated, delivered, difference):
    assert compare(markup, generated, delivered) == difference
