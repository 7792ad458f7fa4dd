"""Splits a chat answer into consecutive parts: reasoning, text and tool calls.

Responses calls a part an item, and Messages a content block. In both APIs a part is opened, filled
and closed before the next one begins, but a chat stream may interleave the arguments of several
calls. So a call stays open until its arguments are a complete JSON object, and any part that begins
before then is buffered until the answer ends. Whitespace that a parser leaves between parts opens
no part of its own.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from data_plane.apis.api import WholeReply
from data_plane.apis.translation.api import TranslatedWriter
from data_plane.codec.jsontext import Object, dump, load_field, split_object
from data_plane.codec.outputs import stop_string_in
from data_plane.contract.calls import Function, ToolCall, new_call_id, read_calls
from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Choice, Origin, Output, Usage
from tokenplane.v1.step_pb2 import End

_TRUNCATING_FINISH_REASONS = ("length", "content_filter")
_UNFINISHED_NUMBER = re.compile(r"([.+-]|\d[eE])$")


@dataclass(slots=True)
class Part:
    #: The delta kind: TEXT, REASONING, or TOOL_ARGUMENTS plus the call's index.
    kind: int
    #: The part's position in the answer.
    index: int
    call_id: str = ""
    name: str = ""
    #: The call's id in the engine's output, which the client may not get.
    engine_id: str = ""
    #: The text so far. It lacks any delta that the sink wrote through an event template.
    content: bytearray = field(default_factory=bytearray)
    #: Whether the answer ended before this part was complete.
    is_truncated: bool = False
    is_closed: bool = False

    @property
    def text(self) -> str:
        return self.content.decode()

    @property
    def is_call(self) -> bool:
        return self.kind >= TOOL_ARGUMENTS

    @property
    def has_whole_arguments(self) -> bool:
        return ToolCall(function=Function(arguments=self.text)).is_whole


class PartsWriter(TranslatedWriter):
    """Turns deltas and outputs into parts. A unary answer is a stream whose events are dropped."""

    def __init__(self, call_ids: set[str], max_tokens: int | None) -> None:
        """`call_ids` are those that the conversation has used."""
        self.parts: list[Part] = []
        #: The open part. Any parts after it are buffered.
        self.part: Part | None = None
        self.model = self.finish_reason = self.stop_string = ""
        self.usage = Usage()
        self._call_ids, self._max_tokens = call_ids, max_tokens
        self._calls: dict[int, Part] = {}
        self._whitespace = {TEXT: bytearray(), REASONING: bytearray()}

    @abstractmethod
    def answer(self) -> Object:
        """Return the final object of an answer that has ended."""

    @abstractmethod
    def first_events(self) -> bytes: ...

    @abstractmethod
    def opened(self, part: Part) -> bytes: ...

    @abstractmethod
    def added(self, part: Part, text: str) -> bytes: ...

    @abstractmethod
    def closed(self, part: Part) -> bytes: ...

    @abstractmethod
    def last_events(self) -> bytes: ...

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        self.model = origin.model
        for output in outputs:
            self.output(output)
        self._conclude(end)
        return WholeReply(dump(self.answer()))

    def begin(self, origin: Origin) -> bytes:
        self.model = origin.model
        return self.first_events()

    def delta(self, text: str, kind: int, timestamp: float) -> bytes:
        if not text:
            return b""
        if kind >= TOOL_ARGUMENTS:
            return self._add_arguments(text, kind)
        if self.parts and (last := self.parts[-1]).kind == kind:
            return self._add(last, text)
        self._whitespace[kind] += text.encode()
        return b"" if text.isspace() else self._begin_text(kind)

    def output(self, output: Output) -> bytes:
        if output.HasField("usage"):
            self.usage.CopyFrom(output.usage)
        return b"".join(map(self._choice, output.choices))

    def ending(self, end: End) -> bytes:
        return self._conclude(end) + self.last_events()

    def _choice(self, choice: Choice) -> bytes:
        extras = _object_in(choice.message_extra_json)
        reasoning = choice.reasoning_content or extras.get("reasoning") or ""
        events = [self.delta(reasoning, REASONING, 0)]
        events.append(self.delta(choice.text or extras.get("refusal") or "", TEXT, 0))
        for position, call in enumerate(read_calls(choice.tool_calls_json)):
            events.append(self._call(call, position if call.index is None else call.number))
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            self.stop_string = stop_string_in(_object_in(choice.extra_json))
        return b"".join(events)

    def _call(self, call: ToolCall, number: int) -> bytes:
        events, kind = b"", TOOL_ARGUMENTS + number
        latest = self._calls.get(kind)
        # Some engines give every call the index 0, and distinguish calls only by their ids.
        if call.name and (latest is None or call.id not in (None, "", latest.engine_id)):
            # The engine's id is kept where possible: some models, such as Kimi K2, read it back.
            id = call.id if call.id and call.id not in self._call_ids else new_call_id()
            self._call_ids.add(id)
            part = self._calls[kind] = Part(kind, len(self.parts), id, call.name, call.id or "")
            events = self._begin(part)
        return events + self.delta(call.arguments, kind, 0)

    def _add_arguments(self, text: str, kind: int) -> bytes:
        part = self._calls.get(kind)
        if part is not None and not part.is_closed:
            return self._add(part, text)
        if text.isspace():
            return b""
        problem = "continue after their JSON object has ended" if part else "come before its name"
        raise Failure(REASON_ENGINE_FAILED, f"a tool call's arguments {problem}")

    def _add(self, part: Part, text: str) -> bytes:
        part.content += text.encode()
        return self.added(part, text) if part is self.part and text else b""

    def _begin_text(self, kind: int) -> bytes:
        part, text = Part(kind, len(self.parts)), self._whitespace[kind].decode()
        return self._begin(part) + self._add(part, text)

    def _begin(self, part: Part) -> bytes:
        current = self.part
        self.parts.append(part)
        self._whitespace = {TEXT: bytearray(), REASONING: bytearray()}
        if current is None:
            return self._open(part)
        is_next = part.index == current.index + 1
        if is_next and (not current.is_call or current.has_whole_arguments):
            return self._close(current) + self._open(part)
        return b""

    def _open(self, part: Part) -> bytes:
        buffered, self.part = part.text, part
        part.content.clear()
        return self.opened(part) + self._add(part, buffered)

    def _close(self, part: Part) -> bytes:
        lacks_arguments = part.is_call and not part.is_truncated and not part.content.strip()
        events = self._add(part, "{}") if lacks_arguments else b""
        part.is_closed, self.part = True, None
        return events + self.closed(part)

    def _conclude(self, end: End) -> bytes:
        if end.HasField("usage"):
            self.usage.CopyFrom(end.usage)
        events = []
        # An answer that finished normally must have a call or a text part, even an empty one.
        has_content = any(part.kind != REASONING for part in self.parts)
        if not has_content and (self._whitespace[TEXT] or self.finish_reason != "length"):
            events.append(self._begin_text(TEXT))
        unclosed = self.parts[self.part.index :] if self.part else []
        self._mark_truncated(unclosed)
        for part in unclosed:
            events += (b"" if part is self.part else self._open(part), self._close(part))
        return b"".join(events)

    def _mark_truncated(self, unclosed: list[Part]) -> None:
        """Mark the truncated parts. Some engines report `tool_calls` even at the token limit."""
        is_at_limit = self.usage.completion_tokens >= (self._max_tokens or float("inf"))
        for part in unclosed:
            if part.is_call and not part.has_whole_arguments:
                is_last = part is self.parts[-1]
                part.is_truncated = (is_last and is_at_limit) or _is_truncated_json(part.text)
            if part.is_truncated and self.finish_reason not in _TRUNCATING_FINISH_REASONS:
                self.finish_reason = "length"
        if unclosed and self.finish_reason in _TRUNCATING_FINISH_REASONS:
            last = unclosed[-1]
            last.is_truncated = not (last.is_call and last.has_whole_arguments)


def _is_truncated_json(text: str) -> bool:
    """Return whether the text is the beginning of a JSON object, as opposed to malformed."""
    if not text.strip():
        return False
    try:
        # The decoder calls an unfinished number, such as "1.", invalid rather than truncated.
        split_object(text + "0" if _UNFINISHED_NUMBER.search(text[-2:]) else text)
    except (msgspec.DecodeError, RecursionError) as problem:
        return "truncated" in str(problem)
    return False


def reasoning_tokens_in(usage: Usage) -> int:
    extras = _object_in(usage.extra_json)
    details = extras.get("completion_tokens_details")
    count = (details if type(details) is dict else extras).get("reasoning_tokens")
    return count if type(count) is int else 0


def _object_in(extra_json: str) -> Object:
    extras = load_field(extra_json, "extra_json") if extra_json else None
    return extras if type(extras) is dict else {}
