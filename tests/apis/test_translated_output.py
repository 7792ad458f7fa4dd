"""An engine's output as the items of Responses and the blocks of Messages."""

import itertools
import json
import random

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS, as_output
from data_plane.contract.failure import Failure
from tests.apis.translated import call_piece, chat_of, finish, stream, translate, user, whole
from tokenplane.v1.output_pb2 import Output, Usage

EVENT = TypeAdapter(ResponseStreamEvent)
RESPONSES = {
    "input": "Hi",
    "tools": [{"type": "custom", "name": "patch"}],
    "reasoning": {"summary": "auto"},
}
MESSAGES = {"messages": [user()]}
ARGUMENTS = json.dumps({"a": [-1.5e-9, True, None, {"b": '}"é'}]})


def final_response(events):
    """Check that items are streamed one at a time, and that deltas add up to their final text."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response, position, texts = events[-1]["response"], 0, {}
    for event in events[2:-1]:
        stem, _, stage = event["type"].rpartition(".")
        assert event["output_index"] == position
        if stage == "delta":
            texts[stem] = texts.get(stem, "") + event["delta"]
        elif event["type"] == "response.output_item.done":
            assert event["item"] == response["output"][position] and not texts
            position += 1
        elif stage == "done" and "part" not in event:
            [key] = event.keys() & {"text", "arguments", "input"}
            assert texts.pop(stem, "") == event[key]
    assert position == len(response["output"])
    return response


def final_message(events):
    """Rebuild the message from its events, as a client does."""
    message, arguments = events[0]["message"], ""
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            message["content"].append(event["content_block"])
        assert event["index"] == len(message["content"]) - 1
        block, delta = message["content"][-1], event.get("delta", {})
        for key in delta.keys() & {"text", "thinking", "signature"}:
            block[key] += delta[key]
        arguments += delta.get("partial_json", "")
        if event["type"] == "content_block_stop" and arguments:
            block["input"], arguments = json.loads(arguments), ""
    return message | events[-2]["delta"] | {"usage": events[-2]["usage"]}


def without_ids(final):
    items = [item | {"id": ""} for item in final.get("output", ())]
    return final | {"id": "", "created_at": 0, "completed_at": 0, "output": items}


def random_answer(rng):
    reasoning, text = rng.choices(["", "\n", " Hm, 100% é.\n", '\n\nSo "a"\n b'], k=2)
    forms = [("f", ARGUMENTS), ("g", ""), ("f", "{}"), ("patch", '{"input": "a\\nb"}')]
    return reasoning, text, rng.choices(forms, k=rng.randint(0, 3))


def random_chunks(rng, reasoning, text, calls):
    def split(whole):
        cuts = sorted(rng.choices(range(len(whole) + 1), k=rng.randint(0, 5)))
        return [whole[a:b] for a, b in itertools.pairwise([0, *cuts, len(whole)]) if a < b]

    def piece(words, kind):
        return (words, kind) if rng.random() < 0.6 else as_output(words, -1, kind)

    pieces = [piece(words, REASONING) for words in split(reasoning)]
    pieces += [piece(words, TEXT) for words in split(text)]
    queues, is_interleaved = [], rng.random() < 0.5
    for index, (name, arguments) in enumerate(calls):
        rest = split(arguments)
        first = rest.pop(0) if rest and rng.random() < 0.5 else ""
        pieces.append(call_piece(index, first, name, f"c{index}"))
        queues.append([piece(words, TOOL_ARGUMENTS + index) for words in rest])
        is_last = index == len(calls) - 1
        while any(queues) and (is_last or not is_interleaved or rng.random() < 0.5):
            pieces.append(rng.choice(list(filter(None, queues))).pop(0))
    return pieces


@pytest.mark.parametrize(
    ("body", "final"), [(RESPONSES, final_response), (MESSAGES, final_message)]
)
def test_any_chunking_gives_the_same_final_object(body, final):
    for seed in range(500):
        rng = random.Random(seed)
        reasoning, text, calls = random_answer(rng)
        made = [
            {"id": f"c{index}", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
        choice = {"reasoning_content": reasoning, "text": text, "tool_calls_json": json.dumps(made)}
        last = finish(rng.choice(["stop", "tool_calls"]))
        unary = whole(translate(body).writer, [Output(choices=[choice]), last])
        events = stream(translate(body).writer, [*random_chunks(rng, reasoning, text, calls), last])
        assert without_ids(final(events)) == without_ids(unary), seed


def test_interleaved_arguments_give_two_whole_calls():
    pieces = [call_piece(0, '{"a":', "f"), call_piece(1, '{"b":', "g")]
    pieces += [call_piece(0, "1}"), ("So", TEXT), call_piece(1, "2}"), finish("tool_calls")]
    first, second, text = final_message(stream(translate(MESSAGES).writer, pieces))["content"]
    assert (first["input"], second["input"], text["text"]) == ({"a": 1}, {"b": 2}, "So")


def test_a_whole_call_is_closed_as_soon_as_the_next_begins():
    writer = translate(MESSAGES).writer
    writer.output(call_piece(0, "{}", "f"))
    assert b'"name":"g"' in writer.output(call_piece(1, "", "g"))


def test_empty_arguments_become_an_empty_object():
    events = stream(translate(RESPONSES).writer, [call_piece(0, "", "f"), finish("tool_calls")])
    [call] = final_response(events)["output"]
    assert (call["arguments"], call["status"]) == ("{}", "completed")


@pytest.mark.parametrize("reported", ["length", "tool_calls", "stop"])
def test_a_call_that_is_cut_anywhere_ends_at_the_token_limit(reported):
    for length in range(1, len(ARGUMENTS)):
        pieces = [
            call_piece(0, "{}", "g"),
            call_piece(1, ARGUMENTS[:length], "f"),
            finish(reported),
        ]
        response = final_response(stream(translate(RESPONSES).writer, pieces))
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}, length
        assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
        assert whole(translate(MESSAGES).writer, pieces)["stop_reason"] == "max_tokens"
        pieces[1:2] = [call_piece(1, "", "f"), (ARGUMENTS[:length], TOOL_ARGUMENTS + 1)]
        assert (
            stream(translate(MESSAGES).writer, pieces)[-2]["delta"]["stop_reason"] == "max_tokens"
        )


@pytest.mark.parametrize(
    ("arguments", "tokens", "reason"),
    [("", 9, "max_tokens"), ("", 8, "tool_use"), ("{}", 9, "tool_use")],
)
def test_a_call_without_arguments_is_cut_only_at_the_limit(arguments, tokens, reason):
    writer = translate(MESSAGES | {"max_tokens": 9}).writer
    pieces = [call_piece(0, arguments, "f"), finish("tool_calls")]
    assert whole(writer, pieces, completion_tokens=tokens)["stop_reason"] == reason


def test_malformed_arguments_are_not_taken_for_a_cut():
    pieces = [call_piece(0, "{'a': 1}", "f"), finish("tool_calls")]
    response = whole(translate(RESPONSES).writer, pieces)
    assert (response["status"], response["output"][0]["arguments"]) == ("completed", "{'a': 1}")
    with pytest.raises(Failure, match="not a JSON object"):
        whole(translate(MESSAGES).writer, pieces)


def test_a_cut_custom_call_has_no_input_to_run():
    pieces = [call_piece(0, '{"input": "rm -r /tmp', "patch"), finish("length")]
    [call] = final_response(stream(translate(RESPONSES).writer, pieces))["output"]
    assert (call["input"], call["status"]) == ("", "incomplete")


def test_a_conversation_goes_on_after_a_cut_call_by_id_or_by_replay():
    writer = translate(RESPONSES).writer
    output = whole(writer, [call_piece(0, '{"a": "b', "f"), finish("length")])["output"]
    replayed = chat_of({"input": [user(), *output, user("Go on")]})["messages"]
    assert chat_of({"input": "Go on"}, writer.record())["messages"] == replayed
    arguments = replayed[1]["tool_calls"][0]["function"]["arguments"]
    assert (json.loads(arguments), replayed[2]["role"]) == ({"invalid_json": '{"a": "b'}, "tool")


def test_a_call_id_is_replaced_only_if_it_was_used_before():
    pieces = [call_piece(index, "", "f", id) for index, id in enumerate(["call_0", "new", "new"])]
    pieces.append(call_piece(0, "{}", "f", "call_0"))  # Some engines repeat the name and the id.
    earlier = {"type": "function_call", "call_id": "call_0", "name": "f", "arguments": "{}"}
    response = whole(translate({"input": [user(), earlier]}).writer, pieces)
    use = {"type": "tool_use", "id": "call_0", "name": "f", "input": {}}
    history = [user(), {"role": "assistant", "content": [use]}]
    message = whole(translate({"messages": history}).writer, pieces)
    for ids in ([x["call_id"] for x in response["output"]], [x["id"] for x in message["content"]]):
        assert (len(ids), ids[1], len({"call_0", *ids})) == (3, "new", 4)


@pytest.mark.parametrize("summary", ["auto", None])
def test_a_reasoning_summary_is_streamed_if_it_is_requested(summary):
    writer = translate({"input": "Hi", "reasoning": {"summary": summary}}).writer
    events = stream(writer, [("I ", REASONING), ("think", REASONING), finish("stop")])
    types = [EVENT.validate_python(event).type for event in events]
    stages = [x.removeprefix("response.reasoning_summary_") for x in types if "summary" in x]
    expected = ["part.added", "text.delta", "text.delta", "text.done", "part.done"]
    assert stages == (expected if summary else [])
    texts = [part["text"] for part in final_response(events)["output"][0]["summary"]]
    assert texts == (["I think"] if summary else [])


@pytest.mark.parametrize("choice", [{"role": "assistant"}, {"text": "So"}])
def test_message_start_has_the_prompt_size_of_the_first_chunk(choice):
    first = Output(choices=[choice], usage=Usage(prompt_tokens=20, cached_tokens=8))
    start, *rest = stream(translate(MESSAGES).writer, [first, finish("stop")])
    usage = start["message"]["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (12, 8)
    assert "message_start" not in [event["type"] for event in rest]
