"""Any order of items becomes a chat that strict templates accept, with a stable prefix."""

import json
import random
import tracemalloc

import pytest

from data_plane.apis.translation.conversation import Conversation
from tests.apis.translated import chat_of, finish, translate, user, whole
from tokenplane.v1.output_pb2 import Output
from tokenplane.v1.response_pb2 import StoredResponse

SEEDS = range(400)
KINDS = ("system", "user", "image", "text", "empty", "reasoning", *("call", "result") * 2)
PNG = "data:image/png;base64,AAAA"


def check_strictly(messages):
    """Apply the rules of Mistral's templates and tokenizer, which include those of the others."""
    turns = messages[messages[0]["role"] == "system" :]
    expected, pending = "user", []
    for message in turns:
        role, calls = message["role"], message.get("tool_calls", ())
        assert role == ("tool" if pending else expected)
        if role == "tool":
            assert message["tool_call_id"] == pending.pop(0)
            assert isinstance(message["content"], str)
        elif calls:
            pending = [call["id"] for call in calls]
            assert len(set(pending)) == len(pending)
            assert all(type(json.loads(x["function"]["arguments"])) is dict for x in calls)
        else:
            assert message["content"]
            expected = "assistant" if role == "user" else "user"
    assert not pending and turns[-1]["role"] in ("user", "tool")


def random_steps(rng, first=0):
    """Each step has a kind, a text that occurs only once, and one of a few call ids."""
    numbers = range(first, first + rng.randint(1, 12))
    return [(rng.choice(KINDS), f"<{number}>", rng.choice("abc")) for number in numbers]


def responses_body(steps):
    items = []
    for kind, text, id in steps:
        parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": PNG}]
        arguments = json.dumps({"key": text})[: -1 if id == "c" else None]
        forms = {
            "system": {"role": "developer", "content": text},
            "user": user(text),
            "image": {"type": "function_call_output", "call_id": id, "output": parts},
            "text": {"role": "assistant", "content": text},
            "empty": {"role": "assistant", "content": ""},
            "reasoning": {"type": "reasoning", "summary": [{"text": text}]},
            "call": {"type": "function_call", "call_id": id, "name": "f", "arguments": arguments},
            "result": {"type": "function_call_output", "call_id": id, "output": text},
        }
        items.append(forms[kind])
    return {"input": items}


def messages_body(steps):
    messages = []
    for kind, text, id in steps:
        picture = {"type": "image", "source": {"type": "url", "url": PNG}}
        words, result = {"type": "text", "text": text}, {"type": "tool_result", "tool_use_id": id}
        role, block = {
            "system": ("system", words),
            "user": ("user", words),
            "image": ("user", result | {"content": [words, picture]}),
            "text": ("assistant", words),
            "empty": ("assistant", words | {"text": ""}),
            "reasoning": ("assistant", {"type": "thinking", "thinking": text}),
            "call": (
                "assistant",
                {"type": "tool_use", "id": id, "name": "f", "input": {"k": text}},
            ),
            "result": ("user", result | {"content": text}),
        }[kind]
        if messages and messages[-1]["role"] == role and id != "a":
            messages[-1]["content"].append(block)
        else:
            messages.append({"role": role, "content": [block]})
    return {"messages": messages}


@pytest.mark.parametrize("body_of", [responses_body, messages_body])
def test_any_order_of_items_is_accepted_by_strict_templates_and_loses_nothing(body_of):
    for seed in SEEDS:
        steps = random_steps(random.Random(seed))
        chat = chat_of(body_of(steps))
        messages, written = chat["messages"], json.dumps(chat["messages"])
        check_strictly(messages[:-1] if chat.get("continue_final_message") else messages)
        assert all(written.count(text) == (kind != "empty") for kind, text, _ in steps), seed
        assert written.count(PNG) == sum(kind == "image" for kind, _, _ in steps), seed


@pytest.mark.parametrize("body_of", [responses_body, messages_body])
def test_the_next_turn_begins_with_the_previous_turns_messages(body_of):
    for seed in SEEDS:
        rng = random.Random(seed)
        first = [*random_steps(rng), (rng.choice(["user", "result", "image"]), "last", "a")]
        answer = [(rng.choice(["text", "reasoning", "call"]), "answer", "b")]
        before = chat_of(body_of(first))["messages"]
        after = chat_of(body_of(first + answer + random_steps(rng, 100)))["messages"]
        assert after[: len(before)] == before, seed


def test_a_stored_chain_gives_the_same_chat_as_a_replay():
    for seed in SEEDS[:200]:
        rng = random.Random(seed)
        first = responses_body([*random_steps(rng), (rng.choice(["user", "result"]), "last", "a")])
        writer = translate(first).writer
        output = whole(writer, [Output(choices=[{"text": "Yes"}]), finish("stop")])["output"]
        second = responses_body(random_steps(rng, 100))
        replay = {"input": first["input"] + output + second["input"]}
        assert chat_of(second, writer.record()) == chat_of(replay), seed


def test_a_chain_that_was_stored_without_alternating_roles_is_repaired():
    stored = StoredResponse(
        messages_json=json.dumps([user("One"), user("Two")]).encode(),
        response_json=json.dumps({"output": [{"role": "assistant", "content": "Yes"}]}).encode(),
    )
    messages = chat_of({"input": "Three"}, stored)["messages"]
    assert [message["content"] for message in messages] == ["One\n\nTwo", "Yes", "Three"]


@pytest.mark.parametrize("body_of", [responses_body, messages_body])
@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("user user", [("user", "0\n\n1")]),
        ("user system", [("user", "0\n\n1")]),
        ("user text text user", [("user", "0"), ("assistant", "1\n\n2"), ("user", "3")]),
        ("user call result system", [("user", "0"), ("assistant", ""), ("tool", "2\n\n3")]),
        ("user result", [("user", "0\n\nResult of the tool call a:\n1")]),
        (
            "user call user result",
            [
                *(("user", "0"), ("assistant", ""), ("tool", "3")),
                *(("assistant", "(no reply)"), ("user", "2")),
            ],
        ),
    ],
)
def test_how_items_are_merged(body_of, kinds, expected):
    steps = [(kind, str(number), "a") for number, kind in enumerate(kinds.split())]
    assert [(x["role"], x["content"]) for x in chat_of(body_of(steps))["messages"]] == expected


@pytest.mark.parametrize("method", ["system", "user", "text", "reasoning", "call", "result"])
def test_adding_an_item_copies_none_of_the_earlier_ones(method):
    text = "x" * 1000
    arguments = {"user": ([text],), "call": ("a", "f", "{}"), "result": ("a", [text])}
    conversation = Conversation()
    add, given = getattr(conversation, method), arguments.get(method, (text,))
    for _ in range(2000):
        add(*given)
    tracemalloc.start()
    try:
        add(*given)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50_000
