"""An answer with reasoning, text and two tool calls, in the chunks of each engine."""

import asyncio
import json

from tests.sidecar.mocks.openai import MODEL, hang_up, open_stream

WORDS = [" one", ' "two"', " \\ three\n", " é😀", " content", " six", " seven", " eight"]
TEXT = "".join(WORDS)
#: The reasoning, the text, and each call's name and arguments.
SAID = (TEXT, TEXT, [("first", TEXT), ("second", TEXT)])
STYLES = {
    "vllm": ("reasoning",),
    "older vllm": ("reasoning", "reasoning_content"),
    "sglang": ("reasoning_content",),
    "fastdeploy": ("reasoning_content",),
}


def deltas(style):
    yield {"role": "assistant", "content": ""}
    yield from (dict.fromkeys(STYLES[style], word) for word in WORDS)
    yield from ({"content": word} for word in WORDS)
    for index, name in enumerate(("first", "second")):
        call = {"index": index, "id": f"call_{index}", "type": "function"}
        yield {"tool_calls": [call | {"function": {"name": name}}]}
        for word in WORDS:
            yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}


def chunks(style, with_ids):
    for number, delta in enumerate([*deltas(style), {}]):
        choice = {"index": 0, "delta": delta, "finish_reason": None if delta else "tool_calls"}
        if style == "sglang":
            choice["delta"] = dict.fromkeys(("role", "content", "tool_calls")) | delta
        elif style == "fastdeploy":
            ids = {"completion_token_ids": [number], "completion_tokens": f"<{number}>"}
            choice["delta"] = {"content": ""} | delta | (ids if with_ids and number else {})
            choice["arrival_time"] = 1e-05 + number / 7
        else:
            choice["token_ids"] = [number] if with_ids and number else None
        yield {"id": "x", "created": 1, "model": MODEL, "choices": [choice]}


def agent(style, paced=True, dies_after=None):
    """A handler. Unless it is `paced`, the whole answer comes in one piece."""

    async def handler(request):
        body, stream = await request.json(), await open_stream(request)
        events = [
            b"data: %b\n\n" % json.dumps(chunk, ensure_ascii=style == "sglang").encode()
            for chunk in chunks(style, body.get("return_token_ids"))
        ]
        for piece in events[:dies_after] if paced else [b"".join(events)]:
            await stream.write(piece)
            for _ in range(5):
                await asyncio.sleep(0)
        if dies_after is not None:
            return hang_up(request)
        await stream.write(b"data: [DONE]\n\n")
        return stream

    return handler


def said(chunks):
    """What a client makes of a stream's chunks, or of a whole answer, in the form of SAID."""
    reasoning, text, calls = "", "", {}
    for choice in (each for chunk in chunks for each in chunk["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
        text += message.get("content") or ""
        for place, call in enumerate(message.get("tool_calls") or ()):
            name, arguments = calls.get(index := call.get("index", place), ("", ""))
            function = call["function"]
            calls[index] = (
                name + function.get("name", ""),
                arguments + function.get("arguments", ""),
            )
    return reasoning, text, list(calls.values())
