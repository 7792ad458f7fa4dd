import json

import pytest

from data_plane.apis.catalog import APIS
from data_plane.apis.relay import MAX_PROMPT_BYTES
from data_plane.contract.failure import Failure


def relay(path, **body):
    return APIS[path].read(json.dumps(body).encode(), {}).relay


def test_the_body_is_kept_and_routing_gets_what_it_needs():
    body = b'{ "model":"m", "stream":true, "previous_response_id":"r1", "max_output_tokens":9 }'
    headers = {"anthropic-version": "1", "authorization": "Bearer key", "x-api-key": "key"}
    request = APIS["/v1/responses"].read(body, {k.encode(): v.encode() for k, v in headers.items()})
    assert request.stream
    sent = request.relay
    assert (sent.body, sent.model, sent.state_key, sent.max_tokens) == (body, "m", "r1", 9)
    assert dict(sent.headers) == {"anthropic-version": "1"}
    assert relay("/generate", sampling_params={"max_new_tokens": 4}).max_tokens == 4


def test_a_growing_conversation_keeps_its_prefix_as_the_cache_mark_moves():
    def turn(role, text, marked=False):
        part = {"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
        return {"role": role, "content": [part] if marked else text}

    first = relay("/v1/messages", messages=[turn("user", "one", True)], system="be brief")
    turns = [turn("user", "one"), turn("assistant", "two"), turn("user", "three", True)]
    second = relay("/v1/messages", system="be brief", messages=turns)
    assert first.prompt.startswith(b"be brief")
    assert second.prompt.startswith(first.prompt)
    assert second.prompt.endswith(b"three")


def test_an_image_counts_by_its_identity_and_not_by_its_size():
    def prompt(data):
        return relay("/v1/messages", messages=[{"content": [{"source": {"data": data}}]}]).prompt

    assert prompt("a" * 100_000) != prompt("b" * 100_000)
    assert len(prompt("a" * 100_000)) < 100


def test_the_prompt_is_bounded():
    assert len(relay("/generate", text=["é" * MAX_PROMPT_BYTES] * 2).prompt) == MAX_PROMPT_BYTES


@pytest.mark.parametrize("key", ["model", "stream", "previous_response_id"])
def test_a_field_that_routing_reads_must_have_its_type(key):
    with pytest.raises(Failure) as caught:
        relay("/v1/responses", **{key: [1]})
    assert caught.value.param == key
