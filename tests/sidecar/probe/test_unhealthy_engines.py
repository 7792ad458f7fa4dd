"""Engines behind sidecars that freeze, hang, crash or queue."""

import asyncio
import signal
import sys

import openai
import pytest
from aiohttp import web

from data_plane.contract.failure import Failure
from data_plane.sidecar.probe.saturation import Saturation
from tests.harness.processes import ROOT, free_port
from tests.harness.waiting import until
from tests.sidecar.mocks.openai import MODEL, OpenAiMock, forever
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import COMPLETIONS
from tokenplane.v1.admin_pb2 import ClearPoisonRequest, ListPoisonRequest
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST
from tokenplane.v1.profile_pb2 import Load

SLOWLY = [{"role": "user", "content": "slowly"}]


def start_engine(processes, port):
    engine = processes.start(sys.executable, "-m", "tests.sidecar.mocks", port, cwd=ROOT)
    engine.port, engine.url = port, f"http://127.0.0.1:{port}"
    return engine


async def engines(processes, count):
    started = [start_engine(processes, free_port()) for _ in range(count)]
    for engine in started:
        await engine.says("listening")
    return started


async def test_a_frozen_engine_is_ejected_and_its_requests_move(rig, processes):
    frozen, sound = await engines(processes, 2)
    await rig.attach(frozen, probe_interval=0.1, freeze_timeout=1.5)
    await rig.ask("/go", engine=sound)
    asking = asyncio.gather(*(rig.ask(messages=SLOWLY, stream=each) for each in (True, False)))
    await until(lambda: frozen.output.count("holding") == 2)
    await rig.attach(sound)
    frozen.send_signal(signal.SIGSTOP)
    streamed, unary = await asking
    assert streamed.text == unary.text != ""
    assert (rig.seen_as(frozen).state, rig.seen_as(frozen).condition.frozen) == ("unhealthy", True)
    frozen.send_signal(signal.SIGCONT)
    await until(lambda: rig.seen_as(frozen).state == "ready")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("blocks", ["the scheduler", "the server"])
async def test_a_slow_image_is_not_cut_though_it_pauses_its_engine(
    start_rig, processes, blocks, stream
):
    """The image takes as long on any engine, so only the first attempt can deliver it."""
    rig, fleet = await start_rig(stall_timeout=0.3), await engines(processes, 3)
    for engine in fleet:
        await rig.attach(engine, probe_interval=0.1, freeze_timeout=0.6, capacity=8)
    for number in range(9):  # Until its prefill speed is measured, an engine is allowed longer.
        await rig.ask(COMPLETIONS, stream=True, prompt=f"{number} " * 400, max_tokens=1)
    image = {"type": "image_url", "image_url": {"url": f"data:,an image that blocks {blocks}"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, image]}]

    def encoding():
        return [engine for engine in fleet if "encoding an image" in engine.output]

    async with rig.asking(messages=messages, stream=stream) as asking:
        [first] = await until(encoding)
        await until(lambda: len(encoding()) > 1)
        assert (await rig.ask(max_tokens=1)).status == 200
        first.send_signal(signal.SIGUSR1)
        assert ((await asking).status, (await asking).error) == (200, None)
    assert first.output.count("encoding an image") == 1
    assert not rig.fleet.plane.health.trials.suspicions


async def test_a_prefill_that_shows_in_the_metrics_is_no_stall(start_rig):
    rig, engine, polls, done = await start_rig(stall_timeout=1), VllmMock(), [], asyncio.Event()

    async def metrics(request):
        polls.append(None)
        return web.Response(text=f"vllm:kv_cache_usage_perc {len(polls) / 1e4}\n")

    async def generate(request):
        await done.wait()
        return await engine.generate(request)

    engine.routes["/metrics"] = metrics
    await rig.attach(engine, probe_interval=0.05, probe_timeout=0.5, capacity=8)
    engine.routes["/health"] = lambda request: forever()
    engine.on_generate(generate)
    async with rig.asking(stream=True) as asking:
        await until(lambda: engine.generations)
        peer = await rig.attach(VllmMock())
        polls_before = len(polls)
        await until(lambda: len(polls) > polls_before + 10)
        assert (rig.seen_as(engine).state, peer.generations) == ("ready", [])
        done.set()
        assert (await asking).error is None


async def test_a_slow_health_route_beside_a_long_unary_answer_is_no_freeze(rig):
    engine = await rig.attach(VllmMock(), probe_interval=0.02, freeze_timeout=1.5)
    engine.routes["/health"] = lambda request: forever()
    engine.on_generate(lambda request: forever())
    async with rig.asking():
        await until(lambda: engine.paths.count("/tokenplane-alive") >= 4)
        assert (rig.seen_as(engine).state, len(engine.generations)) == ("ready", 1)


async def test_affinity_lets_go_of_an_engine_that_hangs_while_it_looks_healthy(start_rig):
    rig, prompt = await start_rig(stall_timeout=1), [{"role": "user", "content": "ab " * 400}]
    hung = await rig.attach(VllmMock(context=10_000))
    await rig.ask(messages=prompt, max_tokens=1)
    sound = await rig.attach(VllmMock(context=10_000))
    hung.on_generate(lambda request: forever())
    assert (await rig.ask(messages=prompt, headers={"x-request-timeout": "0.6"})).status == 504
    assert len(hung.generations) > 1 and not sound.generations
    assert (await rig.ask(messages=prompt, max_tokens=1)).status == 200
    await until(lambda: rig.seen_as(hung).state == "stalled")


async def test_poison_crashes_two_engines_whatever_the_sdk_and_the_replicas_do(
    start_rig, processes
):
    rig, other = await start_rig(), await start_rig()
    fleet = await engines(processes, 4)
    for engine in fleet:
        await rig.attach(engine, control_plane=(rig.fleet.address, other.fleet.address))
    await until(lambda: len(other.fleet.plane.registry.engines) == 4)

    async def refusal(site):
        async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key="-") as client:
            with pytest.raises(openai.UnprocessableEntityError) as refused:
                messages = [{"role": "user", "content": "crash"}]
                await client.chat.completions.create(model=MODEL, messages=messages)
        return refused.value

    async def listed(site):
        return (await site.fleet.admin.ListPoison(ListPoisonRequest())).requests

    first = await refusal(rig)
    [entry] = await until(lambda: listed(other))
    assert (first.code, entry.hash in first.message) == ("poison", True)
    await refusal(other), await refusal(rig)
    assert sum(engine.poll() is None for engine in fleet) == 2
    assert (await rig.ask()).status == 200

    command = ("poison", "list", "--control-plane", other.fleet.address)
    await processes.tokenplane(*command).says(f"{entry.hash}  {MODEL}  crashed")
    assert (await other.fleet.admin.ClearPoison(ClearPoisonRequest(all=True))).cleared == 1
    await until(lambda: not rig.fleet.plane.poison.listed())


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
async def test_long_unary_requests_outlast_a_rolling_restart(rig, processes, stop):
    fleet, restarted = await engines(processes, 3), []
    for engine in fleet:
        await rig.attach(engine, probe_interval=0.1)
    prompts = ([{"role": "user", "content": f"{number} slowly"}] for number in range(3))
    asking = asyncio.gather(*(rig.ask(messages=prompt) for prompt in prompts))
    await until(lambda: all("holding" in engine.output for engine in fleet))
    if stop == signal.SIGKILL:  # Two crashes right after a request's start would convict it.
        await until(lambda: all(engine.output.count("probed") > 15 for engine in fleet))
    for engine in fleet:
        engine.send_signal(stop)
        await until(lambda old=engine: old.poll() is not None and rig.seen_as(old).halted)
        restarted.append(start_engine(processes, engine.port))
        await until(lambda old=engine: rig.seen_as(old).state == "ready")
        assert stop == signal.SIGKILL or not rig.fleet.plane.health.trials.suspicions
    for engine in restarted:
        await rig.ask("/go", engine=engine)
    assert [reply.status for reply in await asking] == [200] * 3


async def test_a_lost_sidecar_makes_no_suspect(rig):
    engine = await rig.attach(OpenAiMock())
    engine.on_generate(lambda request: forever())
    async with rig.asking() as asking:
        await until(lambda: engine.generations)
        await rig.attach(OpenAiMock())
        rig.seen_as(engine).link.close(Failure(REASON_ENGINE_LOST, "its link ended"))
        assert not rig.fleet.plane.health.trials.suspicions
        assert (await asking).status == 200


async def test_an_engine_that_was_gone_already_makes_no_suspect(rig):
    gone = [await rig.attach(OpenAiMock(), probe_interval=3600) for _ in range(2)]
    for engine in gone:
        await engine.stop()
    async with rig.asking() as asking:
        await until(lambda: all(rig.seen_as(engine).halted for engine in gone))
        assert not rig.fleet.plane.health.trials.suspicions
        await rig.attach(OpenAiMock())
        assert (await asking).status == 200


async def test_the_queue_of_an_engine_without_a_capacity_stays_in_the_router(rig):
    engine, slots, go = VllmMock(), asyncio.Semaphore(4), asyncio.Event()

    async def generate(request):
        async with slots:
            await go.wait()
            return await engine.generate(request)

    async def metrics(request):
        running, waiting = min(engine.running, 4), max(engine.running - 4, 0)
        names = "vllm:num_requests_running", "vllm:num_requests_waiting"
        return web.Response(text=f"{names[0]} {running}\n{names[1]} {waiting}\n")

    engine.routes["/metrics"] = metrics
    engine.on_generate(generate)
    await rig.attach(engine)
    first = asyncio.gather(*(rig.ask() for _ in range(8)))
    await until(lambda: rig.seen_as(engine).health.saturated_at == 6)
    later = asyncio.gather(*(rig.ask() for _ in range(8)))
    await until(lambda: len(rig.fleet.plane.waiting()) == 8)
    go.set()
    assert {reply.status for reply in await first + await later} == {200}
    await until(lambda: not rig.seen_as(engine).health.saturated_at)


def test_a_passing_queue_sets_no_limit_and_a_limit_follows_the_engine():
    saturation, limits = Saturation(), []
    gauges = [(2, 30), (32, 0), (16, 30), (16, 30), (16, 30), (20, 4), (25, 0), (10, 0), (10, 0)]
    for look, (running, waiting) in enumerate(gauges):
        saturation.note(Load(running=running, waiting=waiting), running + waiting, look / 4)
        limits.append(saturation.limit)
    assert limits == [0, 0, 0, 0, 20, 25, 50, 0, 0]
