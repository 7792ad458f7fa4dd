"""Real llama-servers, asked directly and through Tokenplane."""

import pytest

from data_plane.sidecar.engines.llamacpp.formats import FIELDS
from tests.engines import table
from tests.engines.client import ask, call
from tests.engines.killing import answer_through_a_kill
from tests.engines.servers.llamacpp import CONTEXT, llama_server
from tests.engines.servers.models import MODEL, gguf_file
from tests.engines.servers.server import ready
from tests.harness.waiting import until

MESSAGES = table.CHAT["messages"]


@pytest.fixture(scope="module")
def llamas(shared):
    (shared.folder / "slots").mkdir()
    flags = ("--metrics", "--cache-ram", 0, "--slot-save-path", shared.folder / "slots")
    return ready(*(llama_server(shared, *flags) for _ in range(2)))


async def same_as_direct(rig, engine, body):
    direct = await ask(engine, body)
    assert (await ask(rig, body)).answer == direct.answer
    return direct


async def test_llama_server_answers_as_it_does_directly(rig, llamas):
    engine = await rig.attach(llamas[0])
    profile = rig.seen_as(engine).profile
    assert (profile.kind, profile.capacity) == ("llamacpp", 2)
    assert profile.models[0].context_limit == CONTEXT
    assert profile.models[0].weights_identity.startswith(f"{gguf_file()} (")
    assert profile.kv_memory_tokens == 2 * CONTEXT
    for body in table.SMALL:
        direct = await ask(engine, body)
        assert (await ask(rig, body)).verbatim == direct.verbatim
        assert direct.text and direct.choices[0]["finish"]
    assert "Paris" in direct.text
    for stream in (False, True):
        overlong = {"prompt": "a b " * 600, "stream": stream}
        status, error = (await same_as_direct(rig, engine, overlong)).error
        assert (status, error["type"]) == (400, "exceed_context_size_error")
    await until(lambda: rig.seen_as(engine).load.HasField("running"))


async def test_an_image_for_a_text_model_is_a_client_error_and_no_one_is_blamed(rig, llamas):
    engines = [await rig.attach(each) for each in llamas]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = {"messages": table.user([image])}
    status, message = (await ask(engines[0], body)).error
    assert status == 500
    for _ in range(4):
        assert (await ask(rig, body)).error == (400, message)
    assert {rig.seen_as(engine).state for engine in engines} == {"ready"}


async def test_every_sampling_parameter_has_a_class(llamas):
    params = (await call(llamas[0], "/props"))["default_generation_settings"]["params"]
    assert "temperature" in params
    assert [name for name in params if name not in FIELDS] == []


async def test_in_router_mode_a_model_shows_its_limits_once_it_is_loaded(rig, processes):
    router = ready(llama_server(processes, "--metrics", router=True))
    seen = rig.seen_as(await rig.attach(router, probe_interval=0.05))
    await until(lambda: seen.load.HasField("running"))
    assert (seen.models[MODEL].cold, seen.models[MODEL].context_limit, seen.capacity) == (
        True,
        0,
        0,
    )
    identity = seen.models[MODEL].weights_identity
    endless = table.COUNTING | {"model": MODEL, "max_tokens": 450, "ignore_eos": True}
    async with rig.asking("/v1/completions", **endless):
        await until(lambda: seen.load.running == 1)
    assert (seen.models[MODEL].cold, seen.models[MODEL].context_limit) == (False, CONTEXT)
    assert (seen.capacity, seen.load.HasField("kv_usage")) == (2, False)
    assert seen.models[MODEL].weights_identity == identity and identity.endswith(f"{MODEL}.gguf")


async def test_llama_servers_other_routes_and_commands(rig, llamas):
    engine = await rig.attach(llamas[0])
    short = {"model": MODEL, "max_tokens": 2, "temperature": 0}
    for path, body in [("/tokenize", {"content": "Hello"}), ("/v1/embeddings", {"input": "Hi"})]:
        routed, direct = (
            await rig.ask(path, **short, **body),
            await rig.ask(path, engine=engine, **short, **body),
        )
        assert (routed.status, routed.raw) == (direct.status, direct.raw)
    messages = await rig.ask("/v1/messages", **short, messages=MESSAGES, stream=True)
    assert messages.chunks[-1] == {"type": "message_stop"}
    response = await rig.ask(
        "/v1/responses", model=MODEL, input="Hi", max_output_tokens=2, stream=True
    )
    assert response.chunks[-1]["type"] == "response.incomplete"

    long = {"prompt": "a b " * 600, "max_tokens": 1, "truncate_prompt_tokens": 9}
    assert (await ask(rig, long)).usage == [(9, 1, 10)]

    await engine.host.engine.check()
    await rig.ask(**short)
    await engine.host.engine.clear_cache()
    assert (await rig.ask(**short)).json["timings"]["cache_n"] == 0


async def test_kv_moves_between_two_llama_servers(rig, llamas, shared):
    folder = shared.folder / "slots"
    prefill = await rig.attach(llamas[0], role="prefill", slot_save_path=str(folder))
    await rig.attach(llamas[1], role="decode")
    for body in table.SMALL[2:]:
        await same_as_direct(rig, prefill, body)
    unseen = [{"role": "user", "content": "Name a river in Africa."}]
    reply = (await rig.ask(model=MODEL, messages=unseen, max_tokens=2)).json
    assert reply["timings"]["prompt_n"] == 1 < reply["usage"]["prompt_tokens"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] < reply["timings"]["cache_n"]
    assert rig.endings[-1].kv_bytes > 0
    samples = await rig.ask(model=MODEL, messages=unseen, max_tokens=2, n=3, temperature=0)
    assert len(samples.choices) == 3 and len(set(samples.choices)) == 1
    await until(lambda: not list(folder.iterdir()))


@pytest.mark.parametrize("body", [table.CHAT, table.CAPITAL])
async def test_a_killed_llama_server_leaves_the_undisturbed_answer(rig, llamas, processes, body):
    body = body | table.USAGE | {"max_tokens": 32, "stream": True}
    resumed = await answer_through_a_kill(rig, llama_server(processes), llamas[0], body)
    assert resumed.answer == (await ask(llamas[0], body)).answer


async def test_a_llama_server_that_would_begin_a_new_turn_regenerates(rig, processes):
    mortal, heir = llama_server(processes), llama_server(processes, "--no-prefill-assistant")
    body = table.CHAT | {"max_tokens": 32}
    assert (await answer_through_a_kill(rig, mortal, heir, body)).text == (
        await ask(heir, body)
    ).text
