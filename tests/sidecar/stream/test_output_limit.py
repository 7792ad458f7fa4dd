"""Clamping the output limit to the context, and telling the two kinds of overflow apart."""

import json

import pytest
from aiohttp import web

from data_plane.contract.overflow import is_output_limit_too_large, is_prompt_too_long, sizes_in
from data_plane.sidecar.upstream.replies import refusal
from tests.harness.scripted import Asked, chat
from tests.sidecar.handoff.test_hand_offs import pair
from tests.sidecar.mocks import model
from tests.sidecar.mocks.openai import CONTEXT, OpenAiMock, Refusal
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock

MAXIMUM = "This model's maximum context length is 1024 tokens"
ANSWER = model.answer_to(model.render([{"role": "user", "content": "hi"}], False))


def total_refused(prompt, limit):
    return (
        f"Requested token count exceeds the model's maximum context length. {MAXIMUM} on this "
        f"server. You requested a total of {prompt + limit} tokens: {prompt} tokens from the input "
        f"messages and {limit} tokens for the completion."
    )


def refused(message, param=None):
    return refusal(400, json.dumps({"error": {"message": message, "param": param}}).encode())


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens=128000 cannot be greater than max_model_len=1024.",
        "max_completion_tokens is too large: 128000.This model supports at most 1024 completion",
        "max_tokens can be defined [1, 1024).",
        total_refused(89, 1000),
        f"'max_tokens' is too large: 1000. {MAXIMUM} and your request has 89 input tokens",
        f"{MAXIMUM}. You requested 1089 tokens (89 in the messages, 1000 in the completion)",
    ],
)
def test_an_oversized_output_limit_is_not_taken_for_a_long_prompt(message):
    failure = refused(message)
    assert is_output_limit_too_large(failure) and not is_prompt_too_long(failure)


@pytest.mark.parametrize(
    "message",
    [
        f"{MAXIMUM}. However, your prompt contains at least 2000 input tokens",
        "The decoder prompt (length 2000) is longer than the maximum model length of 1024.",
        f"Input length (2000 tokens) exceeds the maximum allowed length (1018 tokens). {MAXIMUM}",
        "The input (2000 tokens) is longer than the model's context length (1024 tokens).",
        "Input text is too long, input_ids_len (2000) + min_tokens(1) >= max_model_len(1024)",
        "request (2000 tokens) exceeds the available context size (1024 tokens)",
        f"{MAXIMUM}. You requested 2010 tokens (2000 in the messages, 10 in the completion)",
    ],
)
def test_a_long_prompt_is_recognised_with_its_size(message):
    assert is_prompt_too_long(refused(message))
    assert sizes_in(message) == (2000, 1024)


def test_a_limit_that_is_simply_wrong_is_no_overflow():
    for message in (
        "max_tokens must be at least 1",
        "max_tokens can be defined [1, 9), but now it's 0",
    ):
        assert refused(message).label == "invalid_request"


def ask(rig, limit, content="hi", clamps=True, stream=True):
    request = chat(content, stream, sampling={"max_tokens": limit})
    request.clamp_max_tokens = clamps
    return Asked(rig.fleet.server.inference, request)


@pytest.mark.parametrize("mock", [OpenAiMock, VllmMock, SglangMock])
async def test_a_limit_above_what_the_context_leaves_is_clamped(rig, mock):
    await rig.attach(mock())
    for limit in (128_000, CONTEXT, CONTEXT - 2):
        for stream in (True, False):
            asked = await ask(rig, limit, stream=stream)
            assert (asked.outcome, asked.said) == ("ok", ANSWER)
    assert (await ask(rig, 128_000, clamps=False)).outcome == "context_exceeded"
    assert (await ask(rig, 5)).said == ANSWER[:5]
    assert is_prompt_too_long((await ask(rig, 128_000, "x" * CONTEXT)).failure)


async def test_a_limit_above_the_context_costs_no_second_request(rig):
    engine = await rig.attach(SglangMock())
    await ask(rig, 128_000)
    assert len(engine.generations) == 1


@pytest.mark.parametrize("mock", [VllmMock, SglangMock])
@pytest.mark.parametrize("limit", [128_000, CONTEXT - 2])
async def test_a_clamped_answer_is_resumed(rig, mock, limit):
    first = await rig.attach(mock())
    first.dies_after = 10
    heirs = []

    async def attach_heir(request):
        if not heirs:
            heirs.append(await rig.attach(mock()))
        return await first.generate(request)

    first.on_generate(attach_heir)
    asked = await ask(rig, limit)
    assert (asked.outcome, asked.said) == ("ok", ANSWER)
    assert ANSWER[:5] in model.decode(heirs[0].prompts(heirs[0].generations[-1].body)[0])


@pytest.mark.parametrize("method", ["nixl", "bootstrap"])
@pytest.mark.parametrize("limit", [128_000, CONTEXT - 2])
async def test_the_limit_is_clamped_on_a_prefill_and_decode_pair(rig, method, limit):
    prefill, _ = await pair(rig, method)
    asked = await ask(rig, limit)
    assert (asked.outcome, asked.said) == ("ok", ANSWER)
    assert prefill.generations


@pytest.mark.parametrize(
    ("path", "field"), [("/v1/messages", "max_tokens"), ("/v1/responses", "max_output_tokens")]
)
async def test_the_limit_of_a_relayed_request_is_clamped(start_rig, path, field):
    rig = await start_rig(facade={"agent_apis": "relay"})
    engine = await rig.attach(SglangMock(context=1024))

    async def handler(request):
        if (limit := (await request.json())[field]) > 1024:
            raise Refusal(400, f"max_tokens={limit} cannot be greater than max_model_len=1024.")
        if 89 + limit > 1024:
            raise Refusal(400, total_refused(89, limit))
        return web.json_response({"limit": limit})

    engine.routes[path] = handler
    for asked, sent in ((128_000, 934), (1000, 934), (935, 935), (7, 7)):
        assert (await rig.ask(path, **{field: asked})).json == {"limit": sent}
