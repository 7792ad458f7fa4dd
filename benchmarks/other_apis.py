"""A chat question as Responses or Messages would ask it, and the check of such a stream."""

from typing import Any

import msgspec

from benchmarks.answers import Fault, Question
from data_plane.simulated.text import answer_text

_Object = dict[str, Any]


class _Event(msgspec.Struct):
    type: str
    delta: str | _Object = ""


class _Restated(Question):
    _token_event: str
    _last_event: str

    def __init__(self, chat: Question) -> None:
        self.prompt, self.tokens, self.stream = chat.prompt, chat.tokens, chat.stream
        body = msgspec.json.decode(chat.body)
        functions = [tool["function"] for tool in body.pop("tools", ())]
        self.body = msgspec.json.encode(self._restate(body, functions))

    def _restate(self, body: _Object, functions: list[_Object]) -> _Object:
        raise NotImplementedError

    def fault(self, status: int, body: bytes) -> Fault | None:
        lines = [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
        events = msgspec.json.decode(b"[%b]" % b",".join(lines), type=list[_Event])
        if status != 200 or not events or events[-1].type != self._last_event:
            return Fault(False, f"status {status}: {body[-200:]!r}")
        deltas = [event.delta for event in events if event.type == self._token_event]
        text = "".join(each if isinstance(each, str) else each["text"] for each in deltas)
        is_whole = text == answer_text(self.prompt, self.tokens)
        return None if is_whole else Fault(True, "tokens were lost, repeated or changed")


class AsResponse(_Restated):
    """Build a Responses request as Codex does, with `store: false`."""

    path, _is_stored = b"/v1/responses", False
    _token_event, _last_event = "response.output_text.delta", "response.incomplete"

    def _restate(self, body: _Object, functions: list[_Object]) -> _Object:
        items = []
        for message in body.pop("messages"):
            if message["role"] == "tool":
                result = {"call_id": message["tool_call_id"], "output": message["content"]}
                items.append({"type": "function_call_output"} | result)
                continue
            calls = message.pop("tool_calls", ())
            items.append(message)
            items += ({"type": "function_call", "call_id": x["id"]} | x["function"] for x in calls)
        tools = [{"type": "function"} | function for function in functions]
        body |= {"max_output_tokens": body.pop("max_tokens"), "store": self._is_stored}
        return {"input": items, "tools": tools} | body


class AsStoredResponse(AsResponse):
    _is_stored = True


class AsMessage(_Restated):
    path = b"/v1/messages"
    _token_event, _last_event = "content_block_delta", "message_stop"

    def _restate(self, body: _Object, functions: list[_Object]) -> _Object:
        messages = []
        for message in body["messages"]:
            role, text = message["role"], message["content"]
            blocks = [{"type": "text", "text": text}]
            if role == "system":
                body["system"] = blocks
                continue
            if role == "tool":
                role, use = "user", message["tool_call_id"]
                blocks = [{"type": "tool_result", "tool_use_id": use, "content": text}]
            for call in message.get("tool_calls", ()):
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                use = {"type": "tool_use", "id": call["id"], "name": name}
                blocks.append(use | {"input": msgspec.json.decode(arguments)})
            messages.append({"role": role, "content": blocks})
        tools = [{"input_schema": function.pop("parameters")} | function for function in functions]
        return body | {"messages": messages, "tools": tools}
