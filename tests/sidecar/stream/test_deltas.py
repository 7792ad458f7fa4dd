"""Reasoning, tool arguments and timestamps take the path of text, and arrive unchanged."""

import json

import pytest

from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.resume.hint import cut_prompt_ids, digest_of
from tests.sidecar.mocks.agent import SAID, STYLES, TEXT, agent, said
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import MESSAGES
from tokenplane.v1.request_pb2 import ChatRequest

MOCKS = {"sglang": SglangMock, "fastdeploy": FastDeployMock}


@pytest.mark.parametrize("transport", ["direct", "grpc"])
@pytest.mark.parametrize("paced", [True, False])
@pytest.mark.parametrize("style", STYLES)
async def test_only_the_first_chunk_of_each_part_is_parsed(
    start_rig, monkeypatch, style, paced, transport
):
    rig, outputs, output = await start_rig({"transport": transport}), [], Attempt.output
    monkeypatch.setattr(Attempt, "output", lambda *both: outputs.append(1) or output(*both))
    engine = await rig.attach(MOCKS.get(style, VllmMock)())
    engine.on_generate(agent(style, paced))
    routed, direct = await rig.ask(stream=True), await rig.ask(engine=engine, stream=True)
    assert json.dumps(routed.chunks) == json.dumps(direct.chunks)
    assert said(routed.chunks) == SAID
    assert len(outputs) == 8  # The role, four parts, two calls' names, and the finish.


async def test_a_grpc_client_gets_the_engines_own_fields_with_each_piece(rig):
    (await rig.attach(VllmMock())).on_generate(agent("vllm"))
    outputs = [
        each async for each in rig.fleet.inference.StreamChat(ChatRequest(messages=MESSAGES))
    ]
    choices = [choice for output in outputs for choice in output.choices]
    extras = [json.loads(each.message_extra_json) for each in choices if each.message_extra_json]
    assert "".join(each["reasoning"] for each in extras) == TEXT
    assert sum(bool(choice.tool_calls_json) for choice in choices) == 18


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_prompts_ids_have_one_digest_whether_they_are_cut_out_or_parsed(separators):
    chunk = {"text": '{"prompt_token_ids":[9]', "prompt_token_ids": [1, 22, 333], "z": [4]}
    data, digest, _ = cut_prompt_ids(
        json.dumps(chunk, separators=separators).encode(), "prompt_token_ids"
    )
    rest = json.loads(data)
    assert (digest or digest_of(rest["prompt_token_ids"])) == digest_of([1, 22, 333])
    assert rest | {"prompt_token_ids": None} == chunk | {"prompt_token_ids": None}
    assert bool(digest) == (separators == (",", ":"))
