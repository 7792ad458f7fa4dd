"""Bodies above the size at which the sidecar leaves its event loop."""

import json
import threading

import pytest
from aiohttp import web

from data_plane.sidecar import answer, generation, relay, upstream
from data_plane.sidecar.large import LARGE_BYTES
from tests.sidecar.mocks.openai import MODEL, OpenAiMock
from tests.sidecar.rig import CHAT

PADDING = "é" * LARGE_BYTES


def watch(monkeypatch, module, name):
    """For each call of a function, whether it ran on the event loop's thread."""
    function, on_loop, loop_thread = getattr(module, name), [], threading.current_thread()

    def watched(*arguments):
        on_loop.append(threading.current_thread() is loop_thread)
        return function(*arguments)

    monkeypatch.setattr(module, name, watched)
    return on_loop


@pytest.mark.parametrize(
    ("path", "module", "name"),
    [(CHAT, generation, "request_json"), (CHAT, upstream, "dump"), ("/v1/rerank", relay, "dump")],
)
async def test_only_a_large_request_is_written_in_a_thread(rig, monkeypatch, path, module, name):
    engine = await rig.attach(OpenAiMock(), served_model_name=(f"public={MODEL}",))
    on_loop = watch(monkeypatch, module, name)
    for padding in ("", PADDING):
        on_loop.clear()
        await rig.ask(path, model="public", padding=padding)
        seen = engine.seen[-1]
        assert (seen.body["model"], seen.body["padding"]) == (MODEL, padding)
        assert seen.headers["content-length"] == str(len(seen.raw))
        assert set(on_loop) == {not padding}


async def test_only_a_large_reply_is_read_in_a_thread(rig, monkeypatch):
    engine = await rig.attach(OpenAiMock())
    on_loop = watch(monkeypatch, answer, "decode_output")
    for inputs in (1, LARGE_BYTES // 50):
        body = {"path": "/v1/embeddings", "input": ["a"] * inputs}
        assert (await rig.ask(**body)).json == (await rig.ask(engine=engine, **body)).json
    assert on_loop == [True, False]


async def test_a_large_reply_is_read_as_leniently_as_a_small_one(rig):
    async def handler(request):
        reply = {"choices": [{"index": 0, "text": PADDING, "score": float("-inf")}]}
        return web.Response(text=json.dumps(reply), content_type="application/json")

    (await rig.attach(OpenAiMock())).on_generate(handler)
    assert (await rig.ask()).json["choices"] == [{"index": 0, "text": PADDING, "score": None}]
