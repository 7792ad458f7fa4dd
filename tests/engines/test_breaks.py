"""After a break the client has the undisturbed answer."""

import pytest

from tests.engines import table
from tests.engines.breaks import Breaks
from tests.engines.client import ask, call
from tests.engines.killing import answer_through_a_kill
from tests.engines.servers import sglang as sglang_server
from tests.engines.servers import vllm as vllm_server
from tests.engines.servers.server import ready

LONG = table.CHAT | table.USAGE | {"max_tokens": 30, "stream": True}


@pytest.fixture
async def rig(start_rig):
    return await start_rig(breaker_failures=1000)


# SGLang resumes from text, and the whitespace in this model's JSON does not tokenise back the same.
SGLANG = {name: row for name, row in table.SGLANG.items() if name != "schema"}


@pytest.mark.parametrize(
    ("engine", "row"), table.cases(vllm=table.VLLM, sglang=SGLANG), indirect=["engine"]
)
async def test_a_cut_stream_gives_the_undisturbed_answer(rig, engine, row):
    body, breaks = row | {"stream": True}, await Breaks.attach(rig, engine)
    undisturbed = await ask(engine, body)
    events = len(undisturbed.chunks)
    for after in sorted({2, 3, events // 2 + 1, events - 2, events - 1, events} - {-1, 0}):
        breaks.after = [after]
        broken = await ask(rig, body)
        assert not breaks.after
        assert broken.answer == undisturbed.answer, after
        assert len({chunk["id"] for chunk in broken.chunks}) <= len(undisturbed.choices)


@pytest.mark.parametrize(
    ("engine", "start"),
    [("vllm", vllm_server.vllm), ("sglang", sglang_server.sglang)],
    indirect=["engine"],
)
async def test_a_killed_server_leaves_the_undisturbed_answer(rig, processes, engine, start):
    resumed = await answer_through_a_kill(rig, ready(start(processes)), engine, LONG)
    assert resumed.answer == (await ask(engine, LONG)).answer
    assert len(rig.endings) == 1 and rig.fleet.plane.totals.requests == 1


async def test_an_answer_that_is_aborted_at_sglang_is_resumed(rig, sglang):
    await rig.attach(sglang)

    async def abort(outcome):
        if len(outcome.chunks) == 4:
            await call(sglang, "/abort_request", {"abort_all": True}, sglang_server.ADMIN_KEY)

    assert (await ask(rig, LONG, abort)).answer == (await ask(sglang, LONG)).answer
    assert rig.seen_as(sglang).state == "ready"
