"""The size of the KV memory, the KV events, and the simulator's model of both."""

import asyncio
import json
import math
import re
import signal
from random import Random

import pytest
from playwright.async_api import expect

from control_plane.simulator.clock import VirtualClock
from control_plane.simulator.conversations import Conversation, Turn
from control_plane.simulator.engine import VirtualEngine, Work
from control_plane.simulator.settings import SimulateSettings
from tests.dashboard.browser import opened
from tests.engines.client import ask, call
from tests.engines.servers.models import MODEL
from tests.engines.servers.server import needs_only_loopback, port_block, ready
from tests.engines.servers.sglang import sglang
from tests.engines.servers.vllm import vllm
from tests.harness import scripts
from tests.harness.relay import Relay
from tests.harness.scripted_model import scripted_model
from tests.harness.waiting import until
from tokenplane.v1.admin_pb2 import ExplainRouteRequest

BLOCK_TOKENS, MEMORY_TOKENS = 32, 8192
SERVERS = pytest.mark.parametrize("engine", ["small_vllm", "small_sglang"], indirect=True)


@pytest.fixture(scope="module")
def folder(shared):
    """A model that computes long prompts quickly."""
    return scripted_model(shared.folder / "scripted", scripts.SCRIPTS)


class Restartable:
    def __init__(self, launch):
        needs_only_loopback("vLLM publishes its KV events on every address")
        self._launch, self._port = launch, port_block()
        self.events_port, self.replay_port = self._port + 5, self._port + 6
        self.start()

    def start(self):
        config = {"publisher": "zmq", "endpoint": f"tcp://*:{self.events_port}"}
        config["replay_endpoint"] = f"tcp://127.0.0.1:{self.replay_port}"
        self.process = ready(self._launch(self._port, config))
        self.url = self.process.url


@pytest.fixture(scope="module")
def small_vllm(shared, folder):
    def launch(port, config):
        events = json.dumps(config | {"enable_kv_cache_events": True})
        flags = (
            "--num-gpu-blocks-override",
            MEMORY_TOKENS // BLOCK_TOKENS,
            "--max-model-len",
            4096,
        )
        return vllm(shared, *flags, "--kv-events-config", events, model=folder, port=port)

    return Restartable(launch)


@pytest.fixture(scope="module")
def small_sglang(shared, folder):
    def launch(port, config):
        flags = ("--max-total-tokens", MEMORY_TOKENS, "--context-length", 4096)
        events = json.dumps(config)
        return sglang(shared, *flags, "--kv-events-config", events, model=folder, port=port)

    return Restartable(launch)


def story(name):
    """Three kilobytes, and in this model nearly as many tokens."""
    return [{"role": "user", "content": Random(name).randbytes(1500).hex()}]


async def tell(server, name, stream=False):
    """Gives the share of the prompt that the engine had cached."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    usage = (await ask(server, {"messages": story(name), "max_tokens": 2} | options)).chunks[-1][
        "usage"
    ]
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) / usage[
        "prompt_tokens"
    ]


async def indexed(rig, name):
    """The share of the prompt that the index has."""
    request = {"chat": {"model": MODEL, "messages": story(name)}}
    reply = await rig.fleet.admin.ExplainRoute(ExplainRouteRequest(request=request))
    return reply.candidates[0].cached_tokens / reply.prompt_tokens


async def becomes(rig, name, least, most):
    async def is_within():
        return least <= await indexed(rig, name) <= most

    await until(is_within)


async def follow(rig, engine, **settings):
    await rig.attach(engine, probe_interval=0.2, **settings)
    await until_exact(rig, engine)


async def until_exact(rig, engine):
    async def is_exact():
        await tell(engine, Random().random())
        return rig.seen_as(engine).abilities.reports_cache

    await until(is_exact)


async def keep(rig, engine, name, stream=False):
    """Send a prompt through the router, and wait for the sidecar's word that it is cached."""
    await tell(rig, name, stream)
    [account] = rig.fleet.plane.routing.targets_of(rig.seen_as(engine))
    await until(lambda: len(account.cache) and min(account.cache._entries.values()) == 0)
    assert await indexed(rig, name) == 1


async def check_dashboard(rig):
    """The page shows the share of KV memory that one running request holds, and then 0%."""
    body = {"messages": story("shown"), "max_tokens": 100, "ignore_eos": True, "stream": False}
    ((prompt_tokens, _, total_tokens),) = (await ask(rig, body)).usage
    least = 100 * prompt_tokens // MEMORY_TOKENS
    most = math.ceil(100 * (total_tokens + 2 * BLOCK_TOKENS) / MEMORY_TOKENS)
    held = re.compile("|".join(f"^{percent}%$" for percent in range(least, most + 1)))
    async with opened(rig.url) as page:
        figures = page.locator("[data-label='KV memory'] > span")  # The model's and the engine's.
        shown = asyncio.create_task(expect(figures).to_have_text([held, held]))
        while not shown.done():
            await ask(rig, body)
        await shown
        await expect(figures).to_have_text(["0%", "0%"])


@SERVERS
@pytest.mark.parametrize("stream", [False, True])
async def test_the_index_shrinks_as_the_engine_evicts(rig, engine, stream):
    """The evicting prompts bypass the router, so only the events can tell of them."""
    await follow(rig, engine)
    assert rig.seen_as(engine).profile.kv_memory_tokens == MEMORY_TOKENS
    await keep(rig, engine, name := f"kept {stream}", stream)
    await tell(engine, f"first {stream}")
    assert await indexed(rig, name) == 1
    await tell(engine, f"second {stream}")
    await becomes(rig, name, 0, 0.9)
    claimed = await indexed(rig, name)
    assert claimed == pytest.approx(await tell(engine, name), abs=0.2)
    if stream:
        await check_dashboard(rig)


@SERVERS
@pytest.mark.parametrize("replays", [True, False])
async def test_lost_events_are_fetched_again_or_else_the_index_is_emptied(rig, engine, replays):
    async with Relay(engine.events_port) as relay:
        replay = f",tcp://127.0.0.1:{engine.replay_port}" * replays
        await follow(rig, engine, kv_events=f"tcp://{relay.address}{replay}")
        await keep(rig, engine, older := f"older {replays}")
        await keep(rig, engine, newer := f"newer {replays}")
        relay.forwarding.clear()
        await tell(engine, f"unseen {replays}")
        assert await indexed(rig, older) == 1
        relay.hang_up()
        relay.forwarding.set()

        async def has_noticed():
            await ask(engine, {"prompt": Random().randbytes(20).hex(), "max_tokens": 1})
            return await indexed(rig, older) < 1

        await until(has_noticed)
        assert await indexed(rig, newer) == replays


@pytest.mark.parametrize("engine", ["small_vllm"], indirect=True)
async def test_the_simulator_finds_as_many_cached_tokens_as_the_real_engine(engine):
    """Six conversations take turns at random, and outgrow the memory."""
    await call(engine, "/reset_prefix_cache", {})
    settings = SimulateSettings(block_tokens=BLOCK_TOKENS, cache_tokens=MEMORY_TOKENS)
    clock, rng, real, modelled = VirtualClock(), Random(0), [], []
    virtual = VirtualEngine(settings, 1e6, clock, _Unheard())
    turns = [Turn(0, 700 + 150 * n, 12, n - 1, 500 + 150 * n) for n in range(10)]
    playing = [Conversation(turns, 200).requests(number, BLOCK_TOKENS) for number in range(6)]
    for conversation in rng.sample(playing * len(turns), 6 * len(turns)):
        _, request = next(conversation)
        blocks = (Random(block).choices(range(60, 120), k=BLOCK_TOKENS) for block in request.blocks)
        ids = [id for block in blocks for id in block][: request.prompt_tokens]
        body = {"prompt": ids, "max_tokens": request.output_tokens, "ignore_eos": True}
        usage = (await ask(engine, body)).chunks[0]["usage"]
        real.append((usage["prompt_tokens_details"] or {}).get("cached_tokens", 0))
        virtual.submit(work := Work(request))
        clock.advance(100)
        modelled.append(work.cached_tokens)
    assert sum(real) < 0.9 * 6 * sum(turn.kept_tokens for turn in turns)  # Some were evicted.
    # vLLM keeps one block for itself.
    assert modelled == pytest.approx(real, abs=BLOCK_TOKENS)


class _Unheard:
    def computed(self, _):
        pass

    ended = evicted = computed


@SERVERS
async def test_the_events_of_a_restarted_engine_are_followed_anew(rig, engine):
    await follow(rig, engine)
    await keep(rig, engine, "before")
    engine.process.signal_all(signal.SIGKILL)
    await until(lambda: rig.seen_as(engine).halted)
    await asyncio.to_thread(engine.start)
    await until(lambda: not rig.seen_as(engine).halted)
    await becomes(rig, "before", 0, 0)
    await until_exact(rig, engine)
    await keep(rig, engine, "after")
    for number in range(3):
        await tell(engine, number)
    await becomes(rig, "after", 0, 0)
