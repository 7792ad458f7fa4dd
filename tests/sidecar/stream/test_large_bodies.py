"""Bodies above the size at which the sidecar leaves its event loop."""

import json
import threading

import pytest
from aiohttp import web

from data_plane.codec import slices
from data_plane.codec.jsontext import dump
from data_plane.runtime.large import LARGE_BYTES
from data_plane.sidecar.stream import answer, relay
from tests.sidecar.mocks.openai import MODEL, OpenAiMock
from tests.sidecar.rig import CHAT

PADDING = "é" * 5 * LARGE_BYTES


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
    [(CHAT, slices, "dump"), ("/v1/rerank", relay, "dump")],
)
async def test_only_a_large_request_is_written_in_a_thread(rig, monkeypatch, path, module, name):
    engine = await rig.attach(OpenAiMock(context=1 << 20), served_model_name=(f"public={MODEL}",))
    on_loop = watch(monkeypatch, module, name)
    for padding in ("", PADDING):
        on_loop.clear()
        messages = [{"role": "user", "content": padding}]
        await rig.ask(path, model="public", messages=messages)
        seen = engine.seen[-1]
        assert (seen.body["model"], seen.body["messages"]) == (MODEL, messages)
        assert seen.headers["content-length"] == str(len(seen.raw))
        assert set(on_loop) == {False} if padding else all(on_loop)


async def test_a_large_image_is_written_in_a_thread(rig, monkeypatch):
    engine = await rig.attach(OpenAiMock(context=1 << 20))
    on_loop = watch(monkeypatch, slices, "dump")
    image = {"type": "image_url", "image_url": {"url": f"data:,{PADDING}"}}
    messages = [{"role": "user", "content": [image]}]
    assert (await rig.ask(messages=messages)).status == 200
    assert engine.seen[-1].body["messages"] == messages
    assert set(on_loop) == {False}


def test_json_in_pieces_is_the_same_json():
    body = {"z": [{}, [], [1, 2], ['"\\\n😀x' * LARGE_BYTES, None]], 'a"': [[[[[[[0.1]]]]]]]}
    assert slices.write_object(body) == dump(body)


async def test_only_a_large_reply_is_read_in_a_thread(rig, monkeypatch):
    engine = await rig.attach(OpenAiMock())
    on_loop = watch(monkeypatch, answer, "dump")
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
