"""An agent's answer resumes after a failure, on each API and with each resume capability."""

import asyncio

import pytest

from tests.facade.engines import Scripted, stay_silent
from tests.harness.agent_engine import PIECES, SAID, acting
from tests.harness.agents import APIS, ERRORS, Agents
from tests.harness.fleet import Fleet
from tests.harness.scripts import TOOLS
from tests.harness.waiting import until
from tokenplane.v1.profile_pb2 import (
    REACH_BETWEEN_CALLS,
    REACH_INSIDE_CALLS,
    REACH_REASONING,
    REACH_TEXT,
)
from tokenplane.v1.request_pb2 import ChatRequest, Progress, Resume

REACHES = (0, REACH_TEXT, REACH_REASONING, REACH_BETWEEN_CALLS, REACH_INSIDE_CALLS)
ASK = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "stream": True}


class Pair:
    """Two engines, which run the scripts in turn and then the undisturbed one."""

    def __init__(self, reach):
        self.scripts, self.attempts = [], []
        abilities = {"resumes": bool(reach), "reach": reach}
        self.engines = [Scripted(self._run, abilities=abilities) for _ in range(2)]

    async def join(self, site):
        for engine in self.engines:
            await site.add(engine)
        return self

    async def _run(self, attempt):
        self.attempts.append(attempt)
        await (self.scripts.pop(0) if self.scripts else acting())(attempt)


@pytest.mark.parametrize("reach", REACHES)
async def test_a_break_at_any_piece_leaves_the_sdks_final_object_as_it_was(start_site, reach):
    site = await start_site(breaker_failures=1000, retry_delay=0)
    pair = await Pair(reach).join(site)
    async with Agents(site.url) as agents:
        for api in APIS:
            whole = await agents.ask(api, "Hi", TOOLS)
            assert whole.said == SAID
            for place in range(len(PIECES) + 1):
                pair.scripts = [acting(place)]
                headers = {"x-hold-tool-calls": ("true", "false")[(place + APIS.index(api)) % 2]}
                assert await agents.ask(api, "Hi", TOOLS, headers=headers) == whole, (api, place)
                assert not pair.scripts


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "other",
    [
        [("reasoning", "I "), ("reasoning", "doubt.")],
        [("reasoning", "I think. More"), *PIECES[2:]],
        [*PIECES[:2], *PIECES[5:]],
        PIECES[:3],
        [*PIECES[:5], *PIECES[8:]],
    ],
    ids=["other words", "longer reasoning", "no text", "shorter", "other tool"],
)
async def test_two_answers_are_never_spliced(site, api, other):
    pair = await Pair(0).join(site)
    pair.scripts = [acting(7), acting(pieces=other)]
    async with Agents(site.url) as agents:
        with pytest.raises(ERRORS, match="came out differently"):
            await agents.ask(api, "Hi", TOOLS, headers={"x-hold-tool-calls": "false"})


async def test_a_call_that_was_held_back_may_come_out_differently(site):
    pair = await Pair(REACH_REASONING).join(site)
    pair.scripts = [acting(10), acting(pieces=[*PIECES[:5], *PIECES[8:]])]
    async with Agents(site.url) as agents:
        assert (await agents.ask("chat", "Hi", TOOLS)).calls == SAID[2][1:]


@pytest.mark.parametrize(
    ("reach", "settings", "body", "pieces"),
    [
        (REACH_REASONING, {}, {}, 0),
        (REACH_BETWEEN_CALLS, {}, {}, 3),
        (REACH_BETWEEN_CALLS, {}, {"tool_choice": "required"}, 0),
        (REACH_BETWEEN_CALLS, {}, {"parallel_tool_calls": False}, 0),
        (REACH_INSIDE_CALLS, {}, {}, 5),
        (REACH_REASONING, {"hold_tool_calls": False}, {}, 5),
        (REACH_REASONING, {"resume": False}, {}, 5),
    ],
)
async def test_a_call_is_held_back_until_it_is_whole_and_the_stream_kept_alive(
    start_site, reach, settings, body, pieces
):
    site = await start_site(sse_comment_interval=0.1, **settings)
    pair = await Pair(reach).join(site)
    pair.scripts = [acting(10, stay_silent)]
    async with site.http.post("/v1/chat/completions", json=ASK | body) as reply:
        await reply.content.readuntil(b"look.")
        assert (await reply.content.readuntil(b": keep-alive")).count(b'"tool_calls"') == pieces


async def test_a_long_call_is_let_go_in_few_events(site):
    pieces = [("call", "air"), ("arguments", '{"city": "'), *[("arguments", "o")] * 9000]
    await site.add(Scripted(acting(pieces=[*pieces, ("arguments", '"}')])))
    async with site.http.post("/v1/chat/completions", json=ASK) as reply:
        assert (await reply.read()).count(b"data: ") < 2100
    async with Agents(site.url) as agents:
        answer = await agents.ask("chat", "Hi", TOOLS)
    assert answer.calls == [("air", {"city": "o" * 9000})]


async def test_a_call_keeps_its_id_when_it_is_written_again(site):
    pair = await Pair(REACH_REASONING).join(site)
    pair.scripts = [acting(10)]
    headers = {"x-hold-tool-calls": "false"}
    async with site.http.post("/v1/chat/completions", json=ASK, headers=headers) as reply:
        stream = await reply.read()
    assert (stream.count(b'"id":"call_'), stream.count(b'"name"')) == (2, 2)
    assert stream.endswith(b"[DONE]\n\n") and len(pair.attempts) == 2


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("place", [1, 4, 7, 10])
async def test_an_agents_answer_survives_its_control_plane(api, place):
    pair = Pair(REACH_BETWEEN_CALLS)
    async with Fleet() as one, Fleet() as two, Fleet() as own:
        await one.add(pair.engines[0], control_plane=(one.address, two.address))
        await until(lambda: two.plane.registry.engines and one.plane.registry.engines)
        url = await own.facade(await one.remote(two))

        async def stop_the_replica(attempt):
            serving = one if one.plane.jobs else two
            await until(lambda: next(iter(serving.plane.jobs)).deltas == place)
            pair.stopping = asyncio.create_task(serving.server.stop())
            await stay_silent(attempt)

        pair.scripts = [acting(place, stop_the_replica)]
        async with Agents(url) as agents:
            assert (await agents.ask(api, "Hi", TOOLS)).said == SAID
        assert pair.attempts[1].resume.choices[0].reasoning
        await pair.stopping


async def test_a_grpc_client_resumes_inside_a_call(site):
    await Pair(REACH_REASONING).join(site)
    calls = '[{"index": 0, "id": "mine", "function": {"name": "air", "arguments": "{\\"ci"}}]'
    progress = Progress(reasoning=SAID[0], text=SAID[1], tool_calls_json=calls)
    body = ChatRequest(
        messages=ASK["messages"], tools_json="[{}]", resume=Resume(choices=[progress])
    )
    choices = [x async for each in site.fleet.inference.StreamChat(body) for x in each.choices]
    assert choices[0].tool_calls_json == '[{"index":0,"function":{"arguments":"ty\\": "}}]'
    assert [bool(x.text or x.reasoning_content) for x in choices] == [False] * 6
    assert choices[-1].finish_reason == "tool_calls"
