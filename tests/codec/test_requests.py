import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_plane.codec.jsontext import MAX_NESTING
from data_plane.codec.requests import decode_request, request_json, request_schema
from data_plane.contract.failure import Failure
from tests.codec.strategies import anything, floats, integers, objects, same, some, texts
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST
from tokenplane.v1.request_pb2 import Request

HELLO = [{"role": "user", "content": "hello"}]
counts = st.integers(1, 2**31 - 1)
ids = some(st.integers(0, 2**31 - 1), 1)
schemas = st.dictionaries(texts, anything, max_size=3)
prompts = texts | ids | some(texts, 1) | some(ids, 1) | st.just([12, "mixed"])
parts = objects(type=texts, text=texts, image_url=schemas)
messages = objects(
    {"role": texts},
    content=texts | some(parts) | some(texts),
    name=texts,
    tool_calls=some(schemas),
    tool_call_id=texts,
)
generation = {
    "model": texts,
    "max_tokens": counts | st.just(-1),
    "max_completion_tokens": counts,
    "n": counts,
    "temperature": floats | st.integers(0, 9),
    "top_k": st.integers(-1, 99),
    "seed": integers,
    "stop": texts | some(texts),
    "stop_token_ids": ids | st.just([]),
    "ignore_eos": st.booleans(),
    "logit_bias": st.dictionaries(counts.map(str) | st.sampled_from(["007", "٣", "hi"]), floats),
    "stream": st.booleans(),
    "stream_options": objects(include_usage=st.booleans()),
    "user": texts,
}
BODIES = {
    "chat": objects(
        {"messages": some(messages, 1)},
        **generation,
        logprobs=st.booleans(),
        tools=some(schemas),
        tool_choice=texts | schemas,
        response_format=schemas,
    ),
    "completion": objects({"prompt": prompts}, **generation, logprobs=counts, echo=st.booleans()),
    "embedding": objects(
        {"input": prompts}, model=texts, dimensions=counts, encoding_format=texts, stream=anything
    ),
}


def decode(kind="chat", **body):
    return decode_request(kind, json.dumps(body).encode())


def refusal(kind, body):
    with pytest.raises(Failure) as caught:
        decode_request(kind, body if isinstance(body, bytes) else json.dumps(body).encode())
    assert caught.value.reason == REASON_INVALID_REQUEST
    return caught.value


@pytest.mark.parametrize("kind", BODIES)
@given(data=st.data())
def test_json_to_protobuf_to_json_is_the_same_value(kind, data):
    body = data.draw(BODIES[kind])
    wire = decode(kind, **body).SerializeToString()
    assert same(request_json(Request.FromString(wire)), body)


@pytest.mark.parametrize("kind", BODIES)
@given(data=st.data())
def test_any_value_under_a_known_key_survives_or_is_refused_by_name(kind, data):
    key = data.draw(st.sampled_from(list(request_schema(kind)["properties"])))
    body = {"messages": HELLO, "prompt": "a", "input": "a", key: data.draw(anything)}
    try:
        request = decode(kind, **body)
    except Failure as failure:
        assert failure.param.startswith(key)
    else:
        assert same(request_json(request), body)


def test_usual_values_are_typed():
    chat = decode(model="m", messages=HELLO, max_tokens=5, temperature=0, stop="x", stream=True)
    assert chat.stream
    assert (chat.chat.model, chat.chat.messages[0].content) == ("m", "hello")
    sampling = chat.chat.sampling
    assert (sampling.max_tokens, sampling.stop, sampling.HasField("temperature")) == (
        5,
        ["x"],
        True,
    )
    assert not chat.chat.extra_json
    assert not chat.chat.spelling.key_order
    assert decode("completion", prompt=[1, 2]).completion.prompts[0].token_ids == [1, 2]
    assert [p.text for p in decode("embedding", input=["a", "b"]).embedding.inputs] == ["a", "b"]


@pytest.mark.parametrize("seed", [2**63 - 1, -(2**63), 2**64 - 1, 10**30 + 1])
def test_large_integers_survive(seed):
    value = request_json(decode(messages=HELLO, seed=seed, bootstrap_room=seed))
    assert (value["seed"], value["bootstrap_room"]) == (seed, seed)


def test_a_typed_field_that_was_set_later_wins_and_resume_stays_out():
    request = decode(max_tokens=None, messages=HELLO, stream=False)
    request.chat.sampling.max_tokens = 3
    request.chat.resume.seed = 1
    request.stream = True
    assert same(request_json(request), {"max_tokens": 3, "messages": HELLO, "stream": True})


def test_extra_json_cannot_turn_a_plain_request_into_a_stream():
    request = Request(chat={"messages": HELLO, "extra_json": '{"stream":true}'})
    assert request_json(request)["stream"] is False


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("chat", {"messages": HELLO, "temperature": 5, "max_tokens": -1, "top_logprobs": -1}),
        ("chat", {"messages": [{"role": "narrator", "content": None}], "max_tokens": 8.0}),
        ("chat", {"messages": [], "prompt_token_ids": [1, 2]}),
        ("chat", {"messages": HELLO, "logit_bias": [[15043, False]]}),
        ("completion", {"prompt": {"prompt_string": "a"}, "logprobs": True}),
        ("completion", {"prompt": ""}),
        ("embedding", {"messages": HELLO}),
    ],
)
def test_what_some_engine_accepts_is_let_through(kind, body):
    assert same(request_json(decode(kind, **body)), body)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": ["hello"]}, "messages"),
        ({"messages": [*HELLO, {"content": "a"}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        ({"messages": [{"role": "u", "content": [{"text": 1}]}]}, "messages[0].content[0].text"),
        ({"model": 3}, "model"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"max_tokens": "ten"}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"max_tokens": 2**31}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": [1]}, "stop"),
        ({"logit_bias": {"1": "high"}}, "logit_bias"),
        ({"tools": {}}, "tools"),
        ({"user": "\ud800"}, "user"),
        ({"messages": [{"role": "user", "content": "a\udc00"}]}, "messages"),
    ],
)
def test_bad_input_is_refused_with_the_field_named(change, param):
    failure = refusal("chat", {"messages": HELLO} | change)
    assert failure.param == param
    assert failure.message.startswith(param)


@pytest.mark.parametrize("prompt", [None, [], 3, [1.5], [-1], [2**31], [[]], [True], [None]])
def test_a_bad_prompt_is_refused(prompt):
    assert refusal("completion", {"prompt": prompt}).param == "prompt"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"a":"\xff"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_refused(body):
    assert refusal("chat", body).message.startswith("the body")


def test_a_byte_order_mark_is_skipped():
    assert decode_request("completion", b'\xef\xbb\xbf{"prompt":"a"}').completion.prompts


def test_the_limit_on_nesting_is_exact():
    def body(levels):
        return b'{"prompt":"a","deep":%b%b}' % (b"[" * (levels - 1), b"]" * (levels - 1))

    assert "deep" in request_json(decode_request("completion", body(MAX_NESTING)))
    assert refusal("completion", body(MAX_NESTING + 1)).param == "deep"


@pytest.mark.parametrize(
    ("chat", "param"),
    [
        ({"tools_json": "[oops"}, "tools_json"),
        ({"tool_choice_json": "auto"}, "tool_choice_json"),
        ({"extra_json": "[1]"}, "extra_json"),
        ({"extra_json": "[" * 100_000}, "extra_json"),
        ({"messages": [{"tool_calls_json": "{"}]}, "tool_calls_json"),
    ],
)
def test_a_grpc_clients_broken_json_field_is_named(chat, param):
    with pytest.raises(Failure) as caught:
        request_json(Request(chat=chat))
    assert (caught.value.reason, caught.value.param) == (REASON_INVALID_REQUEST, param)
