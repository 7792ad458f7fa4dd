"""The processes of release 0.1.0 and those of this checkout, in one fleet."""

import itertools
import json

import pytest

from tests.compat.rig import TOOLS, Installation, ask, has_engines
from tests.sidecar.conftest import rig, start_rig
from tests.sidecar.mocks.agent import SAID, agent, said
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import MODEL
from tests.sidecar.mocks.storing import StoringMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import MESSAGES, WITH_USAGE

__all__ = ["rig", "start_rig"]
RELEASES = ("release-0.1.0", "this")


@pytest.fixture
def both(processes):
    return [Installation(name, processes) for name in RELEASES]


@pytest.mark.parametrize("control_plane", RELEASES)
async def test_reasoning_and_tool_calls_pass_every_mix(rig, processes, both, control_plane):
    served = Installation(control_plane, processes).serve()
    mocks = {"vllm": VllmMock(), "fastdeploy": FastDeployMock()}
    for style, mock in mocks.items():
        (await rig.serve(mock)).on_generate(agent(style))
    facades = [served, *(each.facade(served) for each in both)]
    for each in both:
        each.sdk_engine(f"sdk-{each.name}", served)
        for style, mock in mocks.items():
            each.sidecar(mock, f"{style}-{each.name}", served)

    for facade, each in itertools.product(facades, both):
        await has_engines(facade, 6)
        for kind in ("sdk", *mocks):
            reply = await ask(facade, f"{kind}-{each.name}", stream=True, tools=TOOLS)
            assert (said(reply.chunks), reply.choices[0][1]) == (SAID, "tool_calls")
            assert len({chunk["id"] for chunk in reply.chunks}) == 1
            if mock := mocks.get(kind):
                sent = mock.generations[-1].body
                assert (sent["messages"], sent["tools"]) == (MESSAGES, TOOLS)
        # The last was FastDeploy, with a time in each chunk.
        direct = await ask(mocks["fastdeploy"], MODEL, stream=True)
        assert json.dumps([chunk["choices"] for chunk in reply.chunks]) == json.dumps(
            [chunk["choices"] for chunk in direct.chunks]
        )
        whole = await ask(facade, f"sdk-{each.name}")
        assert said(whole.chunks)[:2] == SAID[:2]
        if control_plane == "this":  # That of 0.1.0 keeps only the last piece of a tool call.
            assert said(whole.chunks) == SAID


@pytest.mark.parametrize("control_plane", RELEASES)
async def test_each_sidecar_continues_the_others_answer(rig, processes, both, control_plane):
    served = Installation(control_plane, processes).serve("--policy", "round_robin")
    facades = [each.facade(served) for each in both]
    mocks = [await rig.serve(VllmMock()) for _ in both]
    for each, mock in zip(both, mocks, strict=True):
        each.sidecar(mock, "m", served)
    body = WITH_USAGE | {"max_tokens": 12}
    undisturbed = await ask(mocks[0], MODEL, **body)

    for facade, (dying, heir) in itertools.product(facades, (mocks, mocks[::-1])):
        await has_engines(facade, 2)
        dying.dies_after, heir.dies_after = 5, None
        heir.seen.clear()
        for _ in range(2):
            reply = await ask(facade, "m", **body)
            assert (reply.choices, reply.counts) == (undisturbed.choices, undisturbed.counts)
            assert len({chunk["id"] for chunk in reply.chunks}) == 1
        assert any(seen.path == "/v1/completions" for seen in heir.seen)


@pytest.mark.parametrize("control_plane", RELEASES)
async def test_several_choices_of_a_pair_are_joined(rig, processes, control_plane):
    served, this = Installation(control_plane, processes).serve(), Installation("this", processes)
    peers = {}
    for role in ("prefill", "decode"):
        mock = await rig.serve(VllmMock(peers))
        flags = ("--role", role, "--control-plane", served.address)
        await this.tokenplane("attach", mock.url, *flags).says("attached")
    await has_engines(served, 0)
    for fields in ({}, WITH_USAGE):
        body = fields | {"n": 2, "seed": 3, "temperature": 1, "max_tokens": 6}
        reply, alone = await ask(served, MODEL, **body), await ask(mock, MODEL, **body)
        assert (reply.choices, reply.counts) == (alone.choices, alone.counts)
        assert len({chunk["id"] for chunk in reply.chunks}) == 1


@pytest.mark.parametrize("control_plane", RELEASES)
async def test_reasoning_is_never_given_to_a_sidecar_that_would_ignore_it(
    rig, processes, both, control_plane
):
    served = Installation(control_plane, processes).serve("--policy", "round_robin")
    old, this = both
    facade, breaks, mocks = this.facade(served), [], [await rig.serve(VllmMock()) for _ in range(2)]
    for mock in mocks:
        mock.on_generate(lambda request: agent("vllm", dies_after=breaks.pop())(request))
        old.sidecar(mock, "m", served)
    await has_engines(facade, 2)
    breaks += [None, 12]
    reply = await ask(facade, "m", stream=True, tools=TOOLS)
    if control_plane == "this":
        assert said(reply.chunks) == SAID
    else:
        assert reply.error["code"] == "cannot_resume"
    assert all(seen.body["messages"] == MESSAGES for mock in mocks for seen in mock.generations)


@pytest.mark.parametrize("sidecar", RELEASES)
@pytest.mark.parametrize("control_plane", RELEASES)
async def test_a_chain_of_responses_on_an_engine_works_in_every_mix(
    rig, processes, both, control_plane, sidecar
):
    served = Installation(control_plane, processes).serve()
    facades, previous = [each.facade(served) for each in both], None
    Installation(sidecar, processes).sidecar(await rig.serve(StoringMock()), "m", served)
    for turn, facade in enumerate(facades * 2, 1):
        await has_engines(facade, 1)
        body = {"model": "m", "input": "Hi", "previous_response_id": previous}
        made = (await rig.ask("/v1/responses", engine=facade, **body)).json
        assert made["turns"] == turn
        previous = made["id"]
    chat = {"model": "m", "messages": MESSAGES, "max_tokens": 5}
    assert (await rig.ask("/v1/messages", engine=facades[1], **chat)).json["content"][0]["text"]
