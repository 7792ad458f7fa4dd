"""A real Ollama, asked directly and through Tokenplane."""

import asyncio

import pytest

from tests.engines import table
from tests.engines.breaks import Breaks
from tests.engines.client import ask, call
from tests.engines.servers.models import MODEL
from tests.engines.servers.ollama import CONTEXT, ollama
from tests.harness.agents import APIS, Agents
from tests.harness.waiting import until


@pytest.fixture(scope="module")
def server(shared):
    return ollama(shared)


def unnamed(outcome):
    """Through Tokenplane a reply has the model's listed name, whatever it was called."""
    chunks, error = outcome.verbatim
    return [chunk | {"model": None} for chunk in chunks], error


async def test_ollama_answers_as_it_does_directly(rig, server):
    await rig.attach(server)
    assert rig.seen_as(server).profile.kind == "ollama"
    [tag] = (await call(server, "/api/tags"))["models"]
    assert rig.seen_as(server).profile.models[0].weights_identity == tag["digest"]
    for body in [*table.SMALL, {"prompt": "a b " * 600, "max_tokens": 1}]:
        direct = await ask(server, body)
        assert direct.choices[0]["finish"] in ("stop", "length")
        assert unnamed(await ask(rig, body)) == unnamed(direct), body
    refused = await ask(server, {"prompt": [1, 2]})
    assert (await ask(rig, {"prompt": [1, 2]})).error == refused.error
    assert refused.error[0] == 400
    limited = await ask(rig, {"messages": table.CHAT["messages"], "max_completion_tokens": 2})
    assert limited.usage[0][1] == 2


@pytest.mark.parametrize("name", [MODEL.upper(), f"library/{MODEL}", f"Library/{MODEL}:LATEST"])
async def test_a_model_answers_to_the_names_that_ollama_takes(rig, server, name):
    await rig.attach(server)
    body = table.CAPITAL | {"model": name}
    direct = await ask(server, body)
    assert direct.text and (await ask(rig, body)).answer == direct.answer


async def test_a_model_is_unloaded_and_loaded_again(rig, server):
    sidecar = (await rig.attach(server, probe_interval=0.1)).host.engine

    def model():
        [listed] = rig.seen_as(server).profile.models
        return listed.name, listed.cold, listed.context_limit

    await ask(rig, table.CAPITAL)
    await until(lambda: model() == (f"{MODEL}:latest", False, CONTEXT))
    await sidecar.clear_weights()
    await until(lambda: model()[1:] == (True, CONTEXT))
    await sidecar.update_weights("")
    await until(lambda: model()[1:] == (False, CONTEXT))


@pytest.mark.parametrize("api", APIS)
async def test_a_broken_answer_is_written_again_under_the_same_seed(start_rig, server, api):
    rig = await start_rig(breaker_failures=1000)
    breaks = await Breaks.attach(rig, server)
    asked = {"temperature": 0.8, "max_output_tokens" if api == "responses" else "max_tokens": 60}
    question, asked["stop"] = "What is the capital of France? Answer in a sentence.", ["."]
    async with Agents(rig.url) as agents:
        breaks.by_request["cut"] = [3]
        broken = await agents.ask(api, question, headers={"x-request-id": "cut"}, **asked)
        (_, first), (_, second) = breaks.streams["cut"]
        assert first == second
        whole = await agents.ask(api, question, seed=first["seed"], **asked)
    assert (broken.text, broken.final["usage"]) == (whole.text, whole.final["usage"])


async def test_the_queue_of_ollama_stays_in_the_router(rig, server):
    await rig.attach(server)
    asked = {"model": MODEL, "stream": True, "temperature": 0, "max_tokens": 100}
    streams = [asyncio.create_task(rig.ask(**asked)) for _ in range(12)]
    await until(lambda: rig.seen_as(server).health.saturated_at)
    async with rig.asking(model=MODEL, max_tokens=1) as later:
        await until(rig.fleet.plane.waiting)
        for stream in streams:
            stream.cancel()
        assert (await later).status == 200
