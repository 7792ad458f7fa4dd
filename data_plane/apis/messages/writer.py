"""Writes a chat answer as a message of Anthropic's API, or as the events of its stream."""

import secrets

from data_plane.apis.api import event_of
from data_plane.apis.event_template import TEXT_PLACEHOLDER, EventTemplate, template_of
from data_plane.apis.messages.request import ParsedRequest
from data_plane.apis.translation.parts import Part, PartsWriter
from data_plane.codec.jsontext import Object, load_field
from data_plane.contract.deltas import REASONING, TEXT
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Output

_STOP_REASON_OF = {"length": "max_tokens", "content_filter": "refusal"}
# By delta kind: the event's type, and the key of its text. The last is for tool calls.
_DELTAS = (
    ("text_delta", "text"),
    ("thinking_delta", "thinking"),
    ("input_json_delta", "partial_json"),
)
# Some clients drop a thinking block that has no signature.
_NO_SIGNATURE = "unsigned"
# Claude Code counts pings as activity for only 300 s. After that it needs an event of the message.
_PING_SECONDS = 280


class MessageWriter(PartsWriter):
    """Writes one message. `message_start` is delayed, since the first output may have usage."""

    def __init__(self, parsed: ParsedRequest) -> None:
        super().__init__(parsed.call_ids, parsed.chat.get("max_tokens"))
        self.model = str(parsed.chat.get("model") or "")  # Replaced when an engine accepts.
        self._display, self._cipher = parsed.display, parsed.cipher
        self._id = f"msg_{secrets.token_hex(16)}"
        self._template: EventTemplate | None = None
        self._has_started = False

    def keep_alive(self, silent_seconds: float) -> bytes:
        if silent_seconds < _PING_SECONDS:
            return self._start() + _event("ping")
        if (part := self.part) is not None:
            name, key = _DELTAS[min(part.kind, len(_DELTAS) - 1)]
            return _delta(part, {"type": name, key: ""})
        unchanged = {"stop_reason": None, "stop_sequence": None}
        return self._start() + _event("message_delta", delta=unchanged, usage=self._usage())

    def delta(self, text: str, kind: int, timestamp: float) -> bytes:
        if kind == REASONING and self._display == "none":
            return b""
        return super().delta(text, kind, timestamp)

    def output(self, output: Output) -> bytes:
        events = super().output(output)
        return self._start() + events if self.usage.prompt_tokens else events

    def template(self, kind: int) -> EventTemplate | None:
        """Calls get no template, because the writer must see whether their arguments are whole."""
        part = self.part
        return self._template if part and part.kind == kind and not part.is_call else None

    def answer(self) -> Object:
        return self._message([self._block(part) for part in self.parts]) | self._outcome()

    def first_events(self) -> bytes:
        return b""

    def opened(self, part: Part) -> bytes:
        self._template = None
        if part.kind != REASONING or self._display != "omitted":
            name, key = _DELTAS[min(part.kind, len(_DELTAS) - 1)]
            self._template = template_of(_delta(part, {"type": name, key: TEXT_PLACEHOLDER}))
        block = self._block(part) | ({"signature": ""} if part.kind == REASONING else {})
        return self._start() + _event("content_block_start", index=part.index, content_block=block)

    def added(self, part: Part, text: str) -> bytes:
        return self._template.fill(text, 0) if self._template else b""

    def closed(self, part: Part) -> bytes:
        events = b""
        if part.kind == REASONING:
            signature = self._block(part)["signature"]
            events = _delta(part, {"type": "signature_delta", "signature": signature})
        return events + _event("content_block_stop", index=part.index)

    def last_events(self) -> bytes:
        delta = _event("message_delta", delta=self._outcome(), usage=self._usage())
        return self._start() + delta + _event("message_stop")

    def _start(self) -> bytes:
        has_started, self._has_started = self._has_started, True
        return b"" if has_started else _event("message_start", message=self._message([]))

    def _message(self, content: list[Object]) -> Object:
        envelope = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return envelope | {
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _block(self, part: Part) -> Object:
        if part.kind == TEXT:
            return {"type": "text", "text": part.text}
        if part.kind != REASONING:
            envelope = {"type": "tool_use", "id": part.call_id, "name": part.name}
            return envelope | {"input": self._input_of(part)}
        if self._display == "omitted":
            return {
                "type": "thinking",
                "thinking": "",
                "signature": self._cipher.encrypt(part.text),
            }
        return {"type": "thinking", "thinking": part.text, "signature": _NO_SIGNATURE}

    def _input_of(self, part: Part) -> object:
        if part.has_whole_arguments:
            return load_field(part.text, "arguments")
        if part.text.strip() and not part.is_truncated:
            raise Failure(REASON_ENGINE_FAILED, "a tool call's arguments are not a JSON object")
        return {}

    def _outcome(self) -> Object:
        usual = "tool_use" if self.has_calls else "end_turn"
        reason = "stop_sequence" if self.stop_string else usual
        reason = _STOP_REASON_OF.get(self.finish_reason, reason)
        return {"stop_reason": reason, "stop_sequence": self.stop_string or None}

    def _usage(self) -> Object:
        """Return the usage. In this API, `input_tokens` excludes the cached tokens."""
        cached = min(self.usage.cached_tokens, self.usage.prompt_tokens)
        return {
            "input_tokens": self.usage.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self.usage.completion_tokens,
        }


def _event(name: str, **fields: object) -> bytes:
    return event_of({"type": name} | fields, name.encode())


def _delta(part: Part, delta: Object) -> bytes:
    return _event("content_block_delta", index=part.index, delta=delta)
