"""Responses that the router stores: chains, GET, DELETE and cancel."""

import openai
import pytest

from tests.facade.engines import Scripted, stay_silent
from tests.facade.translating import chat_engine, chat_of
from tests.harness.agent_engine import PIECES, SAID, acting
from tests.harness.agents import Agents
from tests.harness.fleet import Fleet
from tests.harness.waiting import until


@pytest.fixture
async def site(start_site):
    return await start_site(api_key=("key", "other"))


@pytest.fixture
async def responses(site):
    async with Agents(site.url) as agents:
        yield agents.openai.responses


async def test_a_chain_has_all_its_turns_but_not_their_instructions(site, responses):
    engine = await chat_engine(site, acting(pieces=PIECES[:8]))
    async with responses.stream(model="default", input="One", instructions="Old") as stream:
        first = await stream.get_final_response()
    made = first.output[2].call_id
    result = {"type": "function_call_output", "call_id": made, "output": "Cold"}
    engine.script = acting(pieces=PIECES[:5])
    second = await responses.create(input=[result], previous_response_id=first.id)
    await responses.delete(first.id)
    await responses.create(input="Three", previous_response_id=second.id, instructions="New")
    messages = chat_of(engine)["messages"]
    assert [x["content"] for x in messages] == ["New", "One", SAID[1], "Cold", SAID[1], "Three"]
    assert (messages[2]["reasoning_content"], messages[2]["tool_calls"][0]["id"]) == (SAID[0], made)
    assert second.previous_response_id == first.id


async def test_item_references_are_resolved_for_their_owner_only(site, responses):
    engine = await chat_engine(site)
    first = await responses.create(input="One")
    question = {"role": "user", "content": "One"}
    await responses.create(input=[question, *first.output])
    replayed = chat_of(engine)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[0]["type"]  # It is optional.
    await responses.create(input=[question, *references])
    assert chat_of(engine) == replayed and replayed["messages"][1]["content"] == SAID[1]
    with pytest.raises(openai.BadRequestError, match="a second time"):
        await responses.create(input=references * 2)
    async with Agents(site.url, "other") as other:
        with pytest.raises(openai.NotFoundError, match=r"input\[0\].id"):
            await other.openai.responses.create(input=references)
    await responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=first.output[0].id):
        await responses.create(input=references)


async def test_references_to_many_responses_keep_their_order(site, responses):
    async def echo(attempt):
        await attempt.send(chat_of(engine)["messages"][-1]["content"])

    engine = await chat_engine(site, echo)
    texts = [str(number) for number in range(19)]
    made = [await responses.create(input=text) for text in texts]
    await responses.create(input=[{"id": each.output[0].id} for each in made])
    assert chat_of(engine)["messages"][1]["content"].split() == texts


async def test_a_response_is_there_until_it_is_deleted(site, responses):
    await chat_engine(site)
    made = await responses.create(input="Hi")
    assert await responses.retrieve(made.id) == made
    with pytest.raises(openai.BadRequestError, match="completed"):
        await responses.cancel(made.id)
    await responses.delete(made.id)
    assert not await site.fleet.server.responses.memory.sizes()
    for act in (responses.retrieve, responses.delete, responses.cancel):
        with pytest.raises(openai.NotFoundError, match=made.id):
            await act(made.id)


async def test_store_false_keeps_nothing(site, responses):
    await chat_engine(site)
    made = await responses.create(input="Hi", store=False)
    assert not await site.fleet.server.responses.memory.sizes()
    with pytest.raises(openai.NotFoundError) as missing:
        await responses.create(input="More", previous_response_id=made.id)
    assert missing.value.param == "previous_response_id"


async def test_one_key_cannot_reach_anothers_responses(site, responses):
    engine = await chat_engine(site)
    stored = await responses.create(input="Secret")
    engine.script = acting(3, stay_silent)
    async with (
        await responses.create(input="Hi", stream=True) as stream,
        Agents(site.url, "other") as other,
    ):
        theirs = other.openai.responses
        for id in (stored.id, (await anext(stream)).response.id):
            for act in (theirs.retrieve, theirs.delete, theirs.cancel):
                with pytest.raises(openai.NotFoundError):
                    await act(id)
            with pytest.raises(openai.NotFoundError):
                await theirs.create(input="Repeat it", previous_response_id=id)
        assert engine.running == 1
    assert (await site.get(f"/v1/responses/{stored.id}"))[0] == 401


async def test_a_running_response_is_seen_and_can_be_cancelled(site, responses):
    engine = await chat_engine(site, acting(3, stay_silent))
    stream = await responses.create(input="Hi", stream=True)
    id = (await anext(stream)).response.id
    while (await anext(stream)).type != "response.output_text.delta":
        pass
    assert (await responses.retrieve(id)).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="still running"):
        await responses.create(input="More", previous_response_id=id)
    cancelled = await responses.cancel(id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "Let ")
    with pytest.raises(openai.APIError, match="cancelled"):
        [event async for event in stream]
    await until(lambda: not engine.running)
    assert await responses.retrieve(id) == await responses.cancel(id) == cancelled


async def test_a_response_that_does_not_fit_is_still_answered(start_site):
    site = await start_site(store_memory_mb=1)
    await chat_engine(site)
    made = await site.openai.responses.create(input="x" * (2 << 20))
    assert (made.output_text, made.store) == (SAID[1], False)
    assert not await site.fleet.server.responses.memory.sizes()


async def test_a_chain_goes_on_over_another_facade_and_after_a_replicas_death():
    async with Fleet() as one, Fleet() as two, Fleet() as own:
        engine = Scripted(acting(pieces=PIECES[:5]), abilities={})
        await one.add(engine, control_plane=(one.address, two.address))
        await until(lambda: one.plane.registry.engines and two.plane.registry.engines)
        remotes = [await one.remote(two) for _ in range(2)]
        urls = [await own.facade(remote) for remote in remotes]
        async with Agents(urls[0]) as here, Agents(urls[1]) as there:
            first = await here.openai.responses.create(input="One")
            await one.server.stop()
            await there.openai.responses.create(input="Two", previous_response_id=first.id)
        assert [x["content"] for x in chat_of(engine)["messages"]] == ["One", SAID[1], "Two"]
