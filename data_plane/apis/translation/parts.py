"""A chat's answer as a row of parts: reasoning, texts and tool calls, one after the other.

Responses calls a part an item, and Messages a block. Each is opened, filled and closed before the
next begins. Parsers leave blanks between the parts, and those alone open none.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from data_plane.apis.api import WholeReply
from data_plane.apis.translation.api import TranslatedWriter
from data_plane.codec.jsontext import Object, dump, load_field
from data_plane.codec.outputs import stop_string_in
from data_plane.contract.calls import ToolCall, new_call_id, read_calls
from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Choice, Origin, Output, Usage
from tokenplane.v1.step_pb2 import End


@dataclass(slots=True)
class Part:
    #: The kind of its deltas.
    kind: int
    #: Its place in the answer.
    index: int
    call_id: str = ""
    name: str = ""
    #: What has gone through `delta`. A delta that fills a template is not here.
    content: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.content.decode()


class PartsWriter(TranslatedWriter):
    """A unary answer is written like a stream whose events are thrown away."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        #: The part that is open.
        self.part: Part | None = None
        self.model = self.finish_reason = self.stop_string = ""
        self.usage = Usage()
        self._blanks = {TEXT: "", REASONING: ""}

    @abstractmethod
    def answer(self) -> Object:
        """The whole of an answer that has ended."""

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
        return any(part.kind >= TOOL_ARGUMENTS for part in self.parts)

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
        events = b""
        if (part := self.part) is None or part.kind != kind:
            if kind >= TOOL_ARGUMENTS:
                raise Failure(REASON_ENGINE_FAILED, "a tool call's arguments come out of turn")
            text = self._blanks[kind] + text
            if text.isspace():
                self._blanks[kind] = text
                return b""
            events = self._open(part := Part(kind, len(self.parts)))
        part.content += text.encode()
        return events + self.added(part, text)

    def output(self, output: Output) -> bytes:
        if output.HasField("usage"):
            self.usage.CopyFrom(output.usage)
        return b"".join(map(self._choice, output.choices))

    def ending(self, end: End) -> bytes:
        return self._conclude(end) + self.last_events()

    def _choice(self, choice: Choice) -> bytes:
        extras = _object_in(choice.message_extra_json)
        reasoning = choice.reasoning_content or extras.get("reasoning") or ""
        events = self.delta(reasoning, REASONING, 0)
        events += self.delta(choice.text or extras.get("refusal") or "", TEXT, 0)
        for place, call in enumerate(read_calls(choice.tool_calls_json)):
            events += self._call(call, place if call.index is None else call.number)
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            self.stop_string = stop_string_in(_object_in(choice.extra_json))
        return events

    def _call(self, call: ToolCall, number: int) -> bytes:
        events, kind = b"", TOOL_ARGUMENTS + number
        latest = next((part for part in reversed(self.parts) if part.kind == kind), None)
        # Some engines give every call the index 0, and tell them apart by their ids.
        if call.name and (latest is None or call.id not in (None, "", latest.call_id)):
            call_id = call.id or new_call_id()
            events = self._open(Part(kind, len(self.parts), call_id, call.name))
        return events + self.delta(call.arguments, kind, 0)

    def _open(self, part: Part) -> bytes:
        events = self._close()
        self.parts.append(part)
        self.part, self._blanks = part, {TEXT: "", REASONING: ""}
        return events + self.opened(part)

    def _close(self) -> bytes:
        part, self.part = self.part, None
        return self.closed(part) if part else b""

    def _conclude(self, end: End) -> bytes:
        """An answer that the model has ended has a text, if only an empty one, or a call."""
        if end.HasField("usage"):
            self.usage.CopyFrom(end.usage)
        events, blanks = b"", self._blanks[TEXT]
        has_words = any(part.kind != REASONING for part in self.parts)
        if not has_words and (blanks or self.finish_reason != "length"):
            events = self._open(Part(TEXT, len(self.parts))) + self.delta(blanks, TEXT, 0)
        return events + self._close()


def reasoning_tokens_in(usage: Usage) -> int:
    extras = _object_in(usage.extra_json)
    details = extras.get("completion_tokens_details")
    count = (details if type(details) is dict else extras).get("reasoning_tokens")
    return count if type(count) is int else 0


def _object_in(extra_json: str) -> Object:
    extras = load_field(extra_json, "extra_json") if extra_json else None
    return extras if type(extras) is dict else {}
