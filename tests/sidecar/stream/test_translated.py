"""Responses and Messages in front of an HTTP engine that has only chat."""

import json
import re

from tests.sidecar.mocks.openai import OpenAiMock, event, open_stream

ASK = {"max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]}


def replaying(*chunks):
    async def handler(request):
        stream = await open_stream(request)
        for chunk in chunks:
            await stream.write(event(chunk))
        await stream.write(b"data: [DONE]\n\n")
        return stream

    return handler


def chunk(finish_reason=None, usage=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "a", "object": "chat.completion.chunk", "choices": [choice], "usage": usage}


def call(index, arguments, name=None):
    heading = {"id": f"call_{index}", "type": "function"} if name else {}
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return chunk(tool_calls=[{"index": index, "function": function} | heading])


async def events_of(rig, path, **body):
    reply = await rig.ask(path, stream=True, **body)
    assert reply.status == 200
    return [json.loads(data) for data in re.findall(rb"^data: (.*)$", reply.raw, re.M)]


async def test_message_start_has_the_prompt_size_that_the_engine_reports_first(rig):
    engine = await rig.attach(OpenAiMock())
    usage = {"prompt_tokens": 20, "completion_tokens": 0, "total_tokens": 20}
    opening = chunk(role="assistant", content="", usage=usage)
    engine.on_generate(replaying(opening, chunk(content="So"), chunk("stop", usage)))
    start, *_ = await events_of(rig, "/v1/messages", **ASK)
    assert start["message"]["usage"]["input_tokens"] == 20


async def test_a_context_overflow_after_the_status_line_keeps_its_code(rig):
    engine = await rig.attach(OpenAiMock())
    error = {"message": "This model's maximum context length is 100 tokens.", "code": 400}
    engine.on_generate(replaying(chunk(role="assistant"), chunk(content="So"), {"error": error}))
    *_, failed, last = await events_of(rig, "/v1/responses", input="Hi")
    assert (failed["type"], last["type"]) == ("response.failed", "error")
    assert failed["response"]["error"]["code"] == last["code"] == "context_length_exceeded"


async def test_interleaved_calls_pass_the_hold_and_the_second_is_found_cut(rig):
    engine = await rig.attach(OpenAiMock())
    pieces = [call(0, "", "f"), call(1, "", "f"), call(0, '{"a"'), call(1, '{"b"')]
    engine.on_generate(replaying(*pieces, call(0, ":1}"), call(1, ":2"), chunk("tool_calls")))
    tools = [{"type": "function", "name": "f"}]
    *_, last = await events_of(rig, "/v1/responses", input="Hi", tools=tools)
    calls = [(item["arguments"], item["status"]) for item in last["response"]["output"]]
    assert last["type"] == "response.incomplete"
    assert calls == [('{"a":1}', "completed"), ('{"b":2', "incomplete")]
