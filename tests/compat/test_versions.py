"""A smoke test with the lowest versions that pyproject.toml allows, and on the newest Python."""

import aiohttp
import pytest

from tests.compat.rig import TOOLS, Installation, ask, has_engines
from tests.harness.model import tiny_model
from tests.sidecar.conftest import rig, start_rig
from tests.sidecar.mocks.agent import SAID, agent, said
from tests.sidecar.mocks.openai import MODEL
from tests.sidecar.mocks.vllm import VllmMock

__all__ = ["rig", "start_rig"]


@pytest.mark.parametrize("name", ["lowest", "newest-python"])
async def test_every_kind_of_process_serves_and_stops(rig, processes, name):
    installed, mock = Installation(name, processes), await rig.serve(VllmMock())
    mock.on_generate(agent("vllm"))
    served = installed.serve("--upstream", mock.url)
    facade = installed.facade(served)
    installed.sdk_engine("sdk", served)
    await has_engines(facade, 2)
    for server in (served, facade):
        for model in (MODEL, "sdk"):
            assert said((await ask(server, model, stream=True, tools=TOOLS)).chunks) == SAID
        assert said((await ask(server, "sdk")).chunks) == SAID
        assert (await ask(server, "sdk", temperature="hot")).error["param"] == "temperature"
        for path in ("/v1/models", "/metrics", "/openapi.json", "/dashboard", "/api/v1/engines"):
            async with aiohttp.request("GET", server.url + path) as reply:
                assert reply.status == 200, path
    status = installed.tokenplane("status", "--control-plane", served.address)
    assert (await status.exited(), "2 ready" in status.output) == (0, True)
    for process in (facade, served):
        process.terminate()
        assert (await process.exited(), "Traceback" in process.output) == (0, False)


async def test_the_embedded_engine_works_with_the_lowest_versions(processes, tmp_path):
    up = Installation("lowest", processes).serve(
        "--model", tiny_model(tmp_path / "m"), command="up"
    )
    await up.says("Tokenplane is ready")
    reply = await ask(up, "default", max_tokens=4, ignore_eos=True)
    assert reply.counts[1] == 4
    forced = await ask(up, "default", max_tokens=60, tools=TOOLS, tool_choice="required")
    assert forced.json["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == "{}"
