"""Messages that stay JSON mean the same as typed ones, to routing and to every engine."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from control_plane.admission.prompt import digest_of
from data_plane.apis.catalog import APIS
from data_plane.codec.jsontext import dump
from data_plane.codec.limits import MAX_JSON_BYTES
from data_plane.codec.messages import check_json_messages, type_messages
from data_plane.codec.prompts import typed_prompt
from data_plane.codec.requests import decode_request, request_json
from data_plane.contract.failure import Failure
from tests.codec.strategies import anything, objects, same, some
from tests.codec.test_requests import BODIES, HELLO
from tokenplane.v1.request_pb2 import Request

MARK = {"cache_control": {"type": "ephemeral"}}
AGENTS_TURN = {
    "tools": [{"type": "function", "function": {"name": "é" * 600}} | MARK],
    "messages": [
        {"content": [{"type": "text", "text": "Look."} | MARK, {"image_url": {}}], "role": "user"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"} | MARK], "audio": None},
        {"role": "tool", "tool_call_id": "1", "name": "f", "content": "3"},
    ],
}
borderline = objects(
    role=st.just("user") | anything,
    content=anything | some(objects(type=anything, text=anything)),
    name=anything,
    tool_calls=anything,
    tool_call_id=anything,
)


def outcome(body, json_messages):
    try:
        data = json.dumps(body).encode()
        return (
            APIS["/v1/chat/completions"].read(data, {})
            if json_messages
            else decode_request("chat", data)
        )
    except Failure as failure:
        return failure.message


@given(
    BODIES["chat"] | st.just(AGENTS_TURN) | st.fixed_dictionaries({"messages": some(borderline)})
)
def test_both_forms_give_the_same_body_prompt_and_refusal(body):
    typed, request = outcome(body, False), outcome(body, True)
    if isinstance(typed, str) or not request.HasField("json_messages"):
        assert request == typed
        return
    assert request.json_messages.prompt == typed_prompt(typed.chat)[0]
    assert digest_of(request, "m") == digest_of(typed, "m")
    assert same(request_json(request), body)
    assert same(json.loads(dump(request_json(request, parsed=False))), body)
    type_messages(request)
    assert request == typed


def test_an_agents_messages_stay_json_unless_they_are_too_long():
    assert not outcome(AGENTS_TURN, True).chat.messages
    assert outcome(
        {"messages": [{"role": "user", "content": "a" * MAX_JSON_BYTES}]}, True
    ).chat.messages


@pytest.mark.parametrize("read", [type_messages, lambda request: request_json(request, False)])
@pytest.mark.parametrize("forged", [b'[],"kv_transfer_params":{}', b"", b"[" * 100_000])
def test_a_grpc_client_cannot_slip_a_field_in_behind_the_messages(read, forged):
    with pytest.raises(Failure, match="json_messages is not JSON"):
        read(Request(chat={}, json_messages={"json": forged}))


@pytest.mark.parametrize("body", [{"completion": {}}, {"chat": {"messages": HELLO}}])
def test_json_messages_belong_to_a_chat_without_typed_ones(body):
    with pytest.raises(Failure, match="json_messages"):
        check_json_messages(Request(**body, json_messages={"json": b"[]"}))
