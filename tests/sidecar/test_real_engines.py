"""Real llama-servers and a real Ollama, asked directly and through Tokenplane."""

import asyncio
import signal

import openai
import pytest

from tests.harness.processes import Processes
from tests.harness.real_engines import CONTEXT, MODEL, llama_server, ollama
from tests.harness.waiting import until
from tests.sidecar.rig import WITH_USAGE

# The SDK marks the completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Count from one to ten."}]
CHAT = {"messages": MESSAGES, "max_tokens": 8}
COMPLETION = {"prompt": "The capital of France is", "max_tokens": 8}
REQUESTS = [
    CHAT,
    CHAT | {"stream": True},
    CHAT | WITH_USAGE | {"temperature": 0.9, "seed": 3},
    COMPLETION | {"stop": ["."]},
    COMPLETION | WITH_USAGE,
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("engines")) as processes:
        (processes.folder / "slots").mkdir()
        yield processes


@pytest.fixture(scope="module")
def llamas(shared):
    flags = ("--metrics", "--cache-ram", 0, "--slot-save-path", shared.folder / "slots")
    return [llama_server(shared, *flags) for _ in range(2)]


async def outcome(url, body, on_text=lambda text: None):
    """What the `openai` SDK makes of a request: text, finish reason and usage, or an error."""
    body = {"model": MODEL, "temperature": 0} | body
    text, finish, usage = "", None, None
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        api = client.chat.completions if "messages" in body else client.completions
        try:
            reply = await api.create(**body)
        except openai.APIStatusError as error:
            return error.status_code, error.body
        async for chunk in reply if body.get("stream") else only(reply):
            if counts := chunk.usage:
                usage = counts.prompt_tokens, counts.completion_tokens, counts.total_tokens
            for choice in chunk.choices:
                message = getattr(choice, "delta", None) or getattr(choice, "message", None)
                text += (message.content or "") if "messages" in body else choice.text
                finish = choice.finish_reason or finish
                on_text(text)
    return text, finish, usage


async def only(item):
    yield item


async def same_as_direct(rig, engine, body):
    direct = await outcome(engine.url, body)
    assert await outcome(rig.url, body) == direct
    return direct


async def test_llama_server_answers_as_it_does_directly(rig, llamas):
    engine = await rig.attach(llamas[0])
    profile = rig.seen_as(engine).profile
    assert (profile.kind, profile.capacity, profile.models[0].context_limit) == (
        "llamacpp",
        2,
        CONTEXT,
    )
    for body in REQUESTS:
        text, finish, _ = await same_as_direct(rig, engine, body)
        assert text and finish
    assert "Paris" in text
    for stream in (False, True):
        status, error = await same_as_direct(
            rig, engine, {"prompt": "a b " * 600, "stream": stream}
        )
        assert (status, error["type"]) == (400, "exceed_context_size_error")
    await until(lambda: rig.seen_as(engine).load.HasField("running"))


async def test_llama_servers_other_routes_and_commands(rig, llamas):
    engine = await rig.attach(llamas[0])
    ask = {"model": MODEL, "max_tokens": 2, "temperature": 0}
    for path, body in [("/tokenize", {"content": "Hello"}), ("/v1/embeddings", {"input": "Hi"})]:
        routed, direct = (
            await rig.ask(path, **ask, **body),
            await rig.ask(path, engine=engine, **ask, **body),
        )
        assert (routed.status, routed.raw) == (direct.status, direct.raw)
    messages = await rig.ask("/v1/messages", **ask, messages=MESSAGES, stream=True)
    assert messages.chunks[-1] == {"type": "message_stop"}
    response = await rig.ask(
        "/v1/responses", model=MODEL, input="Hi", max_output_tokens=2, stream=True
    )
    assert response.chunks[-1]["type"] == "response.completed"

    long = {"prompt": "a b " * 600, "max_tokens": 1, "extra_body": {"truncate_prompt_tokens": 9}}
    assert (await outcome(rig.url, long))[2] == (9, 1, 10)

    await engine.host.engine.check()
    await rig.ask(**ask)
    await engine.host.engine.clear_cache()
    assert (await rig.ask(**ask)).json["timings"]["cache_n"] == 0


async def test_kv_moves_between_two_llama_servers(rig, llamas, shared):
    folder = shared.folder / "slots"
    prefill = await rig.attach(llamas[0], role="prefill", slot_save_path=str(folder))
    await rig.attach(llamas[1], role="decode")
    for body in REQUESTS[2:]:
        await same_as_direct(rig, prefill, body)
    unseen = [{"role": "user", "content": "Name a river in Africa."}]
    reply = (await rig.ask(model=MODEL, messages=unseen, max_tokens=2)).json
    assert reply["timings"]["prompt_n"] == 1 < reply["usage"]["prompt_tokens"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] < reply["timings"]["cache_n"]
    assert rig.endings[-1].kv_bytes > 0
    samples = await rig.ask(model=MODEL, messages=unseen, max_tokens=2, n=3, temperature=0)
    assert len(samples.choices) == 3 and len(set(samples.choices)) == 1
    await until(lambda: not list(folder.iterdir()))


async def answer_through_a_kill(rig, mortal, heir, body):
    """kill -9 the engine that has begun the answer. It is frozen while its heir attaches."""
    await rig.attach(mortal)
    begun = asyncio.Event()

    def freeze(text):
        if len(text) > 8 and not begun.is_set():
            mortal.send_signal(signal.SIGSTOP)
            begun.set()

    answer = asyncio.create_task(outcome(rig.url, body, freeze))
    await begun.wait()
    await rig.attach(heir)
    assert not answer.done()
    mortal.kill()
    return await answer


@pytest.mark.parametrize("body", [CHAT, COMPLETION])
async def test_a_killed_llama_server_leaves_the_undisturbed_answer(rig, llamas, processes, body):
    body = body | WITH_USAGE | {"max_tokens": 32}
    resumed = await answer_through_a_kill(rig, llama_server(processes), llamas[0], body)
    assert resumed == await outcome(llamas[0].url, body)


async def test_a_llama_server_that_would_begin_a_new_turn_does_not_resume(rig, processes):
    mortal, heir = llama_server(processes), llama_server(processes, "--no-prefill-assistant")
    with pytest.raises(openai.APIError, match="cannot be continued"):
        await answer_through_a_kill(rig, mortal, heir, CHAT | {"stream": True, "max_tokens": 32})


async def test_ollama_answers_as_it_does_directly(rig, processes):
    engine = await rig.attach(await ollama(processes), probe_interval=0.1)

    def model():
        [listed] = rig.seen_as(engine).profile.models
        return listed.name, listed.cold, listed.context_limit

    assert (rig.seen_as(engine).profile.kind, model()) == ("ollama", (f"{MODEL}:latest", True, 0))
    overlong = {"prompt": "a b " * 600, "max_tokens": 1}
    for body in [*REQUESTS, overlong]:
        assert (await same_as_direct(rig, engine, body))[1] in ("stop", "length"), body
    assert (await same_as_direct(rig, engine, {"prompt": [1, 2]}))[0] == 400
    assert (await outcome(rig.url, {"messages": MESSAGES, "max_completion_tokens": 2}))[2][1] == 2
    await until(lambda: model()[1:] == (False, CONTEXT))

    await engine.host.engine.clear_weights()
    await until(lambda: model()[1:] == (True, CONTEXT))
    await engine.host.engine.update_weights("")
    await until(lambda: model()[1:] == (False, CONTEXT))
