"""Writes a chat answer as a response object, or as the events of a Responses stream."""

import secrets
import time

from msgspec import Raw

from data_plane.apis.api import event_of
from data_plane.apis.errors import status_of
from data_plane.apis.responses.errors import error_event
from data_plane.apis.responses.references import item_id
from data_plane.apis.responses.request import ParsedRequest
from data_plane.apis.responses.tools import TOOL_SEARCH, custom_input
from data_plane.apis.translation.parts import Part, PartsWriter, reasoning_tokens_in
from data_plane.apis.translation.tools import Tool
from data_plane.codec.jsontext import Object, dump, load_field
from data_plane.codec.messages import dump_messages
from data_plane.contract.deltas import REASONING, TEXT
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_CANCELLED, REASON_CONTEXT_EXCEEDED
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.response_pb2 import StoredResponse

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CODE_OF = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
# By item type: the prefix of its id, and the stem of the names of its delta and done events.
_ITEM_TYPES = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", ""),
}
_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(20)}"


def bare_response(id: str, model: str, created_at: int, status: str) -> Object:
    """Return the fields that every response object must have."""
    envelope = {"id": id, "object": "response", "created_at": created_at, "status": status}
    return envelope | {
        "model": model,
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "background": False,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def usage_json(usage: Usage) -> Object:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens_in(usage)},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class ResponseWriter(PartsWriter):
    def __init__(self, parsed: ParsedRequest) -> None:
        super().__init__(parsed.call_ids, parsed.chat.get("max_tokens"))
        self.id, self._created_at = new_id("resp"), int(time.time())
        # Three events and the stored response repeat these fields, so encode the long ones once.
        long = {key: Raw(dump(parsed.echoed[key])) for key in ("tools", "instructions")}
        self._echoed, self._tools = parsed.echoed | long, parsed.tools
        self._cipher = parsed.cipher
        self._encrypts, self._summarizes = parsed.encrypts_reasoning, parsed.summarizes_reasoning
        #: The conversation as JSON, if the response is to be stored.
        self._messages = dump_messages(parsed.chain) if parsed.echoed["store"] else b""
        self.model = str(parsed.chat.get("model") or "")  # Replaced when an engine accepts.
        self._events = 0
        #: The open part's delta events, as format strings for a sequence number and a text.
        self._delta_formats: list[bytes] = []
        self._final: Object | None = None

    def record(self) -> StoredResponse | None:
        if not (self._messages and self._final):
            return None
        return StoredResponse(
            id=self.id, response_json=dump(self._final), messages_json=self._messages
        )

    def answer(self) -> Object:
        reason = _INCOMPLETE.get(self.finish_reason)
        final = self._response("incomplete" if reason else "completed")
        final["usage"] = usage_json(self.usage)
        if reason:
            final["incomplete_details"] = {"reason": reason}
        else:
            final["completed_at"] = int(time.time())
        self._final = final
        return final

    def keep_alive(self, silent_seconds: float) -> bytes:
        """Return a no-op event, because Codex ignores SSE comments."""
        if not self._events:
            return self.first_events()
        if self.part and self._delta_formats:
            return self.added(self.part, "")
        # An SDK may replace its snapshot with this one, so it has every item that has been sent.
        response = bare_response(self.id, self.model, self._created_at, "in_progress")
        response["output"] = [
            self._item(part, _status_of(part) if part.is_closed else "in_progress")
            for part in self.parts
            if part.is_closed or part is self.part
        ]
        return self._event("in_progress", response=response)

    def first_events(self) -> bytes:
        if self._events:  # A keep-alive has sent them.
            return b""
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event(
            "in_progress", response=response
        )

    def opened(self, part: Part) -> bytes:
        item, location = self._item(part, "in_progress"), self._location(part)
        if not part.is_call:
            item["content"] = []
        events = self._event("output_item.added", output_index=part.index, item=item)
        self._delta_formats = []
        if item["type"] == "function_call":
            self._delta_formats.append(_delta_format("function_call_arguments", location))
        elif not part.is_call:
            where, content = location | {"content_index": 0}, _content_of(part)
            events += self._event("content_part.added", **where, part=content)
            self._delta_formats.append(_delta_format(content["type"], where | _logprobs_of(part)))
        if part.kind == REASONING and self._summarizes:
            where = location | {"summary_index": 0}
            events += self._event("reasoning_summary_part.added", **where, part=_summary_of(part))
            self._delta_formats.append(_delta_format("reasoning_summary_text", where))
        return events

    def added(self, part: Part, text: str) -> bytes:
        events, quoted = b"", dump(text)
        for form in self._delta_formats:
            events += form % (self._events, quoted)
            self._events += 1
        return events

    def closed(self, part: Part) -> bytes:
        item, location = self._item(part, _status_of(part)), self._location(part)
        stem, events = _ITEM_TYPES[item["type"]][1], b""
        if item["type"] == "function_call":
            events = self._event(f"{stem}.done", **location, name=item["name"], arguments=part.text)
        elif item["type"] == "custom_tool_call":
            # The input is inside the JSON arguments, so it is known only once they are complete.
            events = self._event(f"{stem}.delta", **location, delta=item["input"])
            events += self._event(f"{stem}.done", **location, input=item["input"])
        elif not part.is_call:
            where = location | {"content_index": 0}
            events = self._event(f"{stem}.done", **where, text=part.text, **_logprobs_of(part))
            events += self._event("content_part.done", **where, part=_content_of(part))
        if part.kind == REASONING and self._summarizes:
            where = location | {"summary_index": 0}
            events += self._event("reasoning_summary_text.done", **where, text=part.text)
            events += self._event("reasoning_summary_part.done", **where, part=_summary_of(part))
        return events + self._event("output_item.done", output_index=part.index, item=item)

    def last_events(self) -> bytes:
        final = self.answer()
        return self._event(final["status"], response=final)

    def failed(self, failure: Failure) -> bytes:
        code = _CODE_OF.get(status_of(failure), "server_error")
        if failure.reason == REASON_CONTEXT_EXCEEDED:
            code = "context_length_exceeded"
        self._final = self._response(
            "cancelled" if failure.reason == REASON_CANCELLED else "failed"
        )
        self._final["error"] = {"code": code, "message": failure.message}
        return self._event("failed", response=self._final) + error_event(failure, self._events)

    def _response(self, status: str) -> Object:
        response = bare_response(self.id, self.model, self._created_at, status) | self._echoed
        response["output"] = [self._item(part, _status_of(part)) for part in self.parts]
        return response

    def _item(self, part: Part, status: str) -> Object:
        item: Object = {"id": self._item_id(part), "status": status, "type": self._type_of(part)}
        if part.is_call:
            return item | {"call_id": part.call_id} | _call_fields(part, self._tool_of(part))
        if part.kind == TEXT:
            return item | {"role": "assistant", "content": [_content_of(part)]}
        item |= {"summary": [], "content": [_content_of(part)]}
        if self._summarizes and part.content:
            item["summary"] = [_summary_of(part)]
        if self._encrypts and part.content:
            item["encrypted_content"] = self._cipher.encrypt(part.text)
        return item

    def _tool_of(self, part: Part) -> Tool:
        return self._tools.get(part.name) or Tool(part.name)

    def _type_of(self, part: Part) -> str:
        if part.is_call:
            return _CALL_TYPES[self._tool_of(part).kind]
        return "message" if part.kind == TEXT else "reasoning"

    def _item_id(self, part: Part) -> str:
        return item_id(_ITEM_TYPES[self._type_of(part)][0], self.id, part.index)

    def _location(self, part: Part) -> Object:
        return {"item_id": self._item_id(part), "output_index": part.index}

    def _event(self, what: str, /, **fields: object) -> bytes:
        self._events += 1
        name = f"response.{what}"
        return event_of({"type": name, "sequence_number": self._events - 1} | fields, name.encode())


def _delta_format(stem: str, fields: Object) -> bytes:
    name = f"response.{stem}.delta"
    form = b'event: %b\ndata: %b,"sequence_number":%%d,"delta":%%b}\n\n'
    return form % (name.encode(), dump({"type": name} | fields)[:-1])


def _status_of(part: Part) -> str:
    return "completed" if part.is_closed and not part.is_truncated else "incomplete"


def _call_fields(part: Part, tool: Tool) -> Object:
    if tool.kind == TOOL_SEARCH:
        arguments = load_field(part.text, "arguments") if part.has_whole_arguments else {}
        return {"execution": "client", "arguments": arguments}
    fields = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "function":
        return fields | {"arguments": part.text}
    # A client may run a call whatever its status, and half a script or patch must not run.
    return fields | {"input": custom_input(part.text) if _status_of(part) == "completed" else ""}


def _content_of(part: Part) -> Object:
    if part.kind == TEXT:
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": part.text}


def _summary_of(part: Part) -> Object:
    return {"type": "summary_text", "text": part.text}


def _logprobs_of(part: Part) -> Object:
    return {"logprobs": []} if part.kind == TEXT else {}
