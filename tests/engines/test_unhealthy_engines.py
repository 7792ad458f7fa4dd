"""Real engines that freeze, hang, queue and crash, under default settings."""

import asyncio
import signal

import psutil
import pytest

from tests.engines.servers import sglang as sglang_server
from tests.engines.servers.models import MODEL
from tests.engines.servers.server import ready
from tests.harness.waiting import until
from tests.sidecar.mocks.openai import OpenAiMock
from tests.sidecar.rig import COMPLETIONS


@pytest.mark.parametrize(("part", "state"), [("server", "unhealthy"), ("core", "stalled")])
async def test_requests_leave_a_vllm_that_is_frozen_or_whose_core_hangs(rig, vllm, part, state):
    """Without its core, vLLM's server still says that it is healthy."""
    await rig.attach(vllm, weights_version="1")
    server = psutil.Process(vllm.pid)
    stopped = server.children(recursive=True) + [server] * (part == "server")
    try:
        for process in stopped:
            process.send_signal(signal.SIGSTOP)
        asked = {"model": MODEL, "prompt": "Hi", "max_tokens": 4}
        asking = asyncio.gather(*(rig.ask(COMPLETIONS, stream=x, **asked) for x in (True, False)))
        await until(lambda: rig.seen_as(vllm).leases == 2)
        heir = await rig.attach(OpenAiMock([MODEL]), weights_version="1")
        assert [reply.error for reply in await asyncio.wait_for(asking, 40)] == [None, None]
        assert rig.seen_as(vllm).state == state and len(heir.generations) >= 2
    finally:
        for process in stopped:
            process.send_signal(signal.SIGCONT)
    await until(lambda: rig.seen_as(vllm).state == "ready")


async def test_the_queue_of_vllm_stays_in_the_router(rig, vllm):
    await rig.attach(vllm)
    asked = {"model": MODEL, "max_tokens": 900, "ignore_eos": True}
    first = [asyncio.create_task(rig.ask(COMPLETIONS, **asked)) for _ in range(16)]
    await until(lambda: rig.seen_as(vllm).health.saturated_at == 10)  # It runs eight at once.
    async with rig.asking(COMPLETIONS, model=MODEL, max_tokens=1) as later:
        await until(rig.fleet.plane.waiting)
        for task in first:
            task.cancel()
        assert (await later).status == 200
    await until(lambda: not rig.seen_as(vllm).health.saturated_at)


async def test_a_bad_token_id_crashes_two_sglang_servers_at_most(rig, processes):
    mortals = ready(*(sglang_server.sglang(processes) for _ in range(2)))
    for mortal in mortals:
        await rig.attach(mortal)
    poison = {"model": MODEL, "prompt": [1, 2, 10**8], "max_tokens": 4}
    assert (await rig.ask(COMPLETIONS, **poison)).error["code"] == "poison"
    assert all(rig.seen_as(mortal).halted for mortal in mortals)
    third = await rig.attach(OpenAiMock([MODEL]))
    assert (await rig.ask(COMPLETIONS, **poison)).status == 422
    assert not third.generations
