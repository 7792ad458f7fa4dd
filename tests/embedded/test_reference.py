"""Greedy answers equal transformers' in fp32. record_reference.py wrote them down."""

import json
from pathlib import Path

import pytest

from tests.harness.model import model_folder, tiny_model

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
GREEDY = {"temperature": 0, "max_tokens": 24}


async def test_the_real_model_answers_as_in_transformers(embedded):
    driver = await embedded(model=str(model_folder()))
    replies = [
        driver.ask(messages=[{"role": "user", "content": case["prompt"]}], **GREEDY)
        if case["chat"]
        else driver.ask(case["prompt"], **GREEDY)
        for case in REFERENCE["real"]
    ]
    for case, reply in zip(REFERENCE["real"], replies, strict=True):
        assert (await reply).text() == case["text"]
        assert reply.ending.usage.prompt_tokens == case["prompt_tokens"]
        assert reply.ending.usage.completion_tokens == case["completion_tokens"]


@pytest.mark.parametrize("case", REFERENCE["tiny"], ids=lambda case: str(case["changes"])[:40])
async def test_other_llamas_answer_as_in_transformers(embedded, tmp_path, case):
    driver = await embedded(model=str(tiny_model(tmp_path / "other", **case["changes"])))
    reply = await driver.ask(list(range(200)), **GREEDY)
    assert reply.tokens() == case["tokens"]
