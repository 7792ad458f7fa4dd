import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_plane.codec.outputs import decode_output, output_json
from tests.codec.strategies import anything, floats, integers, objects, same, some, texts
from tokenplane.v1.output_pb2 import Output

counts = st.integers(0, 9)
TOKEN = {"token": "é", "logprob": -0.5, "bytes": [195, 169]}
CHAT_LOGPROBS = {"content": [TOKEN | {"top_logprobs": [TOKEN, TOKEN | {"bytes": None}]}]}
COMPLETION_LOGPROBS = {
    "text_offset": [0],
    "token_logprobs": [-0.5],
    "tokens": ["a"],
    "top_logprobs": [{"b": -0.25, "a": -0.5}],
}


def wild(**keys):
    return objects(wild=True, **keys)


tokens = wild(token=texts, logprob=floats, bytes=some(counts), top_logprobs=some(st.just(TOKEN)))
logprobs = (
    st.sampled_from([CHAT_LOGPROBS, COMPLETION_LOGPROBS])
    | wild(content=some(tokens))
    | st.fixed_dictionaries({key: some(anything) for key in COMPLETION_LOGPROBS})
)
message = wild(role=texts, content=texts, reasoning_content=texts, tool_calls=some(anything))
choices = wild(
    index=counts, message=message, delta=message, text=texts, logprobs=logprobs, finish_reason=texts
)
usage = wild(
    prompt_tokens=counts,
    total_tokens=integers,
    completion_tokens=counts,
    prompt_tokens_details=wild(cached_tokens=counts, audio_tokens=counts),
)
vectors = wild(object=texts, index=counts, embedding=texts | some(floats | integers))
outputs = wild(
    id=texts, created=integers, model=texts, choices=some(choices), data=some(vectors), usage=usage
)


@pytest.mark.parametrize(
    ("kind", "streamed"),
    [("chat", False), ("chat", True), ("completion", True), ("embedding", False)],
)
@given(value=outputs)
def test_json_to_protobuf_to_json_is_the_same_value(kind, streamed, value):
    wire = decode_output(kind, value, streamed).SerializeToString()
    assert same(output_json(kind, Output.FromString(wire), streamed), value)


@pytest.mark.parametrize("choice", [{}, {"delta": {}}, {"delta": None}, {"delta": {"content": ""}}])
def test_an_empty_delta_differs_from_none(choice):
    value = {"choices": [choice]}
    assert same(output_json("chat", decode_output("chat", value, True), True), value)


def test_usual_values_are_typed():
    choice = {"delta": {"content": "é"}, "logprobs": CHAT_LOGPROBS, "finish_reason": "stop"}
    counted = {"prompt_tokens": 9, "prompt_tokens_details": {"audio_tokens": 0, "cached_tokens": 4}}
    output = decode_output("chat", {"id": "a", "choices": [choice], "usage": counted}, True)
    assert output.verbatim
    assert (output.usage.prompt_tokens, output.usage.cached_tokens) == (9, 4)
    typed = output.choices[0]
    assert (typed.text, typed.finish_reason, typed.extra_json) == ("é", "stop", "")
    assert typed.logprobs[0].top[0].token_bytes == "é".encode()
    completion = decode_output("completion", {"choices": [{"logprobs": COMPLETION_LOGPROBS}]}, True)
    assert [other.token for other in completion.choices[0].logprobs[0].top] == ["b", "a"]
    embedding = decode_output("embedding", {"data": [{"embedding": [0.5, 0]}]}, False)
    assert embedding.embeddings[0].values == [0.5, 0]


def test_a_changed_count_of_cached_tokens_joins_the_other_details():
    details = {"audio_tokens": 1, "cached_tokens": 4}
    output = decode_output("chat", {"usage": {"prompt_tokens_details": details}}, False)
    output.usage.cached_tokens = 0
    written = output_json("chat", output, False)["usage"]["prompt_tokens_details"]
    assert same(written, {"audio_tokens": 1, "cached_tokens": 0})


def test_token_ids_are_never_written_and_infinity_is_a_number():
    choice = {"token_ids": [7], "logprobs": [{"token": "a", "logprob": -math.inf}]}
    [written] = output_json("completion", Output(choices=[choice]), True)["choices"]
    assert list(written) == ["logprobs"]
    assert written["logprobs"]["token_logprobs"] == [-9999]
