"""Translation takes work in proportion to the request, whatever its shape."""

import json

import pytest

from data_plane.apis.documents.attachments import attachments_in
from data_plane.apis.responses import references
from tests.apis.translated import chat_of, cipher, translate, user
from tests.harness.work import assert_linear, work_of
from tokenplane.v1.response_pb2 import StoredResponse

# Long enough that copying all earlier items for each item would outweigh the other work.
TEXT = "x" * 1000
STORED = "resp_" + "a" * 40


def function(name, **fields):
    return {"type": "function", "name": name, "description": "Does it"} | fields


def namespace(name, tools, **fields):
    return {"type": "namespace", "name": name, "tools": tools} | fields


def call(id):
    return {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}


def result(id):
    return {"type": "function_call_output", "call_id": id, "output": TEXT}


def said(role, content=TEXT):
    return {"role": role, "content": content}


def offering(tools, **fields):
    return {"input": "Hi", "tools": tools} | fields


def functions(count):
    return [function(f"f{n}") for n in range(count)]


def blocks(role, *content):
    return {"max_tokens": 1, "messages": [user(), said(role, list(content))]}


def use(id):
    return {"type": "tool_use", "id": id, "name": "f", "input": {}}


IMAGE = {"type": "input_image", "image_url": TEXT}
SHAPES = {
    "system items": lambda n: {"input": [said("system")] * n},
    "user items": lambda n: {"input": [said("user")] * n},
    "assistant items": lambda n: {"input": [said("assistant")] * n},
    "turns": lambda n: {"input": [said("user"), said("assistant")] * n},
    "reminders": lambda n: {"input": [call("c"), result("c"), *[said("developer")] * n]},
    "reasoning": lambda n: {
        "input": [{"type": "reasoning", "encrypted_content": cipher().encrypt(TEXT)}] * n
    },
    "parts": lambda n: {"input": [user([{"type": "input_text", "text": TEXT}, IMAGE] * n)]},
    "images": lambda n: {"input": [user([IMAGE])] * n},
    "calls answered in reverse": lambda n: {
        "input": [*(call(f"c{x}") for x in range(n)), *(result(f"c{n - x}") for x in range(n))]
    },
    "calls of one id": lambda n: {"input": [call("c")] * n + [result("c")] * 2 * n},
    "unknown fields": lambda n: {"input": [user() | {f"k{x}": 1} for x in range(n)]},
    "tools": lambda n: offering(functions(n)),
    "namespaces": lambda n: offering([namespace(f"n{x}", [function("f")]) for x in range(n)]),
    "one tool repeated under a long description": lambda n: offering(
        [namespace("n", [function("f")] * n, description=TEXT * n)]
    ),
    "allowed tools": lambda n: offering(
        functions(n), tool_choice={"type": "allowed_tools", "mode": "auto", "tools": functions(n)}
    ),
    "tools in items": lambda n: {
        "input": [user(), *({"type": "additional_tools", "tools": [x]} for x in functions(n))]
    },
    "messages": lambda n: {"max_tokens": 1, "messages": [said("system"), said("user")] * n},
    "text blocks": lambda n: blocks("assistant", *[{"type": "text", "text": TEXT}] * n),
    "tool uses": lambda n: blocks("assistant", *(use(f"c{x}") for x in range(n))),
    "tool results": lambda n: blocks(
        "user", *[{"type": "tool_result", "tool_use_id": "c", "content": TEXT}] * n
    ),
    "tools of Messages": lambda n: (
        blocks("user") | {"tools": [{"name": f"f{x}", "input_schema": {}} for x in range(n)]}
    ),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_translation_is_linear(shape):
    def prepare(size):
        body = shape(size)
        return lambda: (attachments_in(body), translate(body))

    assert_linear(prepare, 20)


def test_item_references_and_a_stored_chain_are_linear():
    def prepare(size):
        ids = [references.item_id("msg", STORED, index) for index in range(size)]
        stored = json.dumps({"output": [said("assistant") | {"id": id} for id in ids]}).encode()
        chain = json.dumps([said("user"), said("assistant")] * size).encode()
        previous = StoredResponse(messages_json=chain, response_json=stored)
        body = {"input": [{"id": id} for id in ids]}

        def run():
            assert references.referenced_ids(body) == [STORED]
            translate(references.resolve(body, [stored]), previous)

        return run

    assert_linear(prepare, 20)


def test_a_long_namespace_costs_its_tools_little():
    def allocated(name):
        body = offering([namespace(name, functions(50))])
        return work_of(lambda: translate(body)).allocated

    assert allocated("." * 1000) < 1.5 * allocated("." * 100)


def test_a_namespace_is_described_once():
    body = offering([namespace("n", functions(2), description="Notes")])
    descriptions = [tool["function"]["description"] for tool in chat_of(body)["tools"]]
    assert descriptions == ["Notes\n\nDoes it", "Does it"]
