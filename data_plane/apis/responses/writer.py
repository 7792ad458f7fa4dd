"""A chat's answer as a response object, or as its events."""

import secrets
import time

from data_plane.apis.api import event_of
from data_plane.apis.errors import status_of
from data_plane.apis.responses.errors import error_event
from data_plane.apis.responses.request import Asked
from data_plane.apis.translation.conversation import sealed
from data_plane.apis.translation.parts import Part, PartsWriter, reasoning_tokens_in
from data_plane.codec.jsontext import Object, dump
from data_plane.contract.deltas import REASONING, TEXT
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_CANCELLED
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.response_pb2 import StoredResponse

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CODE_OF = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
# By kind of delta, what its events are named after. The last is for tool calls.
_SUBJECTS = ("output_text", "reasoning_text", "function_call_arguments")


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(20)}"


def bare_response(id: str, model: str, created_at: int, status: str) -> Object:
    """The fields that every response must have."""
    heading = {"id": id, "object": "response", "created_at": created_at, "status": status}
    return heading | {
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
    def __init__(self, asked: Asked) -> None:
        super().__init__()
        self.id, self._created_at = new_id("resp"), int(time.time())
        self._repeated = asked.repeated
        self._seals, self._summarizes = asked.seals_reasoning, asked.summarizes_reasoning
        #: The chain's messages, if the response is to be stored.
        self._messages = dump(asked.conversation.messages) if asked.repeated["store"] else b""
        self._events = 0
        #: The delta event of the open part, with a place for its number and its text.
        self._delta_form = b""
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

    def first_events(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event(
            "in_progress", response=response
        )

    def opened(self, part: Part) -> bytes:
        item, place = self._item(part, "in_progress"), self._place_of(part)
        if part.kind <= REASONING:
            item["content"] = []
        events = self._event("output_item.added", output_index=part.index, item=item)
        if part.kind <= REASONING:
            events += self._event("content_part.added", **place, part=_content_of(part))
        name = f"response.{_subject_of(part)}.delta"
        fields = dump({"type": name} | place | ({"logprobs": []} if part.kind == TEXT else {}))
        form = b'event: %b\ndata: %b,"sequence_number":%%d,"delta":%%b}\n\n'
        self._delta_form = form % (name.encode(), fields[:-1])
        return events

    def added(self, part: Part, text: str) -> bytes:
        self._events += 1
        return self._delta_form % (self._events - 1, dump(text))

    def closed(self, part: Part) -> bytes:
        place, name = self._place_of(part), f"{_subject_of(part)}.done"
        if part.kind > REASONING:
            events = self._event(name, **place, name=part.name, arguments=part.text)
        else:
            logprobs: Object = {"logprobs": []} if part.kind == TEXT else {}
            events = self._event(name, **place, text=part.text, **logprobs)
            events += self._event("content_part.done", **place, part=_content_of(part))
        item = self._item(part, self._status_of(part))
        return events + self._event("output_item.done", output_index=part.index, item=item)

    def last_events(self) -> bytes:
        final = self.answer()
        return self._event(final["status"], response=final)

    def failed(self, failure: Failure) -> bytes:
        code = _CODE_OF.get(status_of(failure), "server_error")
        self._final = self._response(
            "cancelled" if failure.reason == REASON_CANCELLED else "failed"
        )
        self._final["error"] = {"code": code, "message": failure.message}
        return self._event("failed", response=self._final) + error_event(failure, self._events)

    def _response(self, status: str) -> Object:
        response = bare_response(self.id, self.model, self._created_at, status) | self._repeated
        response["output"] = [self._item(part, self._status_of(part)) for part in self.parts]
        return response

    def _status_of(self, part: Part) -> str:
        is_cut = part is self.parts[-1] and self.finish_reason in _INCOMPLETE
        return "incomplete" if is_cut or part is self.part else "completed"

    def _item(self, part: Part, status: str) -> Object:
        item: Object = {"id": self._place_of(part)["item_id"], "status": status}
        if part.kind == TEXT:
            return item | {"type": "message", "role": "assistant", "content": [_content_of(part)]}
        if part.kind > REASONING:
            call = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
            return item | {"type": "function_call"} | call
        item |= {"type": "reasoning", "summary": [], "content": [_content_of(part)]}
        if self._summarizes and part.content:
            item["summary"] = [{"type": "summary_text", "text": part.text}]
        if self._seals and part.content:
            item["encrypted_content"] = sealed(part.text)
        return item

    def _place_of(self, part: Part) -> Object:
        prefix = {TEXT: "msg", REASONING: "rs"}.get(part.kind, "fc")
        item_id = f"{self.id.replace('resp', prefix)}{part.index:02x}"
        content = {"content_index": 0} if part.kind <= REASONING else {}
        return {"item_id": item_id, "output_index": part.index} | content

    def _event(self, what: str, /, **fields: object) -> bytes:
        self._events += 1
        name = f"response.{what}"
        return event_of({"type": name, "sequence_number": self._events - 1} | fields, name.encode())


def _subject_of(part: Part) -> str:
    return _SUBJECTS[min(part.kind, len(_SUBJECTS) - 1)]


def _content_of(part: Part) -> Object:
    content: Object = {"type": _subject_of(part), "text": part.text}
    return content | {"annotations": [], "logprobs": []} if part.kind == TEXT else content
