"""The tools and settings that coding agents send, and the fields that translation drops."""

import json
import re

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from data_plane.apis.translation.reading import Untranslatable
from data_plane.contract.failure import Failure
from tests.apis.translated import (
    SCHEMA,
    call_piece,
    chat_of,
    finish,
    ignored_in,
    stream,
    tool_names,
    translate,
    user,
    whole,
)

EVENT = TypeAdapter(ResponseStreamEvent)
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit files.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
WEB_SEARCH = {"type": "web_search"}
CLAUDE_WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, "strict": False} | fields


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Notes.", "tools": list(tools)}


def claude_tool(name, **fields):
    return {"name": name, "input_schema": SCHEMA} | fields


def output_for(body, name, arguments, id="c"):
    """Return the item for a call. It is the same, and valid, with and without streaming."""
    outputs = [call_piece(0, arguments, name, id), finish("tool_calls")]
    response = whole(translate(body).writer, outputs)
    Response.model_validate(response)
    events = stream(translate(body).writer, outputs)
    assert [EVENT.validate_python(x).sequence_number for x in events] == list(range(len(events)))
    [item], [streamed] = response["output"], events[-1]["response"]["output"]
    assert item | {"id": ""} == streamed | {"id": ""}
    return item


def replayed_call(body, item):
    messages = chat_of(body | {"input": [user(), item]})["messages"]
    return messages[1]["tool_calls"][0]["function"]


def test_a_namespace_is_flattened_and_restored_in_the_call():
    notes = namespace("mcp__notes", function("read", description="Read."), function("write"))
    body = {"input": "Hi", "tools": [function("read"), notes]}
    chat = chat_of(body)
    assert tool_names(chat) == ["read", "mcp__notes__read", "mcp__notes__write"]
    descriptions = [tool["function"].get("description") for tool in chat["tools"]]
    assert descriptions == [None, "Notes.\n\nRead.", None]
    item = output_for(body, "mcp__notes__read", "{}")
    assert (item["type"], item["namespace"], item["name"]) == (
        "function_call",
        "mcp__notes",
        "read",
    )
    assert replayed_call(body, item)["name"] == "mcp__notes__read"
    assert "namespace" not in output_for(body, "read", "{}")
    forced = {"type": "function", "name": "write", "namespace": "mcp__notes"}
    choice = chat_of(body | {"tool_choice": forced})["tool_choice"]
    assert choice["function"]["name"] == "mcp__notes__write"


def test_a_call_by_a_tools_own_name_gets_its_namespace_unless_that_is_ambiguous():
    tools = [namespace("a", function("both"), function("one")), namespace("b", function("both"))]
    body = {"input": "Hi", "tools": tools}
    calls = [output_for(body, name, "{}") for name in ("one", "b.both", "both")]
    assert [(x.get("namespace"), x["name"]) for x in calls] == [
        ("a", "one"),
        ("b", "both"),
        (None, "both"),
    ]


def test_flattened_names_are_valid_and_distinct():
    pairs = [("a", "b__c"), ("a__b", "c"), ("a b", "c"), ("n" * 80, "x"), ("n" * 81, "x")]
    body = {"input": "Hi", "tools": [namespace(space, function(name)) for space, name in pairs]}
    names = tool_names(chat_of(body))
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)
    items = [output_for(body, name, "{}") for name in names]
    assert [(item["namespace"], item["name"]) for item in items] == pairs
    assert [replayed_call(body, item)["name"] for item in items] == names


def test_a_namespaces_name_is_bounded():
    with pytest.raises(Failure, match=r"tools\[0\].name must be at most 1000"):
        translate({"input": "Hi", "tools": [namespace("n" * 1001, function("f"))]})


def test_a_custom_tool_is_a_function_with_one_text_parameter():
    body, patch = {"input": "Hi", "tools": [PATCH]}, '*** Begin\n+print("é")\n'
    described = chat_of(body)["tools"][0]["function"]
    assert described["parameters"]["required"] == ["input"]
    assert described["description"].startswith("Edit files.")
    assert described["description"].endswith(GRAMMAR["definition"])
    item = output_for(body, "apply_patch", json.dumps({"input": patch}))
    assert (item["type"], item["input"]) == ("custom_tool_call", patch)
    assert json.loads(replayed_call(body, item)["arguments"]) == {"input": patch}
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"}
    assert chat_of(body | {"input": [user(), item, result]})["messages"][2]["content"] == "Done"


@pytest.mark.parametrize(
    "arguments", ['{"patch": "a\\nb"}', '{"input": "a\nb"}', '"a\\nb"', "a\nb"]
)
def test_a_custom_tools_input_survives_a_models_usual_mistakes(arguments):
    assert (
        output_for({"input": "Hi", "tools": [PATCH]}, "apply_patch", arguments)["input"] == "a\nb"
    )


def test_additional_tools_are_offered_and_stay_in_a_stored_chain():
    declared = {"type": "additional_tools", "tools": [namespace("functions", PATCH)]}
    body = {"input": [declared, {"role": "developer", "content": "Be good"}, user()]}
    chat = chat_of(body)
    assert (tool_names(chat), chat["messages"][0]["role"]) == (["apply_patch"], "system")
    assert output_for(body, "apply_patch", '{"input": "x"}')["namespace"] == "functions"
    previous = None
    for each in (body, {"input": "Two"}):
        writer = translate(each, previous).writer
        whole(writer, [finish("stop")])
        previous = writer.record()
    assert chat_of({"input": "Three"}, previous)["tools"] == chat["tools"]


def test_a_client_side_tool_search_appends_the_tools_that_it_finds():
    body = {"input": [user()], "tools": [SEARCH, function("shell")]}
    call = output_for(body, "tool_search", '{"key": "notes"}')
    assert (call["type"], call["execution"]) == ("tool_search_call", "client")
    assert call["arguments"] == {"key": "notes"}
    found = [namespace("notes", function("read", defer_loading=True))]
    result = {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": found}
    second = body | {"input": [user(), call, result]}
    chat = chat_of(second)
    assert chat["tools"][:2] == chat_of(body)["tools"]
    assert tool_names(chat)[2:] == ["notes__read"]
    assert chat["messages"][-1]["content"].endswith("notes__read")
    assert output_for(second, "notes__read", "{}", "d")["namespace"] == "notes"
    repeated = chat_of(body | {"input": [user(), call, result, call, result]})
    assert repeated["tools"] == chat["tools"]


def test_deferred_tools_come_last_and_a_reference_changes_only_its_result():
    tools = [claude_tool("notes", defer_loading=True), claude_tool("ToolSearch")]
    first = chat_of({"messages": [user()], "tools": tools})
    use = {"type": "tool_use", "id": "c", "name": "ToolSearch", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "notes"}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [reference]}
    messages = [user(), {"role": "assistant", "content": [use]}, user([result])]
    second = chat_of({"messages": messages, "tools": tools})
    assert tool_names(first) == ["ToolSearch", "notes"] and second["tools"] == first["tools"]
    assert second["messages"][-1]["content"] == "These tools can now be called: notes"


def test_a_system_message_can_add_and_remove_tools():
    added = {"type": "tool_definition", "definition": claude_tool("new")}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    messages = [user(), {"role": "system", "content": changes}]
    chat = chat_of({"messages": messages, "tools": [claude_tool("old")]})
    assert tool_names(chat) == ["old", "new"]
    assert chat["messages"][0]["content"].endswith("new\n\nThe tool old can no longer be called.")


def test_a_message_between_agents_is_a_user_message():
    parts = [
        {"type": "input_text", "text": "From /root:"},
        {"type": "encrypted_content", "encrypted_content": "Count the files"},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert chat_of({"input": [item]})["messages"] == [user("From /root:\nCount the files")]


@pytest.mark.parametrize(
    ("effort", "sent"), [("minimal", "low"), ("medium", "medium"), ("max", "high"), ("new", None)]
)
def test_an_effort_becomes_a_level_that_every_engine_accepts(effort, sent):
    responses = {"input": "Hi", "reasoning": {"effort": effort}}
    for body in (responses, {"messages": [user()], "output_config": {"effort": effort}}):
        assert chat_of(body).get("reasoning_effort") == sent
        assert bool(ignored_in(body)) == (sent is None)


def test_a_setting_inside_the_conversation_overrides_the_requests():
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    responses = {"input": [user(), update], "reasoning": {"effort": "high"}}
    message = {"role": "system", "content": [], "output_config": {"effort": "low"}}
    messages = {"messages": [user(), message], "output_config": {"effort": "high"}}
    for body in (responses, messages | {"thinking": {"type": "adaptive", "display": "updates"}}):
        chat = chat_of(body)
        assert (chat["reasoning_effort"], chat["messages"]) == ("low", [user()])
        assert ignored_in(body) == []


def test_unknown_fields_hints_and_offered_built_in_tools_are_dropped_by_name():
    plain = {"input": [user()], "tools": [function("shell")]}
    items = [user() | {"novel": 1}, {"type": "web_search_call", "id": "ws", "action": {"q": "x"}}]
    body = {"input": items, "tools": [function("shell"), WEB_SEARCH], "truncation": "auto"}
    body |= {"client_metadata": {"turn": "1"}}
    assert chat_of(body) == chat_of(plain)
    assert ignored_in(plain) == []
    assert ignored_in(body) == [
        *("tools[].type:web_search", "input[].novel", "input[].type:web_search_call"),
        *("truncation:auto", "client_metadata"),
    ]
    plain = {"messages": [user()], "tools": [claude_tool("shell")]}
    blocks = [{"type": "text", "text": "Hi", "cache_control": {"ttl": "1h"}}, {"type": "novel"}]
    body = {"messages": [user(blocks)], "tools": [*plain["tools"], CLAUDE_WEB_SEARCH]}
    body |= {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}
    assert chat_of(body) == chat_of(plain)
    assert ignored_in(body) == [
        *("tools[].type:web_search_20250305", "messages[].content[].cache_control"),
        *("messages[].content[].type:novel", "context_management.edits"),
    ]


def test_an_engines_own_fields_that_shape_the_answer_are_passed_on():
    fields = {"structured_outputs": {"regex": "a+"}, "stop_token_ids": [7], "lora_path": "mine"}
    assert chat_of({"input": "Hi"} | fields).items() >= fields.items()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": "Hi", "tools": [WEB_SEARCH]}, "tools[].type:web_search"),
        (
            {"input": "Hi", "tools": [function("shell"), WEB_SEARCH], "tool_choice": WEB_SEARCH},
            "tool_choice.type:web_search",
        ),
        ({"messages": [user()], "tools": [CLAUDE_WEB_SEARCH]}, "tools[].type:web_search_20250305"),
        (
            {
                "messages": [user()],
                "tools": [claude_tool("shell"), CLAUDE_WEB_SEARCH],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "tool_choice.name:web_search",
        ),
        ({"input": [user([{"type": "input_audio"}])]}, "input[].content[].type:input_audio"),
        ({"input": [user(), {"type": "shell_call_output"}]}, "input[].type:shell_call_output"),
        ({"input": "Hi", "prompt": {"id": "p"}}, "prompt"),
    ],
)
def test_what_the_answer_depends_on_is_never_dropped(body, cause):
    with pytest.raises(Untranslatable) as raised:
        translate(body)
    assert raised.value.name == cause


def test_a_built_in_tool_that_may_not_be_called_is_dropped_even_alone():
    assert "tools" not in chat_of({"input": "Hi", "tools": [WEB_SEARCH], "tool_choice": "none"})
