"""Reading a request from a checkpoint gives the same result as reading all of it."""

import json
import random
import time

import pytest

from data_plane.access.keys import Access
from data_plane.apis.catalog import APIS
from data_plane.apis.translation.reading import Untranslatable
from data_plane.codec import checkpoints
from data_plane.codec.checkpoints import IDLE_SECONDS, Body, Checkpoints
from data_plane.contract.failure import Failure
from tests.apis.test_conversation import messages_body, random_steps, responses_body
from tests.apis.translated import MESSAGES, RESPONSES, SCHEMA, finish, user, whole
from tokenplane.v1.output_pb2 import Output

CHAT = "/v1/chat/completions"
CIPHER = Access().cipher("")
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(autouse=True)
def short_strides(monkeypatch):
    monkeypatch.setattr(checkpoints, "STRIDE_BYTES", 64)


def outcome(path, body):
    """Everything that a request's body determines: the chat, the stored chain, or the error."""
    api = APIS[path]
    try:
        if not api.is_translated:
            return api.read_from_checkpoint(body, {})
        request, writer, _ = api.translate(body.parse(), None, CIPHER, body.checkpoint)
    except Failure as failure:
        return failure.message, failure.param
    except Untranslatable as field:
        return field.path
    request.ClearField("response_id")
    echoed = whole(writer, [Output(choices=[{"text": "Yes"}]), finish("stop")]).get("tools")
    return request, echoed, writer._call_ids, (record := writer.record()) and record.messages_json


def read(cache, path, data, scope="team"):
    """Read `data` with and without the cache. Return the number of items that it skipped."""
    body = cache.find(data, APIS[path].layout, scope)
    assert outcome(path, body) == outcome(path, Body(data)), data
    cache.keep(body)
    return body.checkpoint.start


def tool(path, name):
    if path == CHAT:
        return {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    if path == MESSAGES:
        return {"name": name, "input_schema": SCHEMA, "novel": 1}
    return {"type": "function", "name": name, "parameters": SCHEMA, "novel": 1}


def new_items(path, rng, turn):
    """A turn's items. Some change the reader's other state, or are unusual or invalid."""
    steps, name = random_steps(rng, 100 * turn)[:4], f"late{turn}"
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": name} | MARK]}
        usual = [user(f'é"\n{text}' * 9) for _, text, _ in steps]
        rare = [call, user([{"image_url": {"url": name}}]), user([{"type": "text", "text": name}])]
    elif path == MESSAGES:
        usual = messages_body(steps)["messages"]
        added = {"type": "tool_definition", "definition": tool(path, name)}
        rare = [
            {"role": "system", "content": [{"type": "tool_addition", "tool": added}]},
            user() | {"output_config": {"effort": rng.choice(["low", "high"])}},
        ]
    else:
        usual = responses_body(steps)["input"]
        effort = {"effort": rng.choice(["low", "high"]), name: 1}
        rare = [
            {"type": "additional_tools", "tools": [tool(path, name)]},
            {"type": "configuration_update", "reasoning": effort},
            {"type": "reasoning", "encrypted_content": CIPHER.encrypt(name)},
        ]
    return [*usual, *rng.sample([*rare, user() | {name: 1}], rng.randint(0, 2))]


def variant(path, rng, body):
    """The body of one request, with a change that its conversation does not keep."""
    key = APIS[path].layout.key
    items, at = list(body[key]), rng.randrange(len(body[key]))
    bad = rng.choice(
        [5, None, {"role": 1}, user(["bare"]), user("\ud800"), user([{"type": "audio"}])]
    )
    changes = [
        {key: [*items[:-1], items[-1] | MARK]},
        {key: [*items[:at], user("edited"), *items[at + 1 :]]},
        {key: items[: at + 1]},
        {key: [*items, bad]},
        {key: [*items, {"type": "compaction_trigger"}]},
        {"tools": [tool(path, "other")]},
        {"tools": [{"type": "web_search"}]},
        {"system": "Other", "instructions": "Other", "novel": 1},
        {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}},
    ]
    if rng.random() < 0.1:  # The conversation's bytes first occur in another field.
        return {"metadata": {key: items}} | body | rng.choice(changes)
    return body | rng.choice(changes)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_cached_and_uncached_reads_are_equal(path):
    key, requests, hits = APIS[path].layout.key, 0, 0
    for seed in range(20):
        rng, cache = random.Random(seed), Checkpoints(1 << 20)
        style = rng.choice([{"separators": (",", ":")}, {"indent": 1}, {}])
        fields = [(key, []), ("tools", [tool(path, "f")]), ("system", "Be brief"), ("model", "m")]
        body = dict(rng.sample(fields, len(fields)))
        for turn in range(10):
            body[key] += new_items(path, rng, turn)
            for each in rng.sample([body, variant(path, rng, body)], 2):
                data = json.dumps(each, **style).encode()
                requests, hits = requests + 1, hits + bool(read(cache, path, data))
    assert hits > requests / 3


def conversation(turns, name="a", **fields):
    messages = [user(f"{name} {turn} " * 20) for turn in range(turns)]
    return json.dumps({"messages": messages} | fields, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-1] + b',"messages":[{"role":"user","content":"last wins"}]}',
        lambda data: data[:-1],
        lambda data: data[:-2] + b",]}",
        lambda data: data[:-1] + b',"deep":%b%b}' % (b"[" * 300, b"]" * 300),
        lambda data: b"[%b]" % data,
    ],
)
def test_a_malformed_body_with_a_known_prefix_is_read_as_without_it(change):
    read(cache := Checkpoints(1 << 20), CHAT, conversation(9))
    read(cache, CHAT, change(conversation(10)))


def test_checkpoints_are_not_shared_between_scopes_or_cache_salts():
    read(cache := Checkpoints(1 << 20), CHAT, conversation(9))
    assert not read(cache, CHAT, conversation(9), scope="other team")
    assert read(cache, CHAT, conversation(9)) == 6
    assert not read(cache, CHAT, conversation(9, cache_salt="private"))


def test_claude_codes_changing_billing_block_and_cache_markers_do_not_prevent_a_hit():
    def turn(number):
        texts = f"x-anthropic-billing-header: cch={number}", "Be brief"
        system = [{"type": "text", "text": text} for text in texts]
        data = conversation(number, system=system)
        return data.replace(b'"}],"system"', b'","cache_control":{"type":"ephemeral"}}],"system"')

    cache = Checkpoints(1 << 20)
    assert [read(cache, MESSAGES, turn(number)) for number in (8, 9, 10)] == [0, 5, 6]


def test_a_conversation_keeps_one_checkpoint_until_it_is_idle():
    grown, fresh = Checkpoints(1 << 20), Checkpoints(1 << 20)
    for turns in range(5, 20):
        read(grown, CHAT, conversation(turns))
    read(fresh, CHAT, conversation(19))
    assert grown.used == fresh.used > 0
    grown.expire(time.monotonic() - 1)
    assert grown.used
    grown.expire(time.monotonic() + IDLE_SECONDS + 1)
    assert not grown.used


def test_the_least_recently_used_checkpoints_are_evicted_at_the_limit():
    cache = Checkpoints(limit := 10_000)
    for name in range(20):
        read(cache, CHAT, conversation(9, name))
        assert bool(read(cache, CHAT, conversation(9, "busy"))) == bool(name)
        assert cache.used <= limit
    assert not read(cache, CHAT, conversation(9, 0))
