"""Output limits, long prompts and images from coding agents, on the real engines."""

import itertools

import pytest

from tests.engines.servers.models import MODEL
from tests.facade.translating import PNG

PATHS = {
    "/v1/messages": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
}


async def ask(rig, path, content, limit):
    messages, limit_field = PATHS[path]
    body = {messages: [{"role": "user", "content": content}], limit_field: limit}
    return await rig.ask(path, model=MODEL, temperature=0, stream=True, **body)


# SGLang's own routes refuse only inside the stream, which a relay passes on as it is.
@pytest.mark.parametrize(
    ("engine", "mode", "path"),
    [
        case
        for case in itertools.product(("vllm", "sglang"), ("translate", "relay"), PATHS)
        if case[:2] != ("sglang", "relay")
    ],
    indirect=["engine"],
)
async def test_the_limit_is_clamped_and_a_long_prompt_is_refused(start_rig, engine, mode, path):
    rig = await start_rig(facade={"agent_apis": mode})
    await rig.attach(engine)
    context = rig.seen_as(engine).models[MODEL].context_limit
    for limit in (128_000, context - 2):
        reply = await ask(rig, path, "Say only the word hello.", limit)
        assert reply.chunks[-1]["type"] in ("message_stop", "response.completed"), reply.raw
        assert b"event: error" not in reply.raw
    reply = await ask(rig, path, "word " * (context + 9), 128_000)
    if path == "/v1/messages":
        assert reply.error["message"].startswith("prompt is too long"), reply.raw
    else:
        assert reply.error["code"] == "context_length_exceeded", reply.raw


@pytest.mark.parametrize("engine", ["vllm", "sglang"], indirect=True)
async def test_an_image_does_not_block_a_text_only_model(rig, engine):
    await rig.attach(engine)
    reply = await ask(rig, "/v1/responses", [{"type": "input_image", "image_url": PNG}], 4)
    assert reply.chunks[-1]["type"] in ("response.incomplete", "response.completed"), reply.raw
