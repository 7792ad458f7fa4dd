"""The sidecar under the commands that operators run."""

import asyncio
import functools

import pytest

from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.model import STORY
from tests.sidecar.mocks.openai import event, open_stream
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tokenplane.v1.request_pb2 import ChatRequest, Message


@pytest.mark.parametrize(
    ("kind", "reload"),
    [
        (functools.partial(VllmMock, dev_mode=True), "/collective_rpc"),
        (SglangMock, "/update_weights_from_disk"),
        (FastDeployMock, "/update_model_weight"),
    ],
)
async def test_no_request_fails_during_a_rollout(rig, processes, kind, reload):
    engines = [await rig.attach(kind(), probe_interval=0.05) for _ in range(2)]
    rollout = processes.tokenplane(
        "rollout", "--control-plane", rig.fleet.address, "--weights-version", "v2"
    )

    async def served_and_done():
        assert (await rig.ask(stream=True)).text.endswith(STORY)
        return rollout.poll() is not None

    await until(served_and_done)
    assert rollout.returncode == 0, rollout.output
    assert [engine.paths.count(reload) for engine in engines] == [1, 1]
    assert {rig.seen_as(engine).profile.weights_version for engine in engines} == {"v2"}


async def test_sigterm_lets_an_attached_engines_stream_end(rig, processes):
    engine, finish = await rig.serve(VllmMock()), asyncio.Event()

    async def long(request):
        stream = await open_stream(request)
        await stream.write(event({"choices": [{"index": 0, "delta": {"content": "a"}}]}))
        await finish.wait()
        await stream.write(event({"choices": [{"index": 0, "finish_reason": "stop"}]}))
        return stream

    engine.on_generate(long)
    sidecar = processes.tokenplane("attach", engine.url, "--control-plane", rig.fleet.address)
    [seen] = await until(lambda: list(rig.fleet.plane.registry.engines.values()))
    async with rig.asking(stream=True) as client:
        await until(lambda: engine.running)
        sidecar.terminate()
        await until(lambda: seen.condition.stopping)
        finish.set()
        assert (await client).choices == [("a", "stop")]
    assert await sidecar.exited() == 0


async def test_a_grpc_client_gets_token_ids_and_usage(rig):
    await rig.attach(VllmMock())
    request = ChatRequest(messages=[Message(role="user", content="Hi")])
    outputs = [output async for output in rig.fleet.inference.StreamChat(request)]
    choices = [choice for output in outputs for choice in output.choices]
    ids = [token_id for choice in choices for token_id in choice.token_ids]
    assert bytes(ids).decode() == "".join(choice.text for choice in choices)
    assert outputs[-1].usage.completion_tokens == len(ids) > 0
