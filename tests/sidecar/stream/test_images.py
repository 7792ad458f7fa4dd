"""An image in a coding agent's conversation, on a model with and without vision."""

import json

import pytest

from data_plane.sdk.relaxing import IMAGE_NOTE
from tests.facade.translating import PNG
from tests.sidecar.mocks.openai import Refusal
from tests.sidecar.mocks.vllm import VllmMock

PARTS = [{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": PNG}]
ASK = {"input": [{"role": "user", "content": PARTS}], "max_output_tokens": 399, "store": False}


def refusing_images(engine, status, message):
    async def handler(request):
        if PNG in await request.text():
            raise Refusal(status, message)
        return await engine.generate(request)

    engine.on_generate(handler)


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "toy is not a multimodal model"), (500, "image input is not supported - hint: mmproj")],
)
async def test_a_text_only_model_is_told_that_there_was_an_image(rig, status, message):
    refusing_images(engine := await rig.attach(VllmMock()), status, message)
    assert (await rig.ask("/v1/responses", **ASK)).json["status"] == "completed"
    [sent] = engine.generations[-1].body["messages"]
    assert [part["text"] for part in sent["content"]] == ["Look", IMAGE_NOTE]
    content = [{"type": "image_url", "image_url": {"url": PNG}}]
    assert (await rig.ask(messages=[{"role": "user", "content": content}])).status == 400


async def test_a_model_with_vision_gets_the_image_and_reports_a_bad_one(rig):
    engine = await rig.attach(VllmMock())
    assert (await rig.ask("/v1/responses", **ASK)).status == 200
    assert PNG in json.dumps(engine.generations[-1].body)
    refusing_images(engine, 400, "cannot identify image file")
    assert (await rig.ask("/v1/responses", **ASK)).status == 400
