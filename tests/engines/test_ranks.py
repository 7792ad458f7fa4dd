"""Two data-parallel ranks behind one port, each with a cache of its own."""

import pytest

from tests.engines import table
from tests.engines.breaks import Breaks
from tests.engines.client import ask, assert_same_chunks, call, metric
from tests.engines.servers.models import MODEL
from tests.engines.servers.server import ready
from tests.engines.servers.sglang import sglang
from tests.engines.servers.vllm import PARSERS, vllm
from tests.harness.waiting import until

SERVERS = pytest.mark.parametrize("engine", ["two_vllm", "two_rust", "two_sglang"], indirect=True)


@pytest.fixture(scope="module")
def two_vllm(shared):
    return ready(vllm(shared, ranks=2))


@pytest.fixture(scope="module")
def two_rust(shared):
    """vLLM with its Rust frontend."""
    return ready(vllm(shared, *PARSERS, ranks=2, env={"VLLM_USE_RUST_FRONTEND": "1"}))


@pytest.fixture(scope="module")
def two_sglang(shared):
    return ready(sglang(shared, "--max-running-requests", 8, ranks=2))


async def work_by_rank(engine):
    """A count that grows with each prompt that a rank takes, from the engine itself."""
    if by_rank := await metric(engine, "vllm:prefix_cache_queries_total", "engine"):
        return [by_rank["0"], by_rank["1"]]
    loads = sorted((await call(engine, "/v1/loads"))["loads"], key=lambda load: load["dp_rank"])
    return [load["total_prefill_uncached_tokens"] for load in loads]


async def ranks_that_work(engine, *requests):
    before = await work_by_rank(engine)
    for request in requests:
        await request

    async def grown():
        after = await work_by_rank(engine)
        return [rank for rank in (0, 1) if after[rank] > before[rank]]

    return await until(grown)


def story(hero, question):
    prefix = f"This is the long story of {hero}, who lived by the sea. " * 24
    return {"messages": table.user(prefix + question), "max_tokens": 2}


@SERVERS
async def test_six_requests_with_one_prefix_reach_one_rank(rig, engine):
    await rig.attach(engine)
    assert rig.seen_as(engine).ranks == 2
    homes = []
    for hero in ("Anna", "Boris"):
        asked = [ask(rig, story(hero, f"Question {n}?")) for n in range(6)]
        homes += await ranks_that_work(engine, *asked)
        cached = [ending.usage.cached_tokens for ending in rig.endings[-6:]]
        assert cached[0] < 64 and min(cached[1:]) > 256
    assert sorted(homes) == [0, 1]
    await until(lambda: len(rig.seen_as(engine).load.ranks) == 2)


@SERVERS
async def test_a_clients_own_rank_is_honoured(rig, engine):
    await rig.attach(engine)
    for turn, rank in enumerate((1, 1, 0)):
        asked = ask(rig, story("Carla", f"{turn}?"), headers={"X-data-parallel-rank": str(rank)})
        assert await ranks_that_work(engine, asked) == [rank]
    for bad in ("2", "first"):
        refused = await ask(rig, table.CHAT, headers={"X-data-parallel-rank": bad})
        assert (refused.error[0], refused.error[1]["param"]) == (400, "x-data-parallel-rank")


async def test_sglang_has_the_capacity_of_both_ranks_and_takes_a_rank_in_the_body(rig, two_sglang):
    await rig.attach(two_sglang)
    assert rig.seen_as(two_sglang).capacity == 16
    for turn, rank in enumerate((1, 1, 0)):
        asked = ask(rig, story("Dora", f"{turn}?") | {"routed_dp_rank": rank})
        assert await ranks_that_work(two_sglang, asked) == [rank]
    body = {
        "model": MODEL,
        "text": "Emil went far. " * 60,
        "sampling_params": {"max_new_tokens": 1},
    }
    replies = [await call(rig, "/generate", body) for _ in range(4)]
    assert len({reply["meta_info"]["dp_rank"] for reply in replies}) == 1


@pytest.mark.parametrize(
    "name", ["chat", "completion", "echo", "characters of several tokens", "tool call", "reasoning"]
)
async def test_the_rust_frontend_is_vllm_and_its_chunks_pass_unchanged(rig, two_rust, name):
    await rig.attach(two_rust)
    assert rig.seen_as(two_rust).profile.kind == "vllm"
    await assert_same_chunks(rig, two_rust, table.VLLM[name] | {"stream": True})


@pytest.mark.parametrize("name", ["chat with usage", "agent's turn", "stop string"])
async def test_the_rust_frontend_continues_an_answer(rig, two_rust, name):
    body, breaks = table.VLLM[name] | {"stream": True}, await Breaks.attach(rig, two_rust)
    breaks.after = [5]
    assert (await ask(rig, body)).answer == (await ask(two_rust, body)).answer
    assert not breaks.after
