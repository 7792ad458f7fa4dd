"""What the facade reads from a checkpoint, and what it must read again in every request."""

import pytest

from data_plane.codec.checkpoints import STRIDE_BYTES, Checkpoints
from tests.facade.test_agent_streams import HISTORY, USER, ask_as_codex, overflowing
from tests.facade.translating import chat_engine, chat_of

RESPONSES = "/v1/responses"
LONG = {"role": "user", "content": "x" * STRIDE_BYTES}
TURNS = [{"role": role, "content": "Go on"} for role in ("assistant", "user") * 2]


@pytest.fixture
async def site(start_site):
    return await start_site(api_key=("key", "other"))


@pytest.fixture
def skipped(monkeypatch):
    """For each request, the number of items that were not parsed."""
    counts, keep = [], Checkpoints.keep
    monkeypatch.setattr(
        Checkpoints,
        "keep",
        lambda self, body: (counts.append(body.checkpoint.start), keep(self, body)),
    )
    return counts


async def ask(site, path, key="key", **body):
    return await site.call("POST", path, json=body, headers={"authorization": f"Bearer {key}"})


async def test_a_team_continues_only_from_its_own_checkpoints(site, skipped):
    engine = await chat_engine(site)
    for path, key in ("/v1/chat/completions", "messages"), (RESPONSES, "input"):
        for secret in "key", "other", "key":
            assert (await ask(site, path, secret, **{key: [LONG, *TURNS]}))[0] == 200
            assert chat_of(engine)["messages"] == [LONG, *TURNS]
    assert skipped == [0, 0, 2] * 2


async def test_a_deleted_response_does_not_live_on_in_a_checkpoint(site):
    await chat_engine(site)
    _, first = await ask(site, RESPONSES, input="One")
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    bodies = (
        {"input": [LONG, reference, *TURNS]},
        {"input": [LONG, *TURNS], "previous_response_id": first["id"]},
    )
    assert [(await ask(site, RESPONSES, **body))[0] for body in bodies] == [200, 200]
    await site.call("DELETE", f"{RESPONSES}/{first['id']}", headers={"x-api-key": "key"})
    assert [(await ask(site, RESPONSES, **body))[0] for body in bodies] == [404, 404]


async def test_codex_compacts_for_an_answer_that_is_before_the_checkpoint(start_site, skipped):
    await chat_engine(site := await start_site(), overflowing())
    for _ in range(2):
        [event] = await ask_as_codex(site, [LONG, *HISTORY, USER, USER, USER])
        assert event["type"] == "response.completed"
    assert skipped[1]
