"""Following KV events over real ZMQ sockets. tests/engines does it with vLLM's and SGLang's own."""

import importlib.util

import msgspec
import pytest
import zmq
import zmq.asyncio
from aiohttp import web

from data_plane.contract.failure import StartupError
from tests.harness.waiting import until
from tests.sidecar.mocks.vllm import RANK_METRICS, VllmMock
from tests.sidecar.rig import COMPLETIONS

PROMPT = list(range(1, 40)) * 10


class Publisher:
    def __init__(self, context):
        self._socket = context.socket(zmq.XPUB)
        self.config = {"publisher": "zmq"}
        self.config["endpoint"] = f"tcp://*:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.number = 0

    async def has_subscriber(self):
        await self._socket.recv()

    async def send(self, *events, payload=None):
        payload = payload or msgspec.msgpack.encode([0.0, events])
        await self._socket.send_multipart([b"", self.number.to_bytes(8, "big"), payload])
        self.number += 1

    async def store(self):
        blocks = list(range(len(PROMPT) // 10))
        event = {"block_hashes": blocks, "token_ids": PROMPT, "block_size": 10}
        await self.send({"type": "BlockStored"} | event)


@pytest.fixture
async def engine():
    """A vLLM with two ranks."""
    context, mock = zmq.asyncio.Context(), VllmMock(context=4096)
    mock.ranks, mock.publishers = 2, [Publisher(context), Publisher(context)]

    async def sources(request):
        return web.json_response({n: each.config for n, each in enumerate(mock.publishers)})

    mock.routes["/kv_event_sources"] = sources
    yield mock
    context.destroy(linger=0)


async def cached_on_rank_one(
    rig,
    engine,
):
    await rig.attach(engine)
    publisher, seen = engine.publishers[1], rig.seen_as(engine)
    await publisher.has_subscriber()
    assert not seen.abilities.reports_cache  # Not before the socket has shown that it works.
    await publisher.send({"type": "AllBlocksCleared"})
    await until(lambda: seen.abilities.reports_cache)
    await publisher.store()
    rank = {"x-data-parallel-rank": "1"}
    reply = await rig.ask(COMPLETIONS, prompt=PROMPT, max_tokens=2, headers=rank)
    assert reply.status == 200
    await until(lambda: len(engine.host.state._cache[1]) == 4)
    return publisher, rig.fleet.plane.routing.targets_of(seen)[1].cache


async def test_a_removal_reaches_the_index_of_its_rank(rig, engine):
    publisher, cache = await cached_on_rank_one(rig, engine)
    await publisher.send({"type": "BlockRemoved", "block_hashes": list(range(25, 39))})
    await until(lambda: len(cache) == 2)


@pytest.mark.parametrize("mishap", ["gap", "restart", "garbage"])
async def test_what_can_no_longer_be_vouched_for_is_forgotten(rig, engine, mishap):
    publisher, cache = await cached_on_rank_one(rig, engine)
    publisher.number = {"gap": 9, "restart": 0}.get(mishap, publisher.number)
    await publisher.send(payload=b"\xc1" if mishap == "garbage" else None)
    await until(lambda: not len(cache))
    assert (await rig.ask(max_tokens=2)).status == 200


async def test_without_pyzmq_the_sidecar_says_what_to_install(rig, engine, monkeypatch, caplog):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    await rig.attach(engine)
    assert "extra `kv-events`" in caplog.text
    with pytest.raises(StartupError, match="--kv-events needs pyzmq"):
        await rig.attach(VllmMock(), kv_events="tcp://127.0.0.1:1")


@pytest.mark.parametrize(
    ("labels", "flag", "tokens"),
    [
        ('block_size="16",kv_cache_size_tokens="900",num_gpu_blocks="100"', 0, 900),
        ('block_size="16",num_gpu_blocks="100"', 0, 800),
        ('block_size="16",num_gpu_blocks="None"', 0, 0),
        ('block_size="16",enable_prefix_caching="False",num_gpu_blocks="100"', 0, 0),
        ('block_size="16",num_gpu_blocks="100"', 5000, 5000),
    ],
)
async def test_the_size_of_each_ranks_memory(rig, labels, flag, tokens):
    async def metrics(request):
        ranks = [RANK_METRICS.replace("RANK", rank) for rank in "01"]
        return web.Response(text="".join(ranks) + f"vllm:cache_config_info{{{labels}}} 1.0\n")

    (engine := VllmMock()).routes["/metrics"] = metrics
    await rig.attach(engine, kv_memory_tokens=flag)
    assert rig.seen_as(engine).profile.kv_memory_tokens == tokens


async def test_a_bad_address_is_named(rig):
    with pytest.raises(StartupError, match=r"--kv-events must be .* not 'localhost:5557'"):
        await rig.attach(VllmMock(), kv_events="localhost:5557")
